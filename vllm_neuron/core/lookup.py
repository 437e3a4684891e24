"""Drafts by prompt lookup: what followed the last few tokens when they occurred before."""

from __future__ import annotations


class NgramLookup:
    """One sequence's index of its own n-grams, extended as it grows."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, tokens: list[int], count: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            for size in self._sizes:
                if size <= end:
                    self._follower[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in self._sizes:
            start = self._follower.get(tuple(tokens[-size:]))
            if start is not None:
                # A match near the end is a loop, which goes on as it began.
                period = len(tokens) - start
                return [tokens[start + offset % period] for offset in range(count)]
        return []
