"""Attention over our cache of blocks, which replaces a Hugging Face model's own attention."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention import mla
from vllm_neuron.frameworks.static.graph.context import current
from vllm_neuron.model.locality import Locality

IMPLEMENTATION = "vllm_neuron"
# A prefill attends to this many cached positions at a time, so that its scores take the same memory
# however long the context is.
TILE = 2048
_SHORTEST_TILED = 128  # The scores of fewer new tokens than this are small anyway.


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Our attention function, with the signature that transformers' AttentionInterface expects."""
    key, value = current.get().exchange(key, value)
    mix = partial(_mix, module, query.shape[3] ** -0.5 if scaling is None else scaling, options)
    if hasattr(module, "caches_latent"):
        mixed = mla.attend(module, query, key, value, mix)
    else:
        mixed = mix(query, key, value)
    return mixed.transpose(1, 2).contiguous(), None


def _mix(
    module: Any, scale: float, options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Takes and returns tensors of [batch, heads, positions, head size]."""
    context = current.get()
    batch, heads, width, size = query.shape
    group = heads // key.shape[1]
    # Query heads that share a key head are treated as extra positions of one head, so that the keys
    # need not be copied.
    query = query.reshape(batch, -1, group * width, size)
    mask = context.mask(key.shape[2], module.locality, query.dtype)
    if width > 1 and group > 1:
        mask = mask.repeat(1, 1, group, 1)
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    if softcap is None and sinks is None and not context.is_traced:
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scale
        )
        return mixed.reshape(batch, heads, width, -1)
    # The compiler has crashed on scores of four dimensions (NCC_INLA001), so rows and heads fold.
    mask = mask.expand(-1, key.shape[1] if batch > 1 else 1, -1, -1)
    query, key, value, mask = (each.flatten(0, 1) for each in (query, key, value, mask))
    sink = None if sinks is None else _sink_column(sinks, batch, group, width)
    if context.tile and width >= _SHORTEST_TILED and key.shape[1] > context.tile:
        mixed = _attend_in_tiles(query, key, value, mask, scale, softcap, sink, context.tile)
    else:
        scores = _scores(query, key, mask, scale, softcap)
        if sink is not None:
            scores = torch.cat([scores, sink], -1)
        weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[1]]
        mixed = weights.to(value.dtype) @ value
    return mixed.reshape(batch, heads, width, -1)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor, scale: float, softcap: float | None
) -> Tensor:
    scores = query @ key.mT * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    return scores + mask


def _sink_column(sinks: Tensor, batch: int, group: int, width: int) -> Tensor:
    """Returns each head's sink as one more score for each query. A sink has no value."""
    column = sinks.reshape(1, -1, group, 1).expand(batch, -1, -1, width)
    return column.reshape(-1, group * width, 1)


def _attend_in_tiles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sink: Tensor | None,
    tile: int,
) -> Tensor:
    """Keeps a running softmax over the tiles, as flash attention does."""
    # The peak starts finite, so that a tile which is wholly masked gives zeros and not NaN.
    peak = query.new_full((*query.shape[:-1], 1), -1e30, dtype=torch.float32)
    total = mixed = torch.zeros_like(peak)
    if sink is not None:
        peak, total = sink.float(), torch.ones_like(peak)
    tiles = key.split(tile, 1), value.split(tile, 1), mask.split(tile, 2)
    for keys, values, masks in zip(*tiles, strict=True):
        scores = _scores(query, keys, masks, scale, softcap).float()
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
        earlier = total * decay
        total, peak = earlier + weights.sum(-1, keepdim=True), new_peak
        # Normalised weights cannot overflow float16 in the product.
        divisor = total.clamp(min=1.0)
        mixed = mixed * (earlier / divisor) + ((weights / divisor).to(value.dtype) @ values).float()
    return mixed.to(value.dtype)


class OwnAttention(transformers.DynamicCache):
    """Gives our cache the interface of transformers' cache.

    It is for a model that computes attention in its own code, and so never calls ``attend``.
    """

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return current.get().exchange(key, value)


def own_attention_inputs(model: Any, length: int, locality: Locality) -> dict[str, Any]:
    """Returns the extra arguments for a model that computes attention in its own code."""
    context = current.get()
    mask = context.mask(length, locality, model.dtype)
    return {"attention_mask": mask, **cache_inputs(model, OwnAttention())}


def cache_inputs(model: Any, cache: OwnAttention) -> dict[str, Any]:
    """transformers 5.25 has renamed the argument, and is going to ignore its old name."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}


transformers.AttentionInterface.register(IMPLEMENTATION, attend)
