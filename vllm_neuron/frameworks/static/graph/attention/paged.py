"""The paged attention backend, in which a decode reads one flat list of its rows' live pages.

A page is a few consecutive blocks of one row. Each page is attended to alone, and a second softmax
then weighs a row's pages by the logarithms of their sums. The cores that divide a cache by position
merge their results in the same way. Below, P is the number of pages, and G the number of queries
that share a key head: its query heads, times the T new tokens of a row.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention import mla
from vllm_neuron.frameworks.static.graph.attention.backend import Scoring, table_of
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.attention.layout import PlacedLayer
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs
from vllm_neuron.sampling.graph_ops import constant, one_hot

_HIDDEN = -1e30  # The score of what is not seen. It is finite, so a page may hold nothing else.
# On Trn1, one more collective costs as much as sending about this many bytes.
_WORTH_A_COLLECTIVE = 2 * 2**20


class PagedAttention:
    def __init__(self, cache: KVCache, inputs: DecoderInputs) -> None:
        self._cache, self._inputs = cache, inputs
        self._masks: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def attend(
        self, index: int, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        layer = self._cache.layout.layers[index]
        self._cache.store(index, key, value, self._inputs.slot_mapping)
        table = table_of(layer, self._cache.layout, self._inputs)
        key, value = self._cache.gather(index, table, key.dtype, is_whole=False)
        mix = partial(self._mix, layer, scoring)
        if layer.cache.kind == "latent":
            return mla.attend_folded(module, query, key, value, mix)
        return mix(query, key, value)

    def _mix(
        self, layer: PlacedLayer, scoring: Scoring, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Takes queries of [B, heads, T, size], and pages of [P, key heads, positions, size]."""
        mixed, log_sums = self._over_cache(layer, scoring, query, key, value)
        if scoring.sinks is not None:  # A sink counts once for a row, however many pages it has.
            mixed = mixed * (log_sums - scoring.sinks.reshape(-1, 1, 1)).sigmoid()
        # The query's own NaN was kept out of the list, and must still show in its row.
        return (mixed + _poison(query)).to(value.dtype)

    def _over_cache(
        self, layer: PlacedLayer, scoring: Scoring, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the results, and the logarithms of their softmaxes' sums as [B, heads, T, 1]."""
        batch, heads, width, _ = query.shape
        grouped = query.reshape(batch, key.shape[1], -1, query.shape[3])
        if layer.sharers > 1:
            grouped = self._cache.cores.gather_among(grouped, 2, layer.sharers)
        mixed, log_sums = _over_pages(grouped, key, value, *self._masks_of(layer), scoring)
        if layer.sharers > 1:
            mixed, log_sums = self._merged(mixed, log_sums, layer.sharers)
        return mixed.reshape(batch, heads, width, -1), log_sums.reshape(batch, heads, width, -1)

    def _masks_of(self, layer: PlacedLayer) -> tuple[Tensor, Tensor]:
        """Returns which pages each row has, as [B, P], and what each sees, as [P, T, positions]."""
        kind = layer.is_local, layer.cache.locality, layer.sharers
        if kind not in self._masks:
            pages = self._inputs.window_pages if layer.is_local else self._inputs.pages
            assert pages is not None
            rows, starts, first_queries = pages.unbind(1)
            layout, (batch, width) = self._cache.layout, self._inputs.positions.shape
            own = layout.block_size // layer.sharers
            length = table_of(layer, layout, self._inputs).shape[1] * layout.block_size
            held = np.arange(length, dtype=np.int32).reshape(-1, layout.block_size)
            keys = starts[:, None] + constant(held[:, :own].flatten(), pages)
            if layer.sharers > 1:
                keys = keys + self._cache.cores.place_among(layer.sharers) * own
            offsets = torch.arange(width, device=pages.device, dtype=pages.dtype)
            queries = (first_queries[:, None] + offsets)[..., None]
            visible = layer.cache.locality.visible(queries, keys[:, None], queries)
            if layer.cache.is_of_draft_head:  # No hidden state comes before position 0.
                visible = visible & (keys[:, None] > 0)
            self._masks[kind] = one_hot(rows, batch).T, visible
        return self._masks[kind]

    def _merged(self, mixed: Tensor, log_sums: Tensor, sharers: int) -> tuple[Tensor, Tensor]:
        """Merges the results of the cores that divide a cache, and returns this core's heads."""
        cores = self._cache.cores

        def own_heads(all_heads: Tensor, dim: int) -> Tensor:
            by_core = all_heads.unflatten(dim, (sharers, -1))
            is_own = one_hot(cores.place_among(sharers)[0], sharers)[:, None, None]
            return torch.where(is_own, by_core, 0).sum(dim)

        if sharers * mixed.numel() * 4 <= _WORTH_A_COLLECTIVE:
            both = torch.cat([mixed.float(), log_sums], 3)[None]
            both = own_heads(cores.gather_among(both, 0, sharers), 3)
            weights, total = _softmax(both[..., -1:], 0)
            return (weights * both[..., :-1]).sum(0), total[0]
        total = _softmax(cores.gather_among(log_sums[None], 0, sharers), 0)[1][0]
        weighted = (mixed * (log_sums - total).exp()).to(mixed.dtype)
        return own_heads(cores.sum_among(weighted, sharers), 2), own_heads(total, 2)


def _over_pages(
    query: Tensor, key: Tensor, value: Tensor, is_own: Tensor, visible: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """Attends with queries of [B, key heads, G, size] to the pages that this core holds.

    Returns the results, and the logarithms of their softmaxes' sums as [B, key heads, G, 1].

    Products with ``is_own`` hand each page its query and add up each row's pages, because gathers
    of such small pieces are slow. Zero times NaN is NaN, so nothing but finite values enters them.
    """
    (batch, key_heads, group, _), pages = query.shape, len(key)
    by_page = is_own.T.to(query.dtype) @ finite(query).flatten(1)
    # The compiler has crashed on scores of four dimensions (NCC_INLA001), so heads become rows.
    scores = scoring.of(by_page.view(pages * key_heads, group, -1), key.flatten(0, 1)).float()
    visible = visible[:, None].expand(-1, key_heads * group // visible.shape[1], -1, -1)
    weights, log_sums = _softmax(torch.where(visible.reshape(scores.shape), scores, _HIDDEN), -1)
    mixed = weights.to(value.dtype) @ value.flatten(0, 1)
    # A page's NaN goes to its own row alone, through the logarithm, which enters no product.
    log_sums = (log_sums + _poison(mixed)).view(pages, -1).T[:, None]
    weights, log_sums = _softmax(torch.where(is_own, log_sums, _HIDDEN), -1)
    weights = torch.where(is_own, weights, 0.0).to(value.dtype)  # A padding row has no page.
    mixed = weights @ finite(mixed).view(pages, key_heads * group, -1).transpose(0, 1)
    mixed, log_sums = (
        each.transpose(0, 1).reshape(batch, key_heads, group, -1) for each in (mixed, log_sums)
    )
    return mixed, log_sums


def _softmax(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns the softmax of float32 scores, and the logarithm of its sum."""
    peak = scores.amax(dim, keepdim=True)
    weights = (scores - peak).exp()
    total = weights.sum(dim, keepdim=True)
    return weights / total, peak + total.log()


def _is_finite(values: Tensor) -> Tensor:
    return values.abs() <= torch.full_like(values, torch.finfo(values.dtype).max)


def finite(values: Tensor) -> Tensor:
    return torch.where(_is_finite(values), values, 0.0)


def _poison(vectors: Tensor) -> Tensor:
    """Returns [..., 1], which is 0 for a finite vector, and otherwise not finite."""
    return torch.where(_is_finite(vectors), 0.0, vectors).sum(-1, keepdim=True).abs()
