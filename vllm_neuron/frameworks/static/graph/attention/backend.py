"""What an attention backend does: it owns the way in which a graph writes and reads the cache."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention.layout import CacheLayout, PlacedLayer
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into scores."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # For each head, one more score, which has no value.

    def of(self, query: Tensor, key: Tensor) -> Tensor:
        scores = query @ key.mT * self.scale
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class AttentionBackend(Protocol):
    """One is made for each call, from the inputs that metadata.py made on the host."""

    def attend(
        self, index: int, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        """Caches the new keys and values of the LayerCache ``index``, and attends to the cache.

        The tensors and the result are [B, heads, T, size].
        """


def table_of(layer: PlacedLayer, layout: CacheLayout, inputs: DecoderInputs) -> Tensor:
    """Returns the blocks that a layer reads, with a row for each row of the batch or each page."""
    table = inputs.window_tables if layer.is_local else inputs.block_table
    assert table is not None
    return table[layout.local_groups.index(layer.group)] if layer.is_local else table
