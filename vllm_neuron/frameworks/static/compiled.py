"""Compiles the static graphs with NxD's ModelBuilder, and runs them on a device.

All the graphs of a model share one copy of the weights and one cache.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks import nxd_pool
from vllm_neuron.frameworks.call_queue import ASYNC_CALLS
from vllm_neuron.frameworks.static import (
    assembly,
    eight_bit,
    rope,
    sharding,
    stacking,
    stage,
    support,
    weights,
)
from vllm_neuron.frameworks.static.lora import AdapterTable
from vllm_neuron.frameworks.static.nxd import (
    ModelBuilder,
    NxDModel,
    NxDParallelState,
    mappings,
    mock_distributed,
)
from vllm_neuron.frameworks.static.parallel import Cores
from vllm_neuron.frameworks.static.preparing import prepare
from vllm_neuron.frameworks.static.sampler import RANK
from vllm_neuron.frameworks.static.sharding import Plan
from vllm_neuron.frameworks.static.towers import loading

_FILE = "graphs.pt"
_FLAGS = "--enable-saturate-infinity --auto-cast=none --model-type=transformer"
# NxDI compiles its own decode graphs like this. NxD's default for the others is -O1.
_DECODE_FLAGS = (
    "-O2 --tensorizer-options='--enable-ccop-compute-overlap --cc-pipeline-tiling-factor=1'"
)


def build(spec: Spec, folder: Path, work: Path) -> None:
    cores, is_tuned = Cores(spec.tp), support.is_tuned(spec)
    if spec.is_tower:
        module = assembly.without_buffers(loading.filled(spec))
    else:
        module = assembly.for_tracing(weights.fill(weights.hollow(spec), spec), spec, cores)
    cores.join = mappings.gather_from_tensor_model_parallel_region
    cores.sum = mappings.reduce_from_tensor_model_parallel_region
    # NxD reads this variable at a tensor-parallel degree of 4.
    os.environ["LOCAL_WORLD_SIZE"] = str(spec.tp)
    # Without mock_distributed, NxD would use any process group that already exists, such as the one
    # with a single rank that vLLM 0.9.2 creates.
    with mock_distributed(spec.tp), NxDParallelState(spec.tp, tensor_model_parallel_size=spec.tp):
        builder = ModelBuilder(module)
        examples = assembly.examples(spec)
        with torch.no_grad():
            for tag, inputs in examples.items():
                builder.trace(args=inputs, tag=tag)
        flags = {tag: _flags(is_tuned and tag.startswith(("decode", "verify"))) for tag in examples}
        # The first graph, which is a decode, chooses the layout of the weights for all of them.
        priority = next(iter(examples)) if is_tuned else None
        if priority:
            _exempt_adapters(builder.trace_artifacts_collection[priority])

        def describe(*submitted: Any) -> tuple[str, int, Path]:
            tag = submitted[-1]  # A tag starts with the graph's kind, as in prefill_1x128_256.
            return tag.partition("_")[0], sum(each.numel() for each in examples[tag]), work / tag

        with nxd_pool.scheduled(sys.modules[ModelBuilder.__module__], spec, describe):
            graphs = builder.compile(priority, compiler_workdir=work, compiler_args=flags)
    graphs.save(str(folder / _FILE))


def _flags(is_tuned_decode: bool) -> str:
    chosen = os.environ.get("NEURON_CC_FLAGS", "")
    is_left_to_us = not re.search(r"-O\d|--optlevel|--tensorizer-options", chosen)
    tuning = _DECODE_FLAGS if is_tuned_decode and is_left_to_us else ""
    return " ".join(filter(None, (_FLAGS, tuning, chosen)))


def _exempt_adapters(traced: Any) -> None:
    """Keeps the adapter tables in their layout, since we write adapters into them later."""
    traced.weight_names_to_skip |= {name for name in traced.weight_name_to_idx if "lora_" in name}


def load(spec: Spec) -> Device:
    is_async = support.is_tuned(spec)
    if is_async:  # NxDI sets the same for its asynchronous mode.
        os.environ["NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS"] = str(ASYNC_CALLS)
        os.environ["NEURON_RT_IO_RING_CACHE_SIZE"] = str(ASYNC_CALLS)
    if spec.is_tower:
        plan, tower = Plan(spec.tp), assembly.without_buffers(loading.filled(spec))
        by_name: Any = ((name, [each.data] * spec.tp) for name, each in tower.named_parameters())
    else:
        model = prepare(stage.cut(weights.hollow(spec), spec), spec)
        rope.fix(model, spec.model.config, spec.max_len)
        plan = sharding.plan(model, spec)
        by_name = _shards(model, spec, plan)
    shards: list[dict[str, Tensor]] = [{} for _ in range(spec.tp)]
    for name, by_rank in by_name:
        for shard, tensor in zip(shards, by_rank, strict=True):
            shard[name] = tensor
    graphs = NxDModel.load(str(Path(str(spec.build), _FILE)))
    graphs.set_weights(shards)
    graphs.to_neuron()
    return assembly.device(
        _Compiled(graphs, spec.tp, "async" if is_async else "ranked"), spec, plan
    )


def _shards(model: Any, spec: Spec, plan: Plan) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields each weight's name, with the tensor that each rank gets."""
    stored, input_dims = (
        model.state_dict(),
        eight_bit.input_dims(model) if spec.quantization else {},
    )
    computed = [([name], each) for name, each in model.named_buffers() if name not in stored]
    # The checkpoint is read for the model as transformers defines it.
    unchanged = weights.hollow(spec)
    replaced = unchanged.state_dict().keys() - stored.keys()
    copied = {name.removesuffix(".weight") for name in (*plan.cuts, *input_dims, *replaced)}
    read = stacking.restacked(model, weights.stream(unchanged, spec, copied))
    for names, tensor in itertools.chain(read, computed):
        for name in names if plan.cuts else names[:1]:
            if name in input_dims:
                parts = eight_bit.shards(plan, name, tensor, input_dims[name])
                yield from ((f"model.{each}", by_rank) for each, by_rank in parts)
            else:
                yield f"model.{name}", plan.shards(name, tensor)
    if spec.lora:
        yield from AdapterTable(spec, plan).empty()
    if support.has_exact_sampler(spec):
        yield RANK, [torch.tensor([rank], dtype=torch.int32) for rank in range(spec.tp)]


class _Compiled:
    """The Runtime for compiled graphs on a device."""

    def __init__(self, graphs: Any, tp: int, mode: str) -> None:
        self._graphs = graphs
        self._tp = tp
        self._mode = mode  # Both of NxD's "ranked" and "async" modes leave outputs on the device.

    @property
    def states(self) -> list[dict[str, Tensor]]:
        return list(self._graphs.states)

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Sequence[Tensor]]:
        ranked = ([each] * self._tp for each in inputs)
        return list(self._graphs(*ranked, forward_mode=self._mode))

    def write(self, name: str, row: int, by_rank: Sequence[Tensor]) -> None:
        for rank, values in enumerate(by_rank):
            table = self._graphs.read_from_neuron_buffer(name, rank)
            table[row] = values
            self._graphs.write_to_neuron_buffer(table, name, rank)

    def clear_cache(self) -> None:
        for rank, state in enumerate(self._graphs.states):
            for name, buffer in state.items():
                zeros = torch.zeros(buffer.shape, dtype=buffer.dtype)
                self._graphs.write_to_neuron_buffer(zeros, name, rank)

    def close(self) -> None:
        self._graphs = None
