"""The lengths that graphs are compiled for."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ladder(smallest: int, largest: int, factor: int = 2) -> list[int]:
    """Grow by ``factor`` and end with ``largest``, leaving out a last step too small to pay."""
    sizes = []
    while smallest * 5 <= largest * 4:
        sizes.append(smallest)
        smallest *= factor
    return [*sizes, largest]


def covering(chosen: Sequence[int], largest: int) -> list[int]:
    """The user's buckets, made to end at ``largest`` so that every length has one."""
    return sorted({*(size for size in chosen if size < largest), largest})


def fit(buckets: Sequence[int], length: int) -> int:
    return buckets[bisect_left(buckets, length)]


def at_or_below(marks: Sequence[int], position: int) -> int:
    """``marks`` ascend from 0."""
    return marks[bisect_right(marks, position) - 1]
