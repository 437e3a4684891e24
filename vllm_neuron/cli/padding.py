"""Chooses the prefill buckets that need the least padding for a sample of prompts.

Throughout, ``counts`` maps a prompt length to the number of prompts that have it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_neuron.device.buckets import fit, geometric_buckets, round_up

Ints = NDArray[np.int64]

_SMALLEST_DEFAULT = 128
_BAR_WIDTH = 30


@dataclass
class Choice:
    """The best buckets for a sample of prompts, beside the default buckets for comparison."""

    prompts: int
    too_long: int
    chosen: list[int]
    chosen_padding: int  # The padding is counted in tokens, over all prompts that are not too long.
    default: list[int]
    default_padding: int


def choose(counts: Mapping[int, int], max_len: int, how_many: int | None, multiple: int) -> Choice:
    served = {length: count for length, count in counts.items() if length <= max_len}
    if not served:
        raise ValueError(
            f"Every prompt of the sample is over {max_len} tokens. Raise --max-model-len."
        )
    default = geometric_buckets(_SMALLEST_DEFAULT, max_len)
    chosen = optimal(served, max_len, how_many or len(default), multiple)
    total = sum(counts.values())
    too_long = total - sum(served.values())
    ours, usual = padding(served, chosen), padding(served, default)
    return Choice(total, too_long, chosen, ours, default, usual)


def padding(counts: Mapping[int, int], buckets: Sequence[int]) -> int:
    """Returns the total number of padding tokens that these buckets need for the prompts."""
    return sum((fit(buckets, length) - length) * count for length, count in counts.items())


def optimal(counts: Mapping[int, int], max_len: int, how_many: int, multiple: int = 1) -> list[int]:
    """Returns at most ``how_many`` buckets with the least padding, the last of them ``max_len``.

    It uses dynamic programming over the candidate bucket sizes, which are called edges here.
    """
    weights = {max_len: 0}
    # Only a length that occurs, rounded up to the multiple, can be a best bucket size.
    for length, count in counts.items():
        edge = min(round_up(length, multiple), max_len)
        weights[edge] = weights.get(edge, 0) + count
    edges = np.array(sorted(weights))
    # below[i] is the number of prompts that fit in edge i.
    below = np.cumsum([weights[edge] for edge in edges.tolist()])
    # cost[i] is the number of positions computed for them, if their largest bucket is edge i.
    cost, previous = edges * below, []
    for _ in range(min(how_many, len(edges)) - 1):
        cost, before = _add_bucket(cost, edges, below)
        previous.append(before)
    chosen = [len(edges) - 1]
    for before in reversed(previous):
        chosen.append(before[chosen[-1]])
    return sorted({int(edges[index]) for index in chosen})


def _add_bucket(cost: Ints, edges: Ints, below: Ints) -> tuple[Ints, Ints]:
    """Returns the costs with one more bucket allowed, and the best bucket before each edge.

    The best bucket before edge i never moves down as i grows. So solving the middle edge of a range
    narrows what the edges on either side have to search.
    """
    new_cost, before = np.empty_like(cost), np.empty_like(cost)
    spans = [(0, len(edges), 0, len(edges) - 1)]
    while spans:
        first, end, low, high = spans.pop()
        if first < end:
            middle = (first + end) // 2
            tried = slice(low, min(high, middle) + 1)
            totals = cost[tried] + edges[middle] * (below[middle] - below[tried])
            best = low + int(totals.argmin())
            new_cost[middle], before[middle] = totals[best - low], best
            spans += [(first, middle, low, best), (middle + 1, end, best, high)]
    return new_cost, before


def plot(counts: Mapping[int, int], choice: Choice) -> list[str]:
    """Returns a text chart of the real and padding tokens in each default and chosen bucket."""
    groups = {}
    for name, buckets in ("Default", choice.default), ("Chosen", choice.chosen):
        groups[name] = shares = {bucket: [0, 0] for bucket in buckets}
        for length, count in counts.items():
            if length <= buckets[-1]:
                bucket = fit(buckets, length)
                shares[bucket][0] += length * count
                shares[bucket][1] += (bucket - length) * count
    scale = _BAR_WIDTH / max(sum(share) for shares in groups.values() for share in shares.values())
    lines = [f"{choice.prompts:,} prompts. # is real tokens, and - padding."]
    for name, shares in groups.items():
        real, padded = (sum(column) for column in zip(*shares.values(), strict=True))
        lines.append(f"{name} buckets: {padded / (real + padded):.1%} padding")
        lines += [
            f"{bucket:>8} {'#' * round(a * scale)}{'-' * round(b * scale)}"
            for bucket, (a, b) in shares.items()
        ]
    if choice.too_long:
        lines.append(f"{choice.too_long:,} prompts are over --max-model-len, and would be refused.")
    return lines
