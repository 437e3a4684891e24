"""Top-k, top-p and the random draw for one position, without sorting the whole vocabulary."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from vllm_neuron.sampling.types import Logits

Indices = NDArray[np.intp]

# With this many groups, few of the largest values share one, and the groups' maxima are still cheap
# to partition.
_GROUPS = 2048
_SORTABLE = 1024  # Up to this many weights are simply sorted.
_SPAN = 512  # A draw from many weights first picks a span of this many, and then one of them.


def at_least_kth(values: Logits, k: int) -> Indices:
    """Returns the ascending indices of the ``k`` largest values, with ties but without -inf."""
    lowest = np.finfo(values.dtype).min
    floor = lowest
    if 2 * k <= _GROUPS <= len(values) // 2:
        # At least k groups hold a value of ``floor`` or more, so the kth largest value is no
        # smaller.
        maxima = values[: len(values) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
        floor = max(np.partition(maxima, -k)[-k], lowest)
    indices = np.flatnonzero(values >= floor)
    if len(indices) <= k:
        return indices
    candidates = values[indices]
    best: Indices = indices[candidates >= np.partition(candidates, -k)[-k]]
    return best


def ranked(values: Logits, k: int) -> Indices:
    """Returns the indices of exactly the ``k`` largest values, largest first."""
    if k == 0:
        return np.empty(0, np.intp)
    indices = at_least_kth(values, k)
    if len(indices) < k:
        indices = np.append(indices, np.flatnonzero(np.isneginf(values))[: k - len(indices)])
    return indices[np.argsort(-values[indices], kind="stable")[:k]]


def nucleus(weights: Logits, top_p: float) -> Indices:
    """Returns the ascending indices of the fewest weights that hold ``top_p`` of the total."""
    total = float(weights.sum(dtype=np.float64))
    # All the weights below this threshold add up to less than top-p cuts off, so none can be kept.
    indices = np.flatnonzero(weights > (1 - top_p) * total / len(weights) / 2)
    candidates = weights[indices]
    floor = _crossing_weight(candidates, top_p * total)
    kept = candidates > floor
    missing = top_p * total - float((candidates * kept).sum(dtype=np.float64))
    # When several weights tie at the cutoff, vLLM's sort keeps the last ones.
    kept[np.flatnonzero(candidates == floor)[-max(math.ceil(missing / floor), 1) :]] = True
    chosen: Indices = indices[kept]
    return chosen


def _crossing_weight(weights: Logits, mass: float) -> float:
    """Returns the weight at which a running sum, from the largest down, reaches ``mass``."""
    while len(weights) > _SORTABLE:
        half = len(weights) // 2
        weights = np.partition(weights, half)
        upper = float(weights[half:].sum(dtype=np.float64))
        if upper >= mass:
            weights = weights[half:]
        else:
            weights, mass = weights[:half], mass - upper
    weights = np.sort(weights)[::-1]
    crossing = np.searchsorted(np.cumsum(weights, dtype=np.float64), mass)
    return float(weights[min(int(crossing), len(weights) - 1)])


def draw(weights: Logits, uniform: float) -> int:
    """Returns the index that ``uniform`` in [0, 1) selects. An index of weight 0 is never drawn."""
    if len(weights) <= 2 * _SPAN:
        return _invert(weights, uniform)[0]
    span, within = _invert(np.add.reduceat(weights, np.arange(0, len(weights), _SPAN)), uniform)
    return span * _SPAN + _invert(weights[span * _SPAN : (span + 1) * _SPAN], within)[0]


def _invert(weights: Logits, uniform: float) -> tuple[int, float]:
    """Inverts the cumulative distribution of ``weights`` at ``uniform``.

    Returns the selected index, and how far into that index's weight the draw fell, as a fraction.
    """
    sums = np.cumsum(weights, dtype=np.float64)
    point = min(uniform * sums[-1], math.nextafter(sums[-1], 0))
    index = int(np.searchsorted(sums, point, side="right"))
    return index, max(float(1 - (sums[index] - point) / weights[index]), 0.0)
