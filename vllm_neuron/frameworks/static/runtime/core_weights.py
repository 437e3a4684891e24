"""The tensors that each core is given when compiled graphs are loaded."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.graph import builder, encoder, weights
from vllm_neuron.frameworks.static.graph.attention import fp8
from vllm_neuron.frameworks.static.graph.layer_caches import layer_caches
from vllm_neuron.frameworks.static.graph.layers import int8, moe_weights
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable
from vllm_neuron.frameworks.static.graph.parallel import sharding, stage
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.graph.prepare import prepare
from vllm_neuron.model import fixed_rope


def read(spec: GraphSpec) -> tuple[Plan, list[dict[str, Tensor]]]:
    """Returns how the model is split, and each core's tensors by their names in the graphs."""
    by_name: Iterable[tuple[str, list[Tensor]]]
    if spec.is_tower:
        plan, tower = Plan(spec.tp), builder.without_buffers(encoder.filled(spec))
        parameters = tower.named_parameters(remove_duplicate=False)
        by_name = ((name, [each.data] * spec.tp) for name, each in parameters)
    else:
        model = prepare(stage.keep_own_layers(weights.empty_model(spec), spec), spec)
        fixed_rope.fix(model, spec.model.config, spec.max_len)
        plan = sharding.plan(model, spec)
        by_name = _shards(model, spec, plan)
    by_core: list[dict[str, Tensor]] = [{} for _ in range(spec.tp)]
    for name, by_rank in by_name:
        for tensors, tensor in zip(by_core, by_rank, strict=True):
            tensors[name] = tensor
    return plan, by_core


def _shards(model: Any, spec: GraphSpec, plan: Plan) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields each weight's name, with the tensor that each rank gets."""
    stored = model.state_dict()
    input_dims = int8.input_dims(model) if spec.quantization else {}
    buffers = model.named_buffers(remove_duplicate=False)
    computed = [([name], each) for name, each in buffers if name not in stored]
    # The checkpoint is read for the model as transformers defines it.
    unchanged = weights.empty_model(spec)
    replaced = unchanged.state_dict().keys() - stored.keys()
    copied = {name.removesuffix(".weight") for name in (*plan.sharded_dims, *input_dims, *replaced)}
    tensors = moe_weights.restacked(model, weights.stream(unchanged, spec, copied))
    for names, tensor in itertools.chain(tensors, computed):
        # The tracer moves the model to XLA, which makes a weight of its own for each tied name.
        for name in names:
            if name in input_dims:
                parts = int8.shards(plan, name, tensor, input_dims[name])
                yield from ((f"model.{each}", by_rank) for each, by_rank in parts)
            else:
                yield f"model.{name}", plan.shards(name, tensor)
    if spec.lora:
        yield from AdapterTable(spec, plan).empty()
    if spec.cache_dtype and any(each.bytes_per_token for each in layer_caches(spec)):
        yield "cache.scales", [fp8.scales(spec.model, layer_caches(spec))] * spec.tp
    if support.reads_rank(spec):
        yield "rank", [torch.tensor([rank], dtype=torch.int32) for rank in range(spec.tp)]
