"""What was read from a file of lengths, and what was left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@contextmanager
def at_line(line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from None


@dataclass
class Skipped:
    rows: int
    first_line: int


@dataclass
class Sample:
    """The prompt lengths that a file holds, and the rows that were skipped."""

    column: str | None = None  # None for numbers that have no heading or key.
    counts: Counter[int] = field(default_factory=Counter)  # How many prompts have each length.
    skipped: dict[str, Skipped] = field(default_factory=dict)  # The keys are the reasons.

    def add(self, length: int | None, line: int) -> None:
        if length:
            self.counts[length] += 1
        else:
            self.skip("no length" if length is None else "a length of 0", line)

    def skip(self, reason: str, line: int, rows: int = 1) -> None:
        skipped = self.skipped.setdefault(reason, Skipped(0, line))
        skipped.rows += rows
        skipped.first_line = min(skipped.first_line, line)

    @property
    def skipped_rows(self) -> int:
        return sum(each.rows for each in self.skipped.values())

    def as_json(self) -> dict[str, Any]:
        return {
            "column": self.column,
            "rows_read": self.counts.total(),
            "rows_skipped": self.skipped_rows,
            "skipped": [{"reason": reason, **vars(each)} for reason, each in self.skipped.items()],
        }

    def as_text(self) -> list[str]:
        source = "the only column" if self.column is None else f"the column {self.column}"
        return [
            f"Rows read from {source}: {self.counts.total():,}. Skipped: {self.skipped_rows:,}.",
            *(
                f"{each.rows:>8,} {reason} (first on line {each.first_line})"
                for reason, each in self.skipped.items()
            ),
        ]
