"""Finds the largest values in a graph without sorting, which the Neuron compiler cannot do."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.sampling.graph_ops import BELOW_ALL, arange, constant, in_groups, take, take_groups

_MOST_RANKED = 128  # Ranking compares every pair, so no more values than this are ranked at once.


def largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the ``count`` largest values along the last dimension, and their indices.

    It takes one maximum after another, so it suits only a small ``count``.
    """
    places = arange(values.shape[-1], values)
    maxima, indices = [], []
    for _ in range(count):
        maxima.append(values.amax(-1, keepdim=True))
        indices.append(torch.where(values == maxima[-1], places, len(places) - 1).amin(-1, True))
        values = torch.where(places == indices[-1], -torch.inf, values)
    return torch.cat(maxima, -1), torch.cat(indices, -1)


def top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns what ``largest`` does, for finite values and a ``count`` of up to 64.

    If several values tie for first place, the one with the lowest index comes first. Other ties are
    in no particular order.
    """
    length = values.shape[-1]
    if length <= _MOST_RANKED:
        return _top_by_ranking(values, count)
    size = factor = _MOST_RANKED // count
    while count * (size * factor) ** 2 <= length:  # This makes the two searches about equal.
        size *= factor
    return top_of_groups(in_groups(values, size, BELOW_ALL), count)


def top_of_groups(groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns ``top`` of the values in [..., groups, size], counted one group after another.

    The largest values all lie in the ``count`` groups that have the largest maxima. So it finds
    those groups first, and then searches only them.
    """
    size = groups.shape[-1]
    if groups.shape[-2] <= count:
        return top(groups.flatten(-2), count)
    _, best = top(groups.amax(-1), count)
    found, places = top(take_groups(groups, best).flatten(-2), count)
    group = ((places + 0.5) / size).floor()
    return found, take(best, group) * size + places - group * size


def _top_by_ranking(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A value's rank is the number of values that are larger, or equal and earlier."""
    length = values.shape[-1]
    own, other = values[..., :, None], values[..., None, :]
    is_earlier = constant(np.tri(length, k=-1, dtype=bool), values)
    ranks = torch.where(is_earlier, other >= own, other > own).sum(-1, dtype=torch.float32)
    has_rank = ranks[..., None, :] == arange(count, values)[:, None]
    pairs = torch.stack([values, arange(length, values).expand_as(values)], -1)
    found, indices = (has_rank.float() @ pairs).unbind(-1)
    return found, indices
