"""Prompt lookup, which drafts the tokens that followed the last n-gram when it occurred before."""

from __future__ import annotations


class NgramLookup:
    """An index of one sequence's n-grams, which is extended as the sequence grows."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        # For each n-gram, the position that follows its latest occurrence.
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, tokens: list[int], count: int) -> list[int]:
        """Returns ``count`` drafts from the longest n-gram that matches, or none if none does."""
        for end in range(self._indexed, len(tokens)):
            for size in self._sizes:
                if size <= end:
                    self._follower[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in self._sizes:
            start = self._follower.get(tuple(tokens[-size:]))
            if start is not None:
                # If the match is near the end, the text is repeating itself, so the drafts repeat
                # too.
                period = len(tokens) - start
                return [tokens[start + offset % period] for offset in range(count)]
        return []
