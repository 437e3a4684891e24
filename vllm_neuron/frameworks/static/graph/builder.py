"""Wraps a Hugging Face model in the module that we run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError, first_line
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.checks.positions import CHUNK, first_wrong_position
from vllm_neuron.frameworks.static.graph import encoder, weights
from vllm_neuron.frameworks.static.graph.attention import fp8
from vllm_neuron.frameworks.static.graph.attention.kv_cache import (
    KVCache,
)
from vllm_neuron.frameworks.static.graph.attention.layout import CacheLayout
from vllm_neuron.frameworks.static.graph.decoder import Decoder
from vllm_neuron.frameworks.static.graph.inputs import InputBuilder
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout, layer_caches
from vllm_neuron.frameworks.static.graph.layers import input_embeds, int8
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable
from vllm_neuron.frameworks.static.graph.layers.sampler import Sampler, treats_logits_alike
from vllm_neuron.frameworks.static.graph.ops import WithoutValues
from vllm_neuron.frameworks.static.graph.parallel import sharding
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.graph.parallel.splitting import split_layers
from vllm_neuron.frameworks.static.graph.pooler import wrapped
from vllm_neuron.frameworks.static.graph.pooler_shapes import PoolerShapes
from vllm_neuron.frameworks.static.graph.prepare import prepare
from vllm_neuron.frameworks.static.graph.recurrent_states import StateRows
from vllm_neuron.frameworks.static.graph.shapes import GraphShapes
from vllm_neuron.model import fixed_rope
from vllm_neuron.towers.registry import served_tower, tower_of

# The inputs that index the cache.
_INDICES = frozenset(
    """
    slot_mapping block_table window_tables state_indices snapshots previous_slots encoder_rows
    """.split()
)


def examples(spec: GraphSpec, module: Any) -> dict[str, dict[str, Tensor]]:
    """Returns example inputs for each of the module's graphs, by the graph's tag."""
    if spec.is_tower:
        tower = tower_of(spec.model)
        return {tag: tower.blank(bucket) for tag, bucket in encoder.graphs(spec).items()}
    if not spec.task.generates:
        return PoolerShapes(spec).examples()
    inputs, shapes = InputBuilder(spec), GraphShapes(spec)
    made = {graph.tag: inputs(graph, []) for graph in shapes.graphs() + shapes.drafters()}
    made |= {graph.tag: inputs.for_cross_attention(None) for graph in shapes.crosses}
    for graph in shapes.samplers():
        made[graph.tag] = inputs.for_sampler(graph, [], module.exact_sampler.counts.shape[1])[0]
    return made


def for_cpu(model: Any, spec: GraphSpec) -> Any:
    """Returns the module that runs ``model`` eagerly in CPU mode."""
    module = _wrapped(model, spec, is_traced=False)
    if spec.quantization:
        int8.convert(model, keeps_values=True)
    if spec.task.generates:
        _add_cache(module, spec, None)
    _add_vectors(module, spec)
    if spec.lora:
        AdapterTable(spec, Plan(1)).attach(module)
    return module


def to_trace(spec: GraphSpec, cores: Collectives) -> Any:
    """Reads the checkpoint, and returns the module from which one core's graphs are traced."""
    if spec.is_tower:
        return without_buffers(encoder.filled(spec))
    return for_tracing(weights.fill(weights.empty_model(spec), spec), spec, cores)


