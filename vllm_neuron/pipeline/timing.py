"""Estimates when a device will finish a call. The runtime cannot be asked without waiting."""

from __future__ import annotations

import time
from collections import defaultdict, deque

_REMEMBERED = 4
# After an estimate that is too long, the next measurement is that same estimate. Trusting only a
# share of each measurement makes it shrink to the real time.
_TRUSTED_SHARE = 0.9


class Pace:
    """Learns the least time that calls of each size take, on a device that runs them in order."""

    def __init__(self) -> None:
        # Until a size has been measured several times, its estimate is 0.
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque([0], _REMEMBERED))
        self._sizes: deque[int] = deque()
        self._oldest_began = 0.0
        self._unobserved = 0.0  # Time spent launching later calls while the oldest one ran.

    def launched(self, tokens: int, seconds: float) -> None:
        """Records a new call of this many tokens, which took ``seconds`` to launch."""
        if self._sizes:
            self._unobserved += seconds
        else:
            self._oldest_began = time.perf_counter()
        self._sizes.append(tokens.bit_length())

    def finished(self) -> None:
        now = time.perf_counter()
        ran = now - self._oldest_began
        if self._unobserved > ran / 2:  # A later launch has blocked, and hidden this call's end.
            ran -= self._unobserved
        self._seconds[self._sizes.popleft()].append(ran)
        self._oldest_began, self._unobserved = now, 0.0

    def seconds_left(self) -> float:
        """For how long the oldest call will surely go on. It is 0 or less if that is unknown."""
        expected = _TRUSTED_SHARE * min(self._seconds[self._sizes[0]])
        return self._oldest_began + expected - time.perf_counter()
