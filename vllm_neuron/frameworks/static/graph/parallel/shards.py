"""The arithmetic of dividing one dimension of a tensor among the cores."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# The start and the length of some consecutive indices. A start of None stands for that many zeros.
Run = tuple[int | None, int]


@dataclass(frozen=True)
class Shard:
    """Says which indices each core gets. One trace serves all cores, so all get equally many."""

    whole: int
    width: int
    runs: Callable[[int], list[Run]]  # It takes a core's rank.

    def take(self, tensor: Tensor, dim: int, rank: int) -> Tensor:
        """Returns a copy of one core's share of ``tensor``."""
        shard = tensor.new_zeros(*tensor.shape[:dim], self.width, *tensor.shape[dim + 1 :])
        filled = 0
        for start, length in self.runs(rank):
            if start is not None:
                shard.narrow(dim, filled, length).copy_(tensor.narrow(dim, start, length))
            filled += length
        return shard

    @functools.lru_cache(maxsize=512)  # noqa: B019 (a Shard holds no tensor)
    def copies(self, tp: int) -> int:
        """Returns the size of the largest even groups of neighbouring cores that get the same."""
        sizes = (size for size in range(tp, 0, -1) if tp % size == 0)
        return next(
            size
            for size in sizes
            if all(self.runs(rank) == self.runs(rank - rank % size) for rank in range(tp))
        )

    def __add__(self, other: Shard) -> Shard:
        """Returns the Shard of a dimension that holds this section and then the other."""

        def runs(rank: int) -> list[Run]:
            later = [(at if at is None else at + self.whole, size) for at, size in other.runs(rank)]
            return [*self.runs(rank), *later]

        return Shard(self.whole + other.whole, self.width + other.width, runs)


def evenly(count: int, tp: int, pieces: int | None = None, unit: int = 1) -> Shard:
    """Divides ``count`` items of ``unit`` indices. Neighbouring cores may hold the same piece."""
    pieces = pieces or tp
    width = -(-count // pieces)
    return Shard(
        count * unit,
        width * unit,
        lambda rank: _padded(0, rank * pieces // tp * width, width, count, unit),
    )


@dataclass(frozen=True)
class Heads:
    """Divides heads that come in groups, such as the query heads that share a key head.

    A core holds whole groups. With more cores than groups, several cores hold a copy of what a
    group shares, and divide its heads. Whatever does not divide evenly is padded with zeros.
    """

    groups: int
    group_size: int
    tp: int
    sharers: int = 0  # How many cores hold each group, if that is not as few as can be.

    def by_group(self, unit: int) -> Shard:
        return self.interleaved(unit)

    def by_head(self, unit: int) -> Shard:
        return self.interleaved(0, unit)

    def interleaved(self, shared: int, *units: int) -> Shard:
        """Each group has ``shared`` indices, and then for each unit that many for every head."""
        sharers = self.sharers or max(self.tp // self.groups, 1)
        own_groups = -(-self.groups // (self.tp // sharers))
        own_heads = -(-self.group_size // sharers)
        stride, width = (shared + heads * sum(units) for heads in (self.group_size, own_heads))

        def runs(rank: int) -> list[Run]:
            found: list[Run] = []
            first_group, first_head = rank // sharers * own_groups, rank % sharers * own_heads
            for group in range(first_group, first_group + own_groups):
                if group >= self.groups:
                    found.append((None, width))
                    continue
                found.append((group * stride, shared))
                offset = group * stride + shared
                for unit in units:
                    found += _padded(offset, first_head, own_heads, self.group_size, unit)
                    offset += self.group_size * unit
            return found

        return Shard(self.groups * stride, own_groups * width, runs)


def _padded(offset: int, first: int, wanted: int, count: int, unit: int) -> list[Run]:
    """Returns ``wanted`` items from ``first`` on. Those past ``count`` are zeros."""
    first = min(first, count)
    real = min(wanted, count - first)
    return [(offset + first * unit, real * unit), (None, (wanted - real) * unit)]
