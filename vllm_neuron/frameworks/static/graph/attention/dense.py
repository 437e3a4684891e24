"""The dense attention backend, in which every row of a batch reads equally many blocks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.interface import LAST_SEEN
from vllm_neuron.frameworks.static.graph.attention import mla
from vllm_neuron.frameworks.static.graph.attention.backend import Scoring, table_of
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs
from vllm_neuron.model.locality import Locality

# A prefill attends to this many cached positions at a time, so that its scores take the same memory
# however long the context is.
TILE = 2048
_SHORTEST_TILED = 128  # The scores of fewer new tokens than this are small anyway.


class DenseAttention:
    def __init__(
        self, cache: KVCache, inputs: DecoderInputs, is_bidirectional: Callable[[bool], bool]
    ) -> None:
        """``is_bidirectional`` is the method of the Tower whose vectors the decoder takes."""
        self._cache, self._inputs, self._is_bidirectional = cache, inputs, is_bidirectional
        self._masks: dict[tuple[Locality, bool], Tensor] = {}

    def attend(
        self, index: int, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        key, value = self.exchange(index, key, value)
        layer = self._cache.layout.layers[index]
        # The layer's locality would not do, since it has no window that no sequence can outgrow.
        sees_ahead = self._is_bidirectional(getattr(module, "is_sliding", False))
        mask = self.mask(layer.cache.locality, layer.is_local, query.dtype, sees_ahead)
        mix = partial(self._mix, mask, scoring)
        if layer.cache.kind == "latent":
            return mla.attend(module, query, key, value, mix)
        return mix(query, key, value)

    def exchange(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Caches a layer's new keys and values, and returns all that it attends to."""
        self._cache.store(index, key, value, self._inputs.slot_mapping)
        layout = self._cache.layout
        return self._cache.gather(
            index, table_of(layout.layers[index], layout, self._inputs), key.dtype
        )

    def mask(
        self, locality: Locality, is_local: bool, dtype: torch.dtype, sees_ahead: bool = False
    ) -> Tensor:
        """Returns the mask [B, 1, T, positions in the table] that is added to the scores."""
        if (kind := (locality, sees_ahead)) not in self._masks:
            queries = last = self._inputs.positions[:, None, :, None]
            if sees_ahead and self._inputs.mm_positions is not None:
                last = self._inputs.mm_positions[:, None, :, LAST_SEEN, None]
            starts = self._inputs.window_starts
            table = self._inputs.window_tables if is_local else self._inputs.block_table
            assert table is not None
            length = table.shape[-1] * self._cache.layout.block_size
            keys = torch.arange(length, device=queries.device, dtype=queries.dtype)
            if is_local and starts is not None:
                first = starts[:, None, None, None]
                # Padding has position 0, and would give NaN if it saw no key at all.
                keys, queries, last = keys + first, queries.maximum(first), last.maximum(first)
            visible = locality.visible(queries, keys, last)
            # In float16, another request's large key could outweigh any finite mask.
            self._masks[kind] = torch.where(visible, 0.0, -torch.inf).to(dtype)
        return self._masks[kind]

    def _mix(
        self, mask: Tensor, scoring: Scoring, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Takes and returns tensors of [B, heads, positions, size]."""
        batch, heads, width, size = query.shape
        group = heads // key.shape[1]
        # Query heads that share a key head are treated as extra positions of one head, so that the
        # keys need not be copied.
        query = query.reshape(batch, -1, group * width, size)
        is_long = width >= _SHORTEST_TILED and key.shape[2] > TILE
        is_tiled = self._cache.is_traced and batch == 1 and is_long
        if width > 1 and group > 1 and not is_tiled:  # A long mask's copies could take gigabytes.
            mask = mask.repeat(1, 1, group, 1)
        if scoring.softcap is None and scoring.sinks is None and not self._cache.is_traced:
            mixed = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, mask, scale=scoring.scale
            )
            return mixed.reshape(batch, heads, width, -1)
        # The compiler has crashed on scores of four dimensions (NCC_INLA001), so heads become rows.
        mask = mask.expand(-1, key.shape[1] if batch > 1 else 1, -1, -1)
        query, key, value, mask = (each.flatten(0, 1) for each in (query, key, value, mask))
        sink = None if scoring.sinks is None else _sink_column(scoring.sinks, batch, group, width)
        if is_tiled:
            mixed = _attend_in_tiles(query, key, value, mask, scoring, sink)
        else:
            scores = scoring.of(query, key) + mask
            if sink is not None:
                scores = torch.cat([scores, sink], -1)
            weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[1]]
            mixed = weights.to(value.dtype) @ value
        return mixed.reshape(batch, heads, width, -1)


def _sink_column(sinks: Tensor, batch: int, group: int, width: int) -> Tensor:
    """Returns each head's sink as one more score for each query. A sink has no value."""
    column = sinks.reshape(1, -1, group, 1).expand(batch, -1, -1, width)
    return column.reshape(-1, group * width, 1)


def _attend_in_tiles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scoring: Scoring,
    sink: Tensor | None,
) -> Tensor:
    """Keeps a running softmax over the tiles, as flash attention does. All heads have one mask."""
    # The peak starts finite, so that a tile which is wholly masked gives zeros and not NaN.
    peak = query.new_full((*query.shape[:-1], 1), -1e30, dtype=torch.float32)
    total = mixed = torch.zeros_like(peak)
    if sink is not None:
        peak, total = sink.float(), torch.ones_like(peak)
    tiles = key.split(TILE, 1), value.split(TILE, 1), mask.split(TILE, 2)
    for keys, values, masks in zip(*tiles, strict=True):
        scores = scoring.of(query, keys)
        scores = (scores.reshape(-1, *masks.shape[1:]) + masks).reshape(scores.shape).float()
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
        earlier = total * decay
        total, peak = earlier + weights.sum(-1, keepdim=True), new_peak
        # Normalised weights cannot overflow float16 in the product.
        divisor = total.clamp(min=1.0)
        mixed = mixed * (earlier / divisor) + ((weights / divisor).to(value.dtype) @ values).float()
    return mixed.to(value.dtype)
