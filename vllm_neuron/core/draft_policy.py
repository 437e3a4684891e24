"""Decides in each step whether a draft head's drafts pay for themselves.

A step with drafts makes a further call, computes more positions, and cannot overlap with the next.
It must give that many more tokens, which gets harder as the batch grows. The cost model says
what such a step costs until some have been timed. On Trn1 they cost far more than it counts
(foxl-ai/kiln, docs/neuron-notes.md at fc21e10), so the clock has the last word.
"""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

_EXPECTED_ACCEPTANCE = 0.8  # Of each draft whose predecessors were accepted.
_WEIGHT = 0.03  # Of each verified row in the running mean.
# Without drafts nothing is measured. So in each such step the mean moves this share of the way back
# to what is expected, and a few steps then try again.
_FORGETTING = 0.0005
_MARGIN = 1.05  # The times are estimates, so the gain must be clear.
_TIMED_STEPS = 5  # A time is the median of this many steps.
_STEPS_TO_FORGET = 4096  # Then all are timed again, since the rows' lengths have changed.


class StepTimes(NamedTuple):
    """The milliseconds of a step with up to that many rows, of up to that mean length."""

    rows: int
    length: int
    plain: float
    with_drafts: float


def tokens_per_step(acceptance: float, drafts: int) -> float:
    return sum(acceptance**count for count in range(drafts + 1))


class DraftPolicy:
    def __init__(self, estimates: Sequence[StepTimes], drafts: int, is_timed: bool = True) -> None:
        self._estimates, self._is_timed = sorted(estimates), is_timed
        self._expected = self._tokens = tokens_per_step(_EXPECTED_ACCEPTANCE, drafts)
        # The latest milliseconds, by a step's size and by whether it had drafts.
        self._timed: dict[tuple[StepTimes, bool], deque[float]]
        self._timed = defaultdict(lambda: deque(maxlen=_TIMED_STEPS))
        self._steps = 0

    def note_tokens(self, counts: Sequence[int]) -> None:
        """Takes how many tokens each row of a step got that had all of its drafts."""
        for count in counts:
            self._tokens += _WEIGHT * (count - self._tokens)
        if not counts:
            self._tokens += _FORGETTING * (self._expected - self._tokens)

    def note_time(self, lengths: Sequence[int], had_drafts: bool, ms: float) -> None:
        """Takes the time of a step that had no prefill."""
        self._steps += 1
        if self._steps % _STEPS_TO_FORGET == 0:
            self._timed.clear()
        self._timed[self._estimate(lengths), had_drafts].append(ms)

    def pays(self, lengths: Sequence[int]) -> bool:
        estimate = self._estimate(lengths)
        cost = estimate.with_drafts / estimate.plain
        if self._is_timed:
            plain, with_drafts = self._timed[estimate, False], self._timed[estimate, True]
            if len(plain) < _TIMED_STEPS:
                return False
            if len(with_drafts) == _TIMED_STEPS:
                cost = statistics.median(with_drafts) / statistics.median(plain)
        return self._tokens > _MARGIN * cost

    def _estimate(self, lengths: Sequence[int]) -> StepTimes:
        rows, mean = len(lengths), sum(lengths) / len(lengths)
        holding = (each for each in self._estimates if each.rows >= rows and each.length >= mean)
        return next(holding, self._estimates[-1])
