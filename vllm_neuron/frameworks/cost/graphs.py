"""Runs one core's share of the static graphs on the meta device, and counts their work."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.cost.operators import OperatorCounter
from vllm_neuron.frameworks.cost.rates import Work
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.graph import builder
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.attention.layout import CacheLayout
from vllm_neuron.frameworks.static.graph.decoder import Decoder
from vllm_neuron.frameworks.static.graph.inputs import InputBuilder
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.frameworks.static.graph.layers import int8
from vllm_neuron.frameworks.static.graph.parallel import sharding
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives
from vllm_neuron.frameworks.static.graph.parallel.splitting import split_layers
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.frameworks.static.graph.shapes import Graph
from vllm_neuron.model import draft_heads, fixed_rope
from vllm_neuron.model.architecture import ModelDims

_Kind = tuple[object, ...]  # It is equal for layers that do the same work.


class Counted(NamedTuple):
    work: Work
    instructions: int  # The fewest that its matrix products can take.
    largest_bytes: int  # Of any tensor that it makes.


class GraphCounter:
    """Counts a whole decoder, without its sampler and its adapters.

    It runs the first layer of each kind, and repeats that layer's counts for the others.
    """

    def __init__(self, part: GraphSpec) -> None:
        self._part, self._inputs = part, InputBuilder(part)
        self.count = functools.cache(self._count)
        self._counter = OperatorCounter((), ())
        self._of_kind: dict[_Kind, tuple[Any, Counter[str]]] = {}
        model, layout = self._short_copy(prepared_meta_model(part), cache_layout(part))
        cores, plan = self._counting_collectives(), sharding.plan_of(part)
        self._decoder = Decoder(model)
        if head := draft_heads.of(model):
            head.register_forward_pre_hook(lambda *_: self._counter.forget_reads())
            head.register_forward_hook(lambda *_: self._counter.counts.update(layers=1))
        with torch.device("meta"):
            fixed_rope.fix(model, part.model.config, part.max_len)
            joins_head = not support.has_exact_sampler(part)
            split_layers(builder.without_buffers(model), plan, cores, joins_head)
            if part.quantization:
                int8.convert(model, keeps_values=False)
        self._decoder.cache = KVCache(layout, 1, 2, cores).to("meta")
        self._decoder.cache.is_traced = True

    def _count(self, graph: Graph) -> Counted:
        decoder = self._decoder
        inputs = {name: each.to("meta") for name, each in self._inputs(graph, []).items()}
        self._counter = counter = OperatorCounter(decoder.parameters(), decoder.cache.buffers())
        self._of_kind.clear()
        with torch.device("meta"), torch.no_grad(), _without_autocast(), counter:
            decoder(**inputs)
        instructions = counter.counts.pop("instructions")
        work = Work(**counter.counts, cores=self._part.tp, stages=len(self._part.stages) or 1)
        return Counted(work, instructions, counter.largest_bytes)

    def _short_copy(self, shared: Any, layout: CacheLayout) -> tuple[Any, CacheLayout]:
        """Returns a copy in which only one layer of each kind has modules, and the copy's cache."""
        count = ModelDims.of(self._part.model).layers
        prefix, layers = next(
            (name, each)
            for name, each in shared.named_modules()
            if isinstance(each, torch.nn.ModuleList) and len(each) >= count
        )
        firsts: dict[_Kind, int] = {}
        copies: dict[int, Any] = {id(shared.config): shared.config}
        kept = []
        for index, layer in enumerate(layers):
            name = f"{prefix}.{index}."
            own = [each for each in layout.layers if f"{each.cache.module}.".startswith(name)]
            kind: _Kind = _kind_of(layer), *(each.cache._replace(module="") for each in own)
            if firsts.setdefault(kind, index) == index:
                kept += own
            else:
                copies[id(layer)] = hollow = copy.copy(layer)
                repeat = functools.partial(self._repeat, kind)
                vars(hollow).update(_modules={}, _parameters={}, _buffers={}, forward=repeat)
        kept += [each for each in layout.layers if each.cache.is_of_draft_head]
        model = copy.deepcopy(shared, copies)
        for kind, index in firsts.items():
            layer = model.get_submodule(prefix)[index]
            layer.forward = functools.partial(self._run_first, kind, layer.forward)
        return model, replace(layout, layers=kept)

    def _run_first(self, kind: _Kind, run: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        counts = self._counter.counts
        before = counts.copy()
        counts["layers"] += 1
        output = run(*args, **named)
        self._of_kind[kind] = output, counts - before
        return output

    def _repeat(self, kind: _Kind, /, *_: Any, **__: Any) -> Any:
        output, counts = self._of_kind[kind]
        self._counter.counts.update(counts)
        return output

    def _counting_collectives(self) -> Collectives:
        cores, shapes = Collectives(self._part.tp), Collectives(self._part.tp)

        def sent(whole: Tensor, among: int, rounds: int) -> Tensor:
            self._counter.counts["collectives"] += 1
            self._counter.counts["sent_bytes"] += rounds * whole.nbytes * (among - 1) // among
            return whole

        cores.sum = lambda part: sent(part, cores.count, 2)
        cores.sum_among = lambda part, size: sent(part, size, 2)
        cores.gather = lambda share: sent(shapes.gather(share), cores.count, 1)
        cores.gather_among = lambda share, dim, size: sent(
            shapes.gather_among(share, dim, size), size, 1
        )
        cores.joins_by_sums = support.joins_by_sums(self._part)
        return cores


@contextmanager
def _without_autocast() -> Iterator[None]:
    """transformers 4 turns autocast off for its rotary positions, which fails on this device."""
    autocast, vars(torch)["autocast"] = torch.autocast, lambda *_, **__: nullcontext()
    try:
        yield
    finally:
        vars(torch)["autocast"] = autocast


def _kind_of(layer: torch.nn.Module) -> _Kind:
    """Layers do the same work if their modules have the same types, shapes and switches."""
    return tuple(
        (
            type(module),
            *(each.shape for each in module._parameters.values() if each is not None),
            *(each for each in vars(module).values() if isinstance(each, bool | str)),
        )
        for module in layer.modules()
    )
