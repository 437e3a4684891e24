"""Decides in each step whether a draft head's drafts pay for themselves.

A step with drafts makes a further call, computes more positions, and cannot overlap with the next.
It must give that many more tokens, which gets harder as the batch grows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_EXPECTED_ACCEPTANCE = 0.8  # Of each draft whose predecessors were accepted.
_WEIGHT = 0.03  # Of each verified row in the running mean.
# Without drafts nothing is measured. So in each such step the mean moves this share of the way back
# to what is expected, and a few steps then try again.
_FORGETTING = 0.0005
_MARGIN = 1.05  # The times are estimates, so the gain must be clear.


class StepTimes(NamedTuple):
    """The milliseconds of a step with up to that many rows, of up to that mean length."""

    rows: int
    length: int
    plain: float
    with_drafts: float


def tokens_per_step(acceptance: float, drafts: int) -> float:
    return sum(acceptance**count for count in range(drafts + 1))


class DraftPolicy:
    def __init__(self, times: Sequence[StepTimes], drafts: int) -> None:
        self._times = sorted(times)
        self._expected = self._tokens = tokens_per_step(_EXPECTED_ACCEPTANCE, drafts)

    def note(self, tokens: Sequence[int]) -> None:
        """Takes how many tokens each row of a step got that had all of its drafts."""
        for count in tokens:
            self._tokens += _WEIGHT * (count - self._tokens)
        if not tokens:
            self._tokens += _FORGETTING * (self._expected - self._tokens)

    def pays(self, lengths: Sequence[int]) -> bool:
        rows, total = len(lengths), sum(lengths)
        holding = (
            each for each in self._times if each.rows >= rows and each.length * rows >= total
        )
        times = next(holding, self._times[-1])
        return self._tokens * times.plain > _MARGIN * times.with_drafts