def for_tracing(model: Any, spec: GraphSpec, cores: Collectives | None = None) -> Any:
    """Returns the module to trace.

    With ``cores``, it has the shapes of one core's share, and not the weights' values. Without, it
    is the whole model and can also be run.
    """
    has_exact_sampler = support.has_exact_sampler(spec)
    splits_logits = has_exact_sampler and spec.tp > 1 and treats_logits_alike(model)
    module = _wrapped(model, spec, is_traced=True)
    plan = sharding.plan(model, spec) if cores else Plan(1)
    splits_logits = splits_logits and plan.splits_head(model)
    without_buffers(model)
    if cores:
        split_layers(model, plan, cores, joins_head=not splits_logits)
    if spec.quantization:
        int8.convert(model, keeps_values=not cores)
    _add_vectors(module, spec)
    if not spec.task.generates:
        _require_static(module, next(iter(examples(spec, module).values())))
        return module
    _add_cache(module, spec, cores)
    module.cache.is_traced = True
    _require_static_decoder(module, spec)
    if support.reads_rank(spec):
        module.rank = torch.nn.Parameter(torch.zeros(1, dtype=torch.int32), requires_grad=False)
        if cores:
            cores.rank, cores.joins_by_sums = lambda: module.rank, support.joins_by_sums(spec)
    if sizes := InputBuilder(spec).sizes:
        module.exact_sampler = Sampler(sizes, cores if splits_logits else None)
    module.tap(spec.taps)
    if spec.lora:
        AdapterTable(spec, plan).attach(module)
    return module


def without_buffers(model: Any) -> Any:
    """NxD treats a buffer as state that starts as zeros, so the model's become parameters."""
    for submodule in model.modules():
        for name, buffer in list(submodule.named_buffers(recurse=False)):
            delattr(submodule, name)
            submodule.register_parameter(name, torch.nn.Parameter(buffer, requires_grad=False))
    return model


def _add_cache(decoder: Decoder, spec: GraphSpec, cores: Collectives | None) -> None:
    inputs = InputBuilder(spec)
    layout = cache_layout(spec, is_split=bool(cores))
    decoder.cache = KVCache(layout, inputs.scratch + 1, len(StateRows(spec)), cores)
    if decoder.cache.scales is not None:
        decoder.cache.scales.data = fp8.scales(spec.model, layer_caches(spec))


def _add_vectors(module: Any, spec: GraphSpec) -> None:
    if spec.takes_vectors:
        module.tower = served_tower(spec)
        input_embeds.attach(module.model, module.tower)


def _wrapped(model: Any, spec: GraphSpec, is_traced: bool) -> Any:
    """Refuses a decoder that takes its positions from the cache's length."""
    fixed_rope.fix(model, spec.model.config, spec.max_len)
    if not spec.task.generates:
        return wrapped(prepare(model, spec), spec.model)
    decoder = Decoder(prepare(model, spec), spec.is_last_stage)
    decoder.cache = KVCache(CacheLayout.of(layer_caches(spec), CHUNK), 1, 1)
    decoder.cache.is_traced = is_traced
    with torch.no_grad(), _refusing(model, "it cannot be checked at every position"):
        position = first_wrong_position(decoder, spec.max_len)
    if position is not None:
        raise UnsupportedError(
            f"{type(model).__name__} cannot run as static graphs past {position} tokens: a layer "
            "takes its position from the cache's length, and not from position_ids. Set "
            f"max_model_len to {position} or less, or serve it with another backend."
        )
    return decoder


def _require_static_decoder(decoder: Decoder, spec: GraphSpec) -> None:
    """A traced write copies its buffer, so this call gets a cache of one block and two slots."""
    whole, inputs = decoder.cache, InputBuilder(spec)(GraphShapes(spec).graphs()[0], [])
    for name in _INDICES & inputs.keys():
        inputs[name].zero_()
    decoder.cache = KVCache(whole.layout, 1, 2, whole.cores)
    decoder.cache.is_traced = True
    _require_static(decoder, inputs)
    decoder.cache = whole


def _require_static(module: Any, inputs: dict[str, Tensor]) -> None:
    """Refuses a model whose shapes or branches depend on its data, since it cannot be traced."""
    cause = "its shapes or branches depend on its data, so it runs in CPU mode alone"
    with _refusing(module.model, cause), torch.no_grad(), WithoutValues():
        module(**inputs)


@contextmanager
def _refusing(model: Any, cause: str) -> Iterator[None]:
    """Turns any error in the block into an UnsupportedError that gives ``cause``."""
    try:
        yield
    except Exception as error:  # The model's own code may raise anything.
        raise UnsupportedError(
            f"{type(model).__name__} cannot run as static graphs: {cause} ({first_line(error)})."
        ) from error
