"""How a core exchanges results with the other cores."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.sampling.graph_ops import constant, one_hot, take


class Collectives:
    """The collectives. Until the caller replaces them with NxD's, they only get shapes right."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.gather: Callable[[Tensor], Tensor] = lambda share: torch.cat([share] * count, -1)
        self.sum: Callable[[Tensor], Tensor] = lambda part: part
        # The same within each group of that many neighbouring cores. A gather takes its dimension.
        self.gather_among: Callable[[Tensor, int, int], Tensor] = lambda share, dim, size: (
            torch.cat([share] * size, dim)
        )
        self.sum_among: Callable[[Tensor, int], Tensor] = lambda part, size: part
        self.rank: Callable[[], Tensor] = lambda: torch.zeros(1, dtype=torch.int32)
        self.joins_by_sums = False

    def join(self, share: Tensor) -> Tensor:
        """Joins all cores' tensors along the last dimension."""
        if not self.joins_by_sums:
            return self.gather(share)
        is_own = one_hot(self.rank()[0], self.count)[:, None]
        return self.sum(torch.where(is_own, share[..., None, :], 0).flatten(-2))

    def groups(self, size: int) -> list[list[int]]:
        return [list(range(first, first + size)) for first in range(0, self.count, size)]

    def place_among(self, size: int) -> Tensor:
        """Returns [1] with this core's index in its group. The chip's division is not exact."""
        places = constant(np.arange(self.count, dtype=np.float32) % size, rank := self.rank())
        return take(places, rank).to(rank.dtype)
