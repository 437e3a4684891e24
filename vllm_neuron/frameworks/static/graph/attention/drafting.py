"""The attention backend of a graph that drafts, which runs the draft head several times.

The keys and values of its tokens stay in the graph. They are guesses that the target's next call
would overwrite, and vLLM may not have given their positions a block yet.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention import mla
from vllm_neuron.frameworks.static.graph.attention.backend import Scoring, table_of
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.attention.paged import PagedAttention, finite
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs

_HEAD = -1  # The head's attention is the last of the cache's layers.


class DraftAttention(PagedAttention):
    def __init__(self, cache: KVCache, inputs: DecoderInputs) -> None:
        super().__init__(cache, inputs)
        self._layer = cache.layout.layers[_HEAD]
        self._drafted: list[tuple[Tensor, Tensor]] = []

    def attend(
        self, index: int, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        if not self._drafted:  # This writes padding. NxD takes an unwritten buffer for a weight.
            self._cache.store(_HEAD, finite(key), finite(value), self._inputs.slot_mapping)
        self._drafted.append((key, value))
        table = table_of(self._layer, self._cache.layout, self._inputs)
        key, value = self._cache.gather(_HEAD, table, key.dtype, is_whole=False)
        mix = partial(self._mix_with_drafts, scoring)
        if self._layer.cache.kind == "latent":
            return mla.attend_folded(module, query, key, value, mix)
        return mix(query, key, value)

    def _mix_with_drafts(self, scoring: Scoring, query: Tensor, *pages: Tensor) -> Tensor:
        """The cache counts as one more key, whose score is the logarithm of its softmax's sum."""
        key, value = (torch.cat(each, 2) for each in zip(*self._drafted, strict=True))
        if self._layer.cache.kind == "latent":
            key, value = torch.cat([key, value], 3), key
        key, value = key.flatten(0, 1), value.flatten(0, 1)
        grouped, cached, log_sums = (
            each.reshape(len(key), -1, each.shape[3])
            for each in (query, *self._over_cache(self._layer, scoring, query, *pages))
        )
        weights = torch.cat([log_sums, scoring.of(grouped, key).float()], 2).softmax(2)
        mixed = weights[..., :1] * cached + weights[..., 1:].to(value.dtype) @ value
        return mixed.to(value.dtype).reshape(*query.shape[:3], -1)
