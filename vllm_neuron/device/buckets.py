"""Arithmetic for buckets, which are the lengths that graphs are compiled for."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def geometric_buckets(smallest: int, largest: int, factor: int = 2) -> list[int]:
    """Returns sizes that start at ``smallest``, grow by ``factor`` and end with ``largest``.

    A size above four fifths of ``largest`` is left out, because it would save too little padding to
    be worth another graph.
    """
    sizes = []
    while smallest * 5 <= largest * 4:
        sizes.append(smallest)
        smallest *= factor
    return [*sizes, largest]


def covering(chosen: Sequence[int], largest: int) -> list[int]:
    """Returns the user's buckets, made to end at ``largest`` so that every length has a bucket."""
    return sorted({*(size for size in chosen if size < largest), largest})


def fit(buckets: Sequence[int], length: int) -> int:
    """Returns the smallest of the ascending ``buckets`` that can hold ``length``."""
    return buckets[bisect_left(buckets, length)]


def at_or_below(marks: Sequence[int], position: int) -> int:
    """Returns the last of ``marks`` that is not past ``position``. They must ascend from 0."""
    return marks[bisect_right(marks, position) - 1]
