"""Which earlier positions a layer attends to. Importing this module needs no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Locality(NamedTuple):
    """A sliding window or chunks. With neither size, a layer attends to every earlier position."""

    window: int = 0
    chunk: int = 0

    @property
    def size(self) -> int:
        """The most positions that a token attends to, or 0 if there is no such limit."""
        return self.window or self.chunk

    def first_seen(self, position: int) -> int:
        """Returns the first position that the token at ``position`` attends to."""
        if self.chunk:
            return position // self.chunk * self.chunk
        return max(position + 1 - self.window, 0) if self.window else 0

    def visible(self, queries: Tensor, keys: Tensor, last: Tensor) -> Tensor:
        """Takes positions that broadcast together. ``last`` is the last key that a query sees."""
        visible = keys <= last
        if self.window:
            visible = visible & (keys > queries - self.window)
        if self.chunk:
            # The chip divides through a reciprocal, which can leave a whole quotient 1 too low.
            visible = visible & (keys >= ((queries + 0.5) / self.chunk).floor() * self.chunk)
        return visible
