"""Sampling in the graph: what the host needs of each position's logits, without copying them.

The vocabulary is dealt into groups, and each gives its three largest logits. ``floor`` is the
largest that is left, so every token above it is a candidate. The graph also draws from the whole
distribution, with the host's noise and in the host's order.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.sampling import selection
from vllm_neuron.sampling.types import ExactSampling, Logits, Logprobs

_MOST_GROUPS, _SMALLEST_GROUP, _PER_GROUP = 512, 16, 3
_SCALARS = 6
_ROUNDING = 1e-5  # Of a sum of weights in float32.


def largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Top-k along the last dimension, by maxima alone: the Neuron compiler has no sort."""
    places = torch.arange(values.shape[-1], device=values.device, dtype=torch.float32)
    found, indices = [], []
    for _ in range(count):
        found.append(values.amax(-1, keepdim=True))
        indices.append(torch.where(values == found[-1], places, len(places) - 1).amin(-1, True))
        values = torch.where(places == indices[-1], -torch.inf, values)
    return torch.cat(found, -1), torch.cat(indices, -1)


def top_candidates(logits: Tensor, noise: Tensor) -> Tensor:
    """``noise`` is [B, 2]: a temperature above 0, and a number in [0, 1)."""
    vocabulary = logits.shape[-1]
    groups = min(_MOST_GROUPS, -(-vocabulary // _SMALLEST_GROUP))
    padded = torch.nn.functional.pad(logits, (0, -vocabulary % groups), value=-math.inf)
    spans = padded.unflatten(-1, (-1, groups))
    values, places = largest(spans.transpose(-1, -2), _PER_GROUP + 1)
    ids = places * groups + _count(groups, logits)[:, None]
    peak = logits.amax(-1, keepdim=True)
    weights = ((spans - peak[..., None]) / noise[:, 0, None, None, None]).exp()
    drawn = _draw(weights, noise[:, 1, None, None])
    own = torch.where(_count(vocabulary, logits) == drawn, logits, -math.inf).amax(-1, keepdim=True)
    scalars = (
        values[..., -1].amax(-1, keepdim=True),
        (logits - peak).exp().sum(-1, keepdim=True),
        weights.sum((-2, -1))[..., None],
        drawn,
        own,
        (logits >= own).float().sum(-1, keepdim=True),
    )
    return torch.cat([*scalars, values[..., :-1].flatten(-2), ids[..., :-1].flatten(-2)], -1)


def _count(length: int, beside: Tensor) -> Tensor:
    return torch.arange(length, device=beside.device, dtype=torch.float32)


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """First a span of the vocabulary, then a token in it."""
    totals = weights.sum(-1)
    span, rest = _invert(totals, uniform * totals.sum(-1, keepdim=True))
    within = (weights * (_count(totals.shape[-1], weights) == span)[..., None]).sum(-2)
    return span * weights.shape[-1] + _invert(within, rest)[0]


def _invert(weights: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """The index whose share holds ``point``, and how far into it. A product makes the sums."""
    places = _count(weights.shape[-1], weights)
    is_past = (weights @ (places[:, None] <= places).float() <= point).float()
    return is_past.sum(-1, keepdim=True), point - (weights * is_past).sum(-1, keepdim=True)


class Sampled(NamedTuple):
    token: int
    logprobs: Logprobs | None


class TopCandidates:
    """One position's, on the host."""

    def __init__(self, packed: Logits) -> None:
        self._floor, self._total, self._tempered_total, *self._drawn = packed[:_SCALARS].tolist()
        values, ids = packed[_SCALARS:].reshape(2, -1)
        self.peak = float(values.max())
        self.is_finite = math.isfinite(self._total)
        self.greedy = int(ids[values == values.max()].min()) if self.is_finite else 0
        certain = np.flatnonzero(values > self._floor)
        certain = certain[np.argsort(ids[certain])]
        self._values, self._ids = values[certain], ids[certain].astype(np.intp)

    def sample(self, draw: ExactSampling) -> Sampled | None:
        """None if the candidates do not suffice."""
        if not (self.is_finite and len(self._ids)):
            return None
        kept, total = None, self._tempered_total if draw.temperature else self._total
        if not draw.temperature:
            token, value, rank = self.greedy, self.peak, None
        elif not (draw.top_k or draw.min_p or draw.top_p < 1):
            token, value, rank = int(self._drawn[0]), self._drawn[1], int(self._drawn[2])
            if not math.exp((value - self.peak) / draw.temperature):  # Rounding ran off the end.
                return None
        else:
            weights = np.exp((self._values - np.float32(self.peak)) / np.float32(draw.temperature))
            if (kept := self._survivors(weights, draw)) is None:
                return None
            place = kept[selection.draw(weights[kept], draw.uniform)]
            token, value, rank = int(self._ids[place]), float(self._values[place]), None
            total = float(weights[kept].sum())
        if draw.logprobs is None:
            return Sampled(token, None)
        is_processed = draw.logprobs_mode.startswith("processed")
        pool = kept if is_processed and kept is not None else slice(None)
        ids, logits = self._ids[pool], self._values[pool]
        if not 0 <= draw.logprobs <= len(ids):
            return None
        best = selection.ranked(logits, draw.logprobs)
        scale = (draw.temperature or 1) if is_processed else 1
        values = np.array([value, *logits[best]]) / scale
        if draw.logprobs_mode.endswith("logprobs"):
            values -= self.peak / scale + math.log(total if is_processed else self._total)
        rank = rank or int(np.count_nonzero(logits >= value))
        return Sampled(token, Logprobs([token, *ids[best].tolist()], values.tolist(), rank))

    def _survivors(self, weights: Logits, draw: ExactSampling) -> selection.Indices | None:
        """Of top-k, min-p and top-p, if no token beyond the candidates could be one."""
        kept: selection.Indices = np.arange(len(weights))
        reaches_min_p = math.exp((self._floor - self.peak) / draw.temperature) < draw.min_p
        is_whole = 0 < draw.top_k <= len(weights)
        if is_whole:
            kept = selection.at_least_kth(self._values, draw.top_k)
        if draw.min_p and not draw.min_p_last:
            kept, is_whole = kept[weights[kept] >= draw.min_p], is_whole or reaches_min_p
        if draw.top_p < 1:
            share = draw.top_p
            if not is_whole:
                if draw.top_k or (draw.min_p and not draw.min_p_last):
                    return None  # The total that top-p takes its share of is unknown.
                share *= self._tempered_total / float(weights.sum(dtype=np.float64))
            if is_whole or share < 1 - _ROUNDING:
                kept, is_whole = kept[selection.nucleus(weights[kept], share)], True
        if draw.min_p and draw.min_p_last:
            kept, is_whole = kept[weights[kept] >= draw.min_p], is_whole or reaches_min_p
        return kept if is_whole else None
