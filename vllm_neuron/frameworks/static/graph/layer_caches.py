"""Describes what each layer caches, by running the model's own code on one token.

Masks, buffers and the memory estimate all read this description. The model needs no weights for it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError, first_line
from vllm_neuron.frameworks.static.graph.attention import choice
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.attention.layout import (
    STATE_POSITIONS,
    CacheLayout,
    PlacedLayer,
    cache_groups,
    placed_state,
)
from vllm_neuron.frameworks.static.graph.decoder import Decoder
from vllm_neuron.frameworks.static.graph.parallel import sharding, stage
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.graph.parallel.shards import Shard, evenly
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs
from vllm_neuron.frameworks.static.graph.sizeless import remembered
from vllm_neuron.model import draft_heads, miniature
from vllm_neuron.model.layers import LayerCache
from vllm_neuron.model.locality import Locality
from vllm_neuron.model.weights import cache_scales
from vllm_neuron.model.without_weights import WithoutWeights

SLOT_BLOCK = 16  # A slot cache is stored in blocks too, of this many positions.


def block_size(spec: GraphSpec) -> int:
    return spec.paging.block_size if spec.paging else SLOT_BLOCK


def cache_layout(spec: GraphSpec, is_split: bool = True) -> CacheLayout:
    """Returns the layout of one core's cache, or of the whole model's if it is not split."""
    is_split = is_split and not choice.has_older_attention(spec)
    caches = _shared_caches(spec, is_split)
    reads_windows = not choice.has_own_attention(spec)
    divides, pending = choice.divides_cache(spec), spec.lookahead + 1
    return _layout(caches, block_size(spec), spec.cache_groups, reads_windows, divides, pending)


_layout = functools.lru_cache(maxsize=32)(CacheLayout.of)


def groups_of(spec: GraphSpec) -> tuple[Locality, ...]:
    """Returns the cache groups of the whole model, which every stage of a pipeline shares."""
    if not spec.task.generates or choice.has_own_attention(spec):
        return (Locality(),)
    return cache_groups(_shared_caches(replace(spec, stage=None), is_split=False))


def localities_of(spec: GraphSpec) -> tuple[Locality, ...]:
    return tuple(miniature.of(spec.model, spec.max_len, len(spec.stages)).true_localities)


def _shared_caches(spec: GraphSpec, is_split: bool) -> tuple[LayerCache, ...]:
    return remembered(
        spec,
        ("caches", is_split, localities_of(spec)),
        lambda: tuple(layer_caches(spec, sharding.plan_of(spec) if is_split else None)),
    )


def layer_caches(spec: GraphSpec, plan: Plan | None = None) -> list[LayerCache]:
    """Returns what the spec's layers cache, in the order of use.

    With a ``plan``, the shapes are those on one core.
    """
    localities = localities_of(spec)
    whole, is_owned = _recorded(prepared_meta_model(spec)), stage.owns(spec)
    narrow = cache_scales.DTYPES.get(spec.cache_dtype or "")
    own = [index for index, layer in enumerate(whole) if is_owned(layer.module)]

    def completed(layer: LayerCache) -> LayerCache:
        locality = localities[(miniature.layer_of(layer.module) or 0) % len(localities)]
        return (_on_one_core(layer, plan) if plan else layer)._replace(
            dtype=narrow if narrow and layer.kind in ("attention", "latent") else layer.dtype,
            locality=Locality() if layer.is_of_draft_head else locality,
            shares_with=None if layer.shares_with is None else layer.shares_with - own[0],
        )

    return [completed(whole[index]) for index in own]


def _on_one_core(layer: LayerCache, plan: Plan) -> LayerCache:
    """A cache is divided as the weight is that makes its contents."""

    def shard(*weights: str) -> Shard | None:
        sharded_dims = (plan.sharded_dims.get(f"{layer.module}.{each}") for each in weights)
        return next((cut.shard for cut in sharded_dims if cut), None)

    def part(whole: int, of: Shard | None) -> int:
        return whole * of.width // of.whole if of else whole

    first, *rest = layer.shapes[0]
    if layer.kind == "hidden":
        return layer._replace(shapes=((-(-first // plan.tp),),))
    if layer.kind == "recurrent" and len(rest) == 1:  # A convolution's last inputs.
        return layer._replace(
            shapes=((first, part(rest[0], shard("conv1d.weight", "conv.weight"))),)
        )
    if layer.kind == "recurrent":
        return layer._replace(shapes=((part(first, shard("A_log")), *rest),))
    is_split = layer.module in plan.summed_blocks and f"{layer.module}.k_proj" not in plan.joined
    if layer.kind == "latent" or not is_split:
        return layer._replace(copies=plan.tp)
    keys = shard("k_proj.weight") or evenly(first, plan.tp)  # A fused projection divides evenly.
    shapes = tuple((part(heads, keys), size) for heads, size in layer.shapes)
    return layer._replace(shapes=shapes, copies=keys.copies(plan.tp))


@functools.lru_cache(maxsize=4)
def _recorded(model: Any) -> list[LayerCache]:
    decoder = Decoder(model)
    decoder.cache = recorder = _Recorder(model)
    try:
        with recorder.following_modules(), torch.no_grad(), WithoutWeights():
            decoder(**DecoderInputs.of_prompt(1).by_name())
    except Exception as error:  # The model's own code may raise anything.
        raise UnsupportedError(
            f"{type(model).__name__} cannot run as static graphs: it fails on our attention and "
            f"cache ({first_line(error)}). Serve it with another backend."
        ) from error
    return [each.cache for each in recorder.layout.layers]


class _Recorder(KVCache):
    """A cache that stores nothing, and notes what it is asked to store."""

    def __init__(self, model: Any) -> None:
        super().__init__(CacheLayout.of([], block_size=1), blocks=1, states=1)
        self._modules_by_name = dict(model.named_modules())
        self._dtype, self._running = model.dtype, list[str]()
        self._stored: dict[int, tuple[Tensor, Tensor]] = {}
        self._states = {STATE_POSITIONS: torch.zeros(1, 1, dtype=torch.int32)}

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        def leave(*_: Any) -> None:
            self._running.pop()

        with ExitStack() as hooks:
            for name, module in self._modules_by_name.items():
                enter = functools.partial(lambda name, *_: self._running.append(name), name)
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def store(self, index: int, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
        """A layer that is given an earlier layer's keys and values shares that layer's cache."""
        same = (at for at, each in self._stored.items() if each[0] is key and each[1] is value)
        name, shapes = self._running[-1], tuple((e.shape[1], e.shape[3]) for e in (key, value))
        layer = LayerCache("attention", name, shapes, key.dtype, shares_with=next(same, None))
        is_latent = hasattr(self._modules_by_name[name], "caches_latent")
        layer = layer._replace(kind="latent") if is_latent else layer
        self.layout.layers.append(PlacedLayer(layer, 0, False, (), 1))
        self._stored[index] = key, value

    def gather(self, index: int, table: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._stored[index]

    def exchange_hidden(self, index: int, hidden: Tensor, inputs: DecoderInputs) -> Tensor:
        layer = LayerCache("hidden", draft_heads.NAME, ((hidden.shape[2],),), hidden.dtype)
        self.layout.layers.append(PlacedLayer(layer, 0, False, (), 1))
        return hidden

    def state_buffers(self, index: int, shape: tuple[int, ...], dtype: torch.dtype) -> list[str]:
        layer = placed_state(LayerCache("recurrent", self._running[-1], (shape,), dtype), index, 1)
        self.layout.layers.append(layer)
        for each in layer.placements:
            self._states[each.buffer] = torch.zeros(1, *each.shape, dtype=dtype)
        return super().state_buffers(index, shape, dtype)

    def read_cross(self, index: int, shape: tuple[int, ...], rows: Tensor) -> list[Tensor]:
        layer = LayerCache("cross", self._running[-1], (shape, shape), self._dtype)
        self.layout.layers.append(PlacedLayer(layer, 0, False, (), 1))
        return [torch.zeros(1, *shape, dtype=self._dtype)] * 2

    def read_state(self, name: str, rows: Tensor) -> Tensor:
        return self._states[name]

    def write_state(self, name: str, rows: Tensor, states: Tensor) -> None:
        pass
