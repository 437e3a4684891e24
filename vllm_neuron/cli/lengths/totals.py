"""Tells a spreadsheet's rows of totals and averages apart from its rows of prompts.

A label is not enough, because a prompt may begin with "Sum" or "Average". So the row's number is
also checked against the other rows.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from vllm_neuron.cli.lengths import cells

_TOTAL = r"(grand |sub-?)?total[es]?|totaal|gesamt|summe|somme|sum"
_MEAN = r"average|avg|mean|mittelwert|moyenne"
_WORD = re.compile(rf"(?i)\b(?:{_TOTAL}|(?P<mean>{_MEAN}))\b")
_LONGEST_LABEL = 40
# A last row with no label is suspected of being a total only after this many rows. After fewer, a
# real prompt too often equals the sum of those before it.
_ROWS_FOR_A_BARE_TOTAL = 3


@dataclass
class _Sum:
    rows: int = 0
    tokens: int = 0

    def gives(self, value: float, is_mean: bool, fewest_rows: int = 1) -> bool:
        """Whether ``value`` is the mean of these rows (if ``is_mean``) or else their sum."""
        if self.rows < fewest_rows:
            return False
        return abs(value - self.tokens / self.rows) < 1 if is_mean else value == self.tokens


class Totals:
    """Keeps running sums of the lengths, overall and since the last subtotal."""

    def __init__(self, index: int) -> None:
        self._index = index  # The index of the column of lengths.
        self._all, self._group = _Sum(), _Sum()
        self._has_group_ended = False
        # The line, label and value of a total that stands above the rows.
        self._heading: tuple[int, str, float] | None = None
        self._bare_total_line: int | None = None

    def is_summary(self, row: list[str], line: int) -> bool:
        """Whether the row is a total or an average. Raises ValueError if that is unclear."""
        value = cells.number(row[self._index])
        for place, cell in enumerate(row):
            word = _WORD.search(cell) if len(cell) <= _LONGEST_LABEL else None
            if word and self._is_label(word, place, value, line):
                self._has_group_ended = True
                return True
        return False

    def add(self, length: int, line: int) -> None:
        is_bare_total = self._all.gives(length, False, _ROWS_FOR_A_BARE_TOTAL)
        self._bare_total_line = line if is_bare_total else None
        if self._has_group_ended:
            self._group, self._has_group_ended = _Sum(), False
        for each in self._all, self._group:
            each.rows += 1
            each.tokens += length

    def finish(self) -> None:
        """Raises if a total above the rows is wrong, or if the last row may be a total."""
        if self._heading and self._heading[2] != self._all.tokens:
            raise ValueError(f"line {self._heading[0]}: {_unlike_the_rows(self._heading[1])}")
        if self._bare_total_line:
            raise ValueError(
                f"line {self._bare_total_line}: the last length is the sum of all the others. "
                "Delete the row if it is a total, or move it up if it is a prompt."
            )

    def _is_label(self, word: re.Match[str], place: int, value: float, line: int) -> bool:
        """Whether ``word``, found in column ``place``, marks its row as a total or an average."""
        is_alone = cells.plain(word.string) == cells.plain(word[0])
        is_mean = bool(word["mean"])
        # The cell holds no number. It may be a formula, or "Total: 1524" in a single column.
        if math.isnan(value):
            return is_alone or place == self._index
        if is_mean and not is_alone and not value % 1:
            # Among many prompts that mention an average, one may have the average length by chance.
            rest = word.string[word.end() :]
            if word.start() or not cells.plain(rest).endswith(("length", "tokens")):
                return False
        fewest_rows = 1 if is_alone else 2
        if any(each.gives(value, is_mean, fewest_rows) for each in (self._all, self._group)):
            return True
        # In a later column, "sum" or "mean" is more likely to be the name of a task.
        if not is_alone or (place and "total" not in word[0].lower()):
            return False
        if self._all.rows or self._heading or is_mean:
            raise ValueError(_unlike_the_rows(word[0]))
        self._heading = line, word[0], value
        return True


def _unlike_the_rows(label: str) -> str:
    return (
        f"the row is labelled {label!r}, but its number does not follow from the other rows. "
        "Delete the row if it sums them up, or change that cell if it is a prompt."
    )
