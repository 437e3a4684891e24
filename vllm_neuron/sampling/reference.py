"""Sampling done in the plainest way, with a sort, to check a device's sampler against."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vllm_neuron.sampling.types import CANDIDATES, ExactSampling, Logits, Logprobs

_ROUNDING = 0.02  # The error allowed in a sum of probabilities, and in a logprob.


def distribution(
    logits: Logits, sampling: ExactSampling, prompt: Sequence[int] = (), output: Sequence[int] = ()
) -> NDArray[np.float64]:
    """Returns the probability with which each token should be sampled at the first position."""
    scores = logits
    if penalties := sampling.penalties:
        times = np.bincount(np.array(output, np.intp), minlength=len(logits)).astype(np.float32)
        is_used = np.isin(np.arange(len(logits)), [*prompt, *output])
        strength = penalties.repetition
        repeated = np.where(logits > 0, logits / strength, logits * strength)
        subtracted = times * penalties.frequency + np.minimum(times, 1) * penalties.presence
        scores = np.where(is_used, repeated - subtracted, logits)
    scores = np.where(np.isin(np.arange(len(scores)), sampling.suppressed), -np.inf, scores)
    for mask in sampling.masks[:1]:
        scores[list(mask.banned)] = -np.inf
        for each in mask.bitmasks:
            bits = np.unpackbits(each.view(np.uint8), count=len(scores), bitorder="little")
            scores[bits == 0] = -np.inf
    if not sampling.temperature:
        return np.asarray(np.arange(len(scores)) == scores.argmax(), np.float64)
    exponents = (scores.astype(np.float64) - scores.max()) / sampling.temperature
    weights: NDArray[np.float64] = np.exp(exponents)
    order = np.argsort(scores, kind="stable")[::-1]
    if 0 < sampling.top_k < len(scores):
        weights[scores < scores[order[sampling.top_k - 1]]] = 0
    if not sampling.min_p_last:
        weights[weights < sampling.min_p] = 0
    if sampling.top_p < 1:
        ahead = np.cumsum(weights[order]) - weights[order]
        weights[order[1:][ahead[1:] >= sampling.top_p * weights.sum()]] = 0
    weights[weights < sampling.min_p] = 0
    return weights / float(weights.sum())


def wrong_token(
    token: int, chances: NDArray[np.float64], sampling: ExactSampling, uniform: float
) -> str | None:
    """Says why ``token`` cannot have been drawn with ``uniform``, or returns None if it can."""
    if not (0 <= token < len(chances) and chances[token]):
        return f"it drew token {token}, which the request's settings exclude"
    # A wide top-p or top-k draws in another way, which only a statistical test can judge.
    is_cut = sampling.top_p < 1 or sampling.top_k > CANDIDATES
    if is_cut and np.count_nonzero(chances) > CANDIDATES // 2:
        return None
    before = chances[:token].sum()
    if not before - _ROUNDING < uniform < before + chances[token] + _ROUNDING:
        return f"it drew token {token}, which its logits do not select"
    return None


def wrong_logprobs(reported: Logprobs, logits: Logits) -> str | None:
    """Says why these are not the model's own logprobs, or returns None if they are."""
    exact = logits - np.logaddexp.reduce(logits.astype(np.float64))
    expected = [*exact[reported.tokens], *np.sort(exact)[::-1][: len(reported.tokens) - 1]]
    if not np.allclose([*reported.values, *reported.values[1:]], expected, atol=_ROUNDING):
        return "its logprobs do not follow from its logits"
    if reported.rank != np.count_nonzero(logits >= logits[reported.tokens[0]]):
        return "its token's rank does not follow from its logits"
    return None
