"""What an attention backend does: it owns the way in which a graph writes and reads the cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into scores."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # For each head, one more score, which has no value.

    def of(self, query: Tensor, key: Tensor) -> Tensor:
        scores = query @ key.mT * self.scale
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class CachedRow(NamedTuple):
    """The positions that a row of the batch computes, and the blocks that hold its sequence."""

    start: int
    end: int
    blocks: Sequence[int]


class AttentionBackend(Protocol):
    """One is made for each call, from the inputs that its ``metadata`` made on the host."""

    def attend(
        self, index: int, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        """Caches the new keys and values of the LayerCache ``index``, and attends to the cache.

        The tensors and the result are [B, heads, T, size].
        """
