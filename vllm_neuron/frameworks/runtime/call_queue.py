"""Lets a device work on its calls while the host goes on."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

Raw = TypeVar("Raw")
T = TypeVar("T")

# The libraries let the runtime hold two calls. We assume that a third reuses the first's buffers.
ASYNC_CALLS = 2


class CallQueue:
    """Reads a call's outputs as late as it can: when they are wanted, or before they are lost."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._unread: deque[Callable[[], object]] = deque()

    def start(self, launch: Callable[[], Raw], read: Callable[[Raw], T]) -> Callable[[], T]:
        """Launches a call, and returns a function that gives what ``read`` makes of its outputs.

        ``read`` must wait for the call, even if it wants nothing of it.
        """
        while len(self._unread) >= self._depth:
            self._unread.popleft()()
        result = functools.cache(functools.partial(read, launch()))
        self._unread.append(result)
        return result

    def wait(self) -> None:
        """Waits for all calls. The host may write to the device's memory only after this."""
        while self._unread:
            self._unread.popleft()()

    def abandon(self) -> None:
        """Waits for all calls, and ignores their errors."""
        while self._unread:
            with suppress(Exception):  # The libraries raise many types, and assert too.
                self._unread.popleft()()
