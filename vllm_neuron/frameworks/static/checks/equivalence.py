"""The check before a compile: what we will run must equal the model that transformers makes.

It runs on the small float32 copy of miniature.py, so rounding hides nothing, and a model of any
size takes a few seconds at most.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor

from vllm_neuron.checks import merging
from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import FEW_BUCKETS, GraphSpec, Lora
from vllm_neuron.errors import UnsupportedError, first_line
from vllm_neuron.frameworks.static.graph import builder, weights
from vllm_neuron.frameworks.static.graph.inputs import InputBuilder
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable, random_adapter
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.graph.pooler_shapes import Batch, PoolerShapes
from vllm_neuron.frameworks.static.graph.shapes import Graph
from vllm_neuron.frameworks.static.runtime.eager import Eager
from vllm_neuron.model import encoder_states, miniature
from vllm_neuron.model.architecture import shared_meta_model
from vllm_neuron.model.config import load_config
from vllm_neuron.model.miniature import Miniature

_TOLERANCE = 1e-3
# A model that amplifies float32's rounding may differ by this many times as much, up to a limit.
_ROUNDING, _MARGIN, _WIDEST_TOLERANCE = 1e-7, 30, 0.05
_ELSEWHERE = "Serve it with another backend."


def require(spec: GraphSpec) -> None:
    """Raises UnsupportedError if the part's graphs would not give the model's own answers."""
    if not spec.is_tower:
        _require(json.dumps(replace(spec, stage=None).to_dict(), default=str))


@functools.lru_cache(maxsize=16)
@torch.no_grad()
def _require(fields: str) -> None:
    spec = GraphSpec.from_dict(json.loads(fields))
    made = miniature.of(spec.model, spec.max_len, len(spec.stages))
    small = GraphSpec(spec.framework, made.checkpoint, "float32", made.length, 2, cpu=spec.cpu)
    small = small.after(*spec.fallbacks - {FEW_BUCKETS})
    if spec.lora:
        small = replace(small, lora=Lora(1, 4, spec.lora.target_modules))
    if spec.stages:
        singles = [1] * (min(len(spec.stages), miniature.MOST_STAGES) - 1)
        layers = load_config(made.checkpoint).num_hidden_layers
        small = replace(small, stages=[*singles, layers - len(singles)])
    if not (fault := _fault(small, made)):
        return
    cause = f"it computes something that our attention and cache do not{fault}. {_ELSEWHERE}"
    if not spec.task.generates:
        cause = f"a padded prompt does not get the model's own output{fault}. {_ELSEWHERE}"
    elif small.stages and not _fault(replace(small, stages=[]), made):
        cause = f"its layers cannot run apart{fault}. Remove --pipeline-parallel-size."
    elif small.lora and not _fault(replace(small, lora=None), made):
        cause = (
            f"not all of its layers would apply an adapter{fault}. Name those that your adapters "
            "change in the override target_modules, or merge the adapter into the model."
        )
    name = type(shared_meta_model(made.checkpoint)).__name__
    raise UnsupportedError(f"{name} cannot run as static graphs: {cause}")


def _fault(small: GraphSpec, made: Miniature) -> str | None:
    """Returns the evidence that the two differ, in brackets, or None if they agree."""
    compare = _decoder_differences if small.task.generates else _pooler_differences
    # A router's near tie may go either way for one prompt. A real fault shows in the next too.
    for seed in 0, 2:
        try:
            worst = float(torch.cat(list(compare(small, made, seed))).max())
        except UnsupportedError:
            raise
        except Exception as error:  # The model's own code may raise anything.
            return f" ({first_line(error)})"
        if worst < _TOLERANCE or worst < min(_MARGIN * _noise(made, seed), _WIDEST_TOLERANCE):
            return None
    return f" (on a small copy in float32, the outputs differ by {worst:.2g})"


def _noise(made: Miniature, seed: int) -> float:
    """Returns how far the model's own output moves if its weights are rounded another way.

    Random weights make some models amplify rounding many thousand times, as Gemma 4's sharp
    attention does.
    """
    model, ids = made.untouched(), [made.prompt(seed), made.prompt(seed + 1)]
    before, chance = made.output(model, ids), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight *= 1 + _ROUNDING * torch.randn(weight.shape[-1:], generator=chance)
    return float(((made.output(model, ids) - before).norm(dim=-1) / before.norm(dim=-1)).max())


def _ours(spec: GraphSpec) -> Any:
    assemble = builder.for_cpu if spec.cpu else builder.for_tracing
    return assemble(weights.fill(weights.empty_model(spec), spec), spec)


def _decoder_differences(spec: GraphSpec, made: Miniature, seed: int) -> Iterator[Tensor]:
    """Two prompts run side by side, in two chunks and two decodes. The first has an adapter."""
    prompts, adapter = [made.prompt(seed), made.prompt(seed + 1)], random_adapter(spec, seed)
    model, expected = made.untouched(), {}
    for slot in 1, 0:
        expected[slot] = made.output(model, [prompts[slot]])[0]
        if slot:
            merging.merge(model, adapter)
    stages = [(_ours(each), InputBuilder(each), each) for each in spec.by_stage()]
    for module, _, part in stages if spec.lora else ():
        for name, by_rank in AdapterTable(part, Plan(1)).rows_of(adapter):
            Eager(module).write(name, 1, by_rank)

    last = made.length
    cuts = [0, 3, last - 2, last - 1, last], [0, last // 2, last - 5, last - 4, last - 3]
    by_call = zip(*(pairwise(max(min(at, last), 0) for at in each) for each in cuts), strict=True)
    for kind, parts in zip(("prefill", "score", "decode", "decode"), by_call, strict=True):
        rows = [
            Row(slot, start, prompts[slot][start:end], Outputs.LOGITS)
            for slot, (start, end) in enumerate(parts)
            if start < end
        ]
        for row in (each for each in rows if each.start == 0 and spec.model.encoder_positions):
            row.encoder_states = encoder_states.made_up(spec.model, row.tokens[0])
            ((module, inputs, _),) = stages
            module(**inputs.for_cross_attention(row))
        for row in rows[:1] if spec.lora else ():
            row.adapter = None if row.slot else 0
        for module, inputs, part in stages if rows else ():
            width = max(len(row.tokens) for row in rows)
            graph = Graph(kind, len(rows), width, round_up(last, inputs.block_size))
            outputs = module(**inputs(graph, rows))[0]
            for row, output in zip(rows, outputs, strict=True):
                ours = output[: len(row.tokens)]
                if part.is_last_stage:
                    theirs = expected[row.slot][row.end - len(ours) : row.end]
                    spread = (theirs - theirs.mean(-1, keepdim=True)).norm(dim=-1)
                    yield (ours - theirs).norm(dim=-1) / spread
                else:
                    row.hidden = ours.numpy()


def _pooler_differences(spec: GraphSpec, made: Miniature, seed: int) -> Iterator[Tensor]:
    """Three prompts run padded in one batch, and each runs alone through the model's own code."""
    # A model that pools neighbours may meet the padding only at an odd length, or at an even one.
    lengths = 4, 7, max(made.length - 3, 1)
    rows = [
        Row(slot, 0, made.prompt(seed + slot)[:length], Outputs.POOLED)
        for slot, length in enumerate(lengths)
    ]
    inputs, model = (
        PoolerShapes(spec).inputs(Batch(len(rows), made.length), rows),
        made.untouched(),
    )
    is_theirs = type(model).__module__.startswith("transformers.")
    # transformers 4 ignores this key, so it is given the mask that 5 would make.
    is_told = is_theirs and transformers.__version__.startswith("4.")
    needs_mask = is_told and not getattr(model.config, "is_causal", True)
    for row, ours in zip(rows, _ours(spec)(**inputs)[0], strict=True):
        ids = torch.tensor([row.tokens])
        mask = torch.zeros(1, 1, row.end, row.end) if needs_mask else torch.ones_like(ids)
        theirs = model(input_ids=ids, attention_mask=mask)[0][0]
        if not spec.model.classifier:
            theirs = inputs["pooling_weights"][row.slot, : row.end] @ theirs
        # A lone logit may happen to be near zero.
        yield ((ours[: len(theirs)] - theirs).norm() / theirs.norm().clamp(min=0.3))[None]
