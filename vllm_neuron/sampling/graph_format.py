"""The numbers that go into the exact sampler of in_graph.py, and those that come out of it.

All are float32, which holds every token id exactly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from vllm_neuron.sampling.types import TRIES, ExactSampling, Logprobs

T = TypeVar("T")

MOST_LOGPROBS = 20  # This is vLLM's default for max_logprobs.
NO_TOKEN = -2
FOLD = 128  # The sampler folds the vocabulary into rows of this many tokens.
MASK_BITS = 16  # Each number of a mask holds the bits of this many tokens, the first one lowest.
# Masked logits get this value. The compiler may turn an infinity into NaN when it transposes.
LOWEST = -1e30
_WIDEST_MARGIN = -LOWEST / 10  # It keeps every token that is not masked.


class Sizes(NamedTuple):
    """What fixes the shapes of the sampler's inputs and state, beside the logits."""

    vocabulary: int
    slots: int  # The state has one more row than this, for batch rows that sample nothing.
    positions: int  # The most positions that it samples in one row.
    settled: int  # The most settled tokens that one call adds to a row's counts.
    suppressed: int = 0  # The most tokens that a row may rule out.


class _Settings(NamedTuple):
    slot: float
    input_token: float  # The token to count in this call alone. It may be fed back, or NO_TOKEN.
    is_greedy: float
    temperature: float
    top_k: float
    top_p: float
    # A token is kept only if its logit is at most this far below the largest. This applies min-p.
    margin: float
    top_p_margin: float  # The same, for the tokens of whose total top-p takes its share.
    reports_processed: float
    reports_masked: float
    repetition: float
    frequency: float
    presence: float


# The settled tokens follow these, then the random numbers, and then the suppressed tokens.
SETTINGS = _Settings._fields


class Columns(Generic[T]):
    """Gives the columns of an array the names in ``SETTINGS``."""

    def __init__(self, columns: Sequence[T]) -> None:
        self._columns = dict(zip(SETTINGS, columns, strict=True))

    def __getattr__(self, name: str) -> T:
        return self._columns[name]


def encode(sizes: Sizes, slot: int, sampling: ExactSampling, input_token: int) -> list[float]:
    """Returns one batch row of the sampler's input."""
    temperature = sampling.temperature or 1.0
    top_k, top_p, min_p = sampling[2:5] if sampling.temperature else (0, 1.0, 0.0)
    margin = -temperature * math.log(min_p) if min_p else _WIDEST_MARGIN
    strengths: Sequence[float] = 1.0, 0.0, 0.0
    settled: Sequence[int] = ()
    if penalties := sampling.penalties:
        strengths = penalties[:3]
        settled = penalties.settled if penalties.prompt is None else ()
    return [
        *_Settings(
            slot,
            input_token if penalties and penalties.counts_input else NO_TOKEN,
            not sampling.temperature,
            temperature,
            top_k,
            max(top_p, 1e-30),
            margin,
            _WIDEST_MARGIN if sampling.min_p_last else margin,
            sampling.logprobs_mode.startswith("processed"),
            sampling.reports_masked,
            *strengths,
        ),
        *settled,
        *[NO_TOKEN] * (sizes.settled - len(settled)),
        *sampling.uniforms,
        *[0.0] * (TRIES * sizes.positions - len(sampling.uniforms)),
        *sampling.suppressed,
        *[NO_TOKEN] * (sizes.suppressed - len(sampling.suppressed)),
    ]


class Summary(NamedTuple):
    """What the sampler says of one position. MOST_LOGPROBS logits follow, and then their ids.

    Its logits have the penalties applied if the row reports processed logprobs, and are otherwise
    the model's own.
    """

    token: float
    is_decided: float  # If this is 0, the token is a guess, and the host must sample the position.
    log_total: float  # The logarithm of the softmax's denominator. It reveals a NaN.
    logit: float
    rank: float
    # The rest describes the tokens that top-k, top-p and min-p keep. The total weight is 0 if it is
    # unknown. A token is kept if its logit and id, compared in that order, are at least these.
    kept_weight: float
    lowest_logit: float
    lowest_id: float


_SCALARS = len(Summary._fields)
# Every row of every step needs these, so they are read without making a Summary.
TOKEN, IS_DECIDED, LOG_TOTAL = map(Summary._fields.index, ("token", "is_decided", "log_total"))


def summary_of(values: Sequence[float]) -> Summary:
    return Summary(*values[:_SCALARS])


def logprobs_of(values: Sequence[float], sampling: ExactSampling) -> Logprobs | None:
    """Returns the logprobs that the row wants, or None if they need all the logits."""
    summary, count = summary_of(values), sampling.logprobs
    if count is None or not 0 <= count <= MOST_LOGPROBS:
        return None
    logits, ids = values[_SCALARS:-MOST_LOGPROBS], values[-MOST_LOGPROBS:]
    # They come in falling order, but a tie with the last one that is wanted may have a lower id.
    tied = count + logits[count:].count(logits[count - 1]) if count else 0
    best = list(zip(logits[:tied], ids, strict=False))
    scale, shift = 1.0, summary.log_total
    if sampling.logprobs_mode.startswith("processed") and sampling.temperature:
        if not summary.kept_weight:
            return None
        lowest = summary.lowest_logit, summary.lowest_id
        listed = zip(logits, ids, strict=True)
        best = [each if each >= lowest else (LOWEST, each[1]) for each in listed]
        scale = sampling.temperature
        shift = logits[0] / scale + math.log(summary.kept_weight)
    if not sampling.logprobs_mode.endswith("logprobs"):
        shift = 0.0
    best.sort(key=lambda each: (-each[0], each[1]))
    chosen = [(summary.logit, summary.token), *best[:count]]
    return Logprobs(
        [int(token) for _, token in chosen],
        [logit / scale - shift if logit > LOWEST / 1e3 else -math.inf for logit, _ in chosen],
        int(summary.rank),
    )
