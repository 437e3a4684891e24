"""Attention over a block cache, in the place of a Hugging Face model's own."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

IMPLEMENTATION = "vllm_neuron"


class Cache(Protocol):
    def exchange(self, index: int, new: Tensor, writes: Tensor, table: Tensor) -> Tensor:
        """Store ``new`` [B, heads, T, D] in buffer ``index``; return ``table``'s part of it."""


@dataclass
class Call:
    """One forward call's inputs. Not every model hands extra arguments down to attention."""

    cache: Cache
    positions: Tensor  # [B, T]
    writes: Tensor  # [B, T]: block * block size + offset
    table: Tensor  # [B, blocks]
    picks: Tensor  # [B, 1 or T]: the positions whose logits are wanted
    adapters: Tensor  # [B]: row of the adapter table
    is_traced: bool = False
    layers: list[Any] = field(default_factory=list)  # The attention modules that have run.
    tapped: dict[str, Tensor] = field(default_factory=dict)
    masks: dict[tuple[int, int, int], Tensor] = field(default_factory=dict)

    def exchange(self, layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        index = 2 * len(self.layers)
        self.layers.append(layer)
        return (
            self.cache.exchange(index, key, self.writes, self.table),
            self.cache.exchange(index + 1, value, self.writes, self.table),
        )

    def mask(self, length: int, window: int, chunk: int, dtype: torch.dtype) -> Tensor:
        """[B, 1, T, L], to be added to the scores."""
        if (length, window, chunk) not in self.masks:
            queries = self.positions[:, None, :, None]
            keys = torch.arange(length, device=queries.device, dtype=queries.dtype)
            visible = keys <= queries
            if window:
                visible = visible & (keys > queries - window)
            if chunk:
                visible = visible & (keys // chunk == queries // chunk)
            # In float16, another request's large key could outweigh any finite mask.
            hidden = -torch.inf
            self.masks[length, window, chunk] = torch.where(visible, 0.0, hidden).to(dtype)
        return self.masks[length, window, chunk]


current: ContextVar[Call] = ContextVar("vllm_neuron_call")


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    call = current.get()
    batch, heads, width, size = query.shape
    key, value = call.exchange(module, key, value)
    group = heads // key.shape[1]
    # The query heads that share a key head become more positions, so that keys are not copied.
    query = query.reshape(batch, -1, group * width, size)
    mask = call.mask(key.shape[2], *_locality(module, options), query.dtype)
    if width > 1 and group > 1:
        mask = mask.repeat(1, 1, group, 1)
    scale = size**-0.5 if scaling is None else scaling
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    if softcap is None and sinks is None and not call.is_traced:
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scale
        )
    else:
        scores = query @ key.transpose(2, 3) * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores + mask
        if sinks is not None:
            column = sinks.reshape(1, -1, group, 1).expand(batch, -1, -1, width)
            scores = torch.cat([scores, column.reshape(batch, -1, group * width, 1)], -1)
        weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]]
        mixed = weights.to(value.dtype) @ value
    return mixed.reshape(batch, heads, width, -1).transpose(1, 2).contiguous(), None


def _locality(module: Any, options: dict[str, Any]) -> tuple[int, int]:
    """The layer's sliding window and attention chunk, 0 for none. Some models pass neither."""
    config = getattr(module, "config", None)
    kinds, layer = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    window = getattr(config, "sliding_window", None) or 0
    if kinds and layer is not None:
        chunk = getattr(config, "attention_chunk_size", None) or 0
        return (
            window if kinds[layer] == "sliding_attention" else 0,
            chunk if kinds[layer] == "chunked_attention" else 0,
        )
    if "sliding_window" in options:
        return options["sliding_window"] or 0, 0
    return window if getattr(config, "use_sliding_window", True) else 0, 0


class OwnAttention(transformers.DynamicCache):
    """For a model that attends by itself, and hands its keys and values to transformers' cache."""

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return current.get().exchange(None, key, value)


def own_attention_inputs(model: Any, length: int) -> dict[str, Any]:
    call = current.get()
    mask = call.mask(length, *_locality(model, {}), model.dtype)
    return {"attention_mask": mask, **cache_inputs(model, OwnAttention())}


def cache_inputs(model: Any, cache: OwnAttention) -> dict[str, Any]:
    """transformers 5.25 has renamed the argument, and is going to ignore its old name."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}


transformers.AttentionInterface.register(IMPLEMENTATION, attend)
