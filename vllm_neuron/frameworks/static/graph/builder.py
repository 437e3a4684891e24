"""Wraps a Hugging Face model in the module that we run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.runtime import clearing
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.checks.positions import first_wrong_position
from vllm_neuron.frameworks.static.graph import weights
from vllm_neuron.frameworks.static.graph.attention.kv_cache import (
    HostCache,
    MeasuringCache,
    TracedCache,
)
from vllm_neuron.frameworks.static.graph.decoder import Decoder
from vllm_neuron.frameworks.static.graph.encoders import loading
from vllm_neuron.frameworks.static.graph.layers import input_embeds, int8
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable
from vllm_neuron.frameworks.static.graph.layers.sampler import Sampler, treats_logits_alike
from vllm_neuron.frameworks.static.graph.ops import WithoutValues
from vllm_neuron.frameworks.static.graph.parallel import sharding
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives, split_layers
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.graph.pooler import wrapped
from vllm_neuron.frameworks.static.graph.pooler_shapes import PoolerShapes
from vllm_neuron.frameworks.static.graph.prepare import prepare
from vllm_neuron.frameworks.static.graph.shapes import GraphShapes
from vllm_neuron.frameworks.static.runtime.decoder import Runtime, StaticDevice
from vllm_neuron.frameworks.static.runtime.encoder import TowerDevice
from vllm_neuron.frameworks.static.runtime.pooler import PoolingDevice
from vllm_neuron.model import fixed_rope, miniature
from vllm_neuron.model.locality import Locality


class Eager:
    """The Runtime of CPU mode, which calls the module directly."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def states(self) -> list[dict[str, Tensor]]:
        return [dict(self.module.named_buffers())]

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor]) -> Sequence[Sequence[Tensor]]:
        return [[each] for each in self.module(*inputs)]

    def write(self, name: str, row: int, by_rank: Sequence[Tensor]) -> None:
        self.module.get_parameter(name).data[row] = by_rank[0]

    def clear_cache(self) -> None:
        self.module.cache.buffers.clear()  # The next call creates new buffers, full of zeros.

    def clear_blocks(self, blocks: list[int]) -> None:
        clearing.clear_blocks(self.module.cache.buffers, blocks)

    def close(self) -> None:
        self.module = None


def examples(spec: GraphSpec) -> dict[str, tuple[Tensor, ...]]:
    """Returns example inputs for each graph, by the graph's tag."""
    if spec.is_tower:
        return dict(loading.empty_model(spec).examples())
    return (GraphShapes if spec.task.generates else PoolerShapes)(spec).examples()


def device(runtime: Runtime, spec: GraphSpec, plan: Plan) -> Device:
    """Returns the Device for the model's task, on top of ``runtime``."""
    if spec.is_tower:
        return TowerDevice(runtime, spec)
    if not spec.task.generates:
        return PoolingDevice(runtime, spec)
    return StaticDevice(runtime, spec, AdapterTable(spec, plan) if spec.lora else None)


def for_cpu(model: Any, spec: GraphSpec, localities: list[Locality] | None = None) -> Any:
    """Returns the module that runs ``model`` eagerly in CPU mode.

    Unless ``localities`` are given, each layer's is learnt from the model's own masks.
    """
    module = _wrapped(model, spec, localities, is_traced=False)
    if spec.quantization:
        int8.convert(model, keeps_values=True)
    if spec.task.generates:
        layout = GraphShapes(spec)
        module.cache = HostCache(layout.scratch + 1, layout.block, spec.slots + 1)
        if spec.takes_vectors:
            input_embeds.attach(module, layout.vision)
    if spec.lora:
        AdapterTable(spec, Plan(1)).attach(module)
    return module


def to_trace(spec: GraphSpec, cores: Collectives) -> Any:
    """Reads the checkpoint, and returns the module from which one core's graphs are traced."""
    if spec.is_tower:
        return without_buffers(loading.filled(spec))
    return for_tracing(weights.fill(weights.empty_model(spec), spec), spec, cores)


def for_tracing(
    model: Any,
    spec: GraphSpec,
    cores: Collectives | None = None,
    localities: list[Locality] | None = None,
) -> Any:
    """Returns the module to trace.

    With ``cores``, it has the shapes of one core's share, and not the weights' values. Without, it
    is the whole model and can also be run.
    """
    has_exact_sampler = support.has_exact_sampler(spec)
    splits_logits = has_exact_sampler and spec.tp > 1 and treats_logits_alike(model)
    module = _wrapped(model, spec, localities, is_traced=True)
    plan = sharding.plan(model, spec) if cores else Plan(1)
    splits_logits = splits_logits and plan.splits_head(model)
    without_buffers(model)
    if cores:
        split_layers(model, plan, cores, joins_head=not splits_logits)
    if spec.quantization:
        int8.convert(model, keeps_values=not cores)
    if not spec.task.generates:
        _require_static(module, spec)
        return module
    layout = GraphShapes(spec)
    if spec.takes_vectors:
        input_embeds.attach(module, layout.vision)
    module.cache = measuring = MeasuringCache(layout.scratch + 1, layout.block, spec.slots + 1)
    _require_static(module, spec)
    del module.cache
    module.cache = TracedCache(measuring.needed)
    if support.reads_rank(spec):
        module.rank = torch.nn.Parameter(torch.zeros(1, dtype=torch.int32), requires_grad=False)
    if cores and support.joins_by_sums(spec):
        cores.rank_for_sums = lambda: module.rank
    if layout.sizes:
        module.exact_sampler = Sampler(layout.sizes, cores if splits_logits else None)
    module.attends_in_tiles = not spec.cpu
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


def _wrapped(
    model: Any, spec: GraphSpec, localities: list[Locality] | None, is_traced: bool
) -> Any:
    """Refuses a decoder that takes its positions from the cache's length."""
    fixed_rope.fix(model, spec.model.config, spec.max_len)
    if not spec.task.generates:
        return wrapped(prepare(model, spec), spec.model)
    localities = (
        localities or miniature.of(spec.model, spec.max_len, len(spec.stages)).true_localities
    )
    decoder = Decoder(prepare(model, spec), 1, localities, spec.is_last_stage)
    decoder.is_traced, decoder.takes_hidden_states = is_traced, not spec.is_first_stage
    with torch.no_grad(), _refusing(model, "it cannot be checked at every position"):
        position = first_wrong_position(decoder, spec.max_len)
    if position is not None:
        raise UnsupportedError(
            f"{type(model).__name__} cannot run as static graphs past {position} tokens: a layer "
            "takes its position from the cache's length, and not from position_ids. Set "
            f"max_model_len to {position} or less, or serve it with another backend."
        )
    decoder.block_size = GraphShapes(spec).block
    return decoder


def _require_static(module: Any, spec: GraphSpec) -> None:
    """Refuses a model whose shapes or branches depend on its data, since it cannot be traced."""
    cause = "its shapes or branches depend on its data, so it runs in CPU mode alone"
    inputs = next(iter(examples(spec).values()))
    with _refusing(module.model, cause), torch.no_grad(), WithoutValues():
        module(*inputs)


@contextmanager
def _refusing(model: Any, cause: str) -> Iterator[None]:
    """Turns any error in the block into an UnsupportedError that gives ``cause``."""
    try:
        yield
    except Exception as error:  # The model's own code may raise anything.
        detail = str(error).partition("\n")[0][:160]
        raise UnsupportedError(
            f"{type(model).__name__} cannot run as static graphs: {cause} "
            f"({type(error).__name__}: {detail})."
        ) from error
