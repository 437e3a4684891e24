"""Reads prompt lengths from CSV and similar formats, or from a single column of numbers."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from vllm_neuron.cli.lengths import cells
from vllm_neuron.cli.lengths.sample import Sample
from vllm_neuron.cli.lengths.totals import Totals

_DELIMITERS = "\t;|,"
# A comment starts with # or //. A spreadsheet's error, such as #DIV/0!, is not a comment.
_COMMENT = re.compile(r"\s*(#(?!\S+[!?]$)|//)")
# A cell counts as a mistyped number if it starts like a number, or has a digit and no word.
_MISTYPED = re.compile(r"\W*\d|(?!.*[^\W\d_]{3}).*\d")
# These are bad values, not headings: "#DIV/0!", "inf", "about 120". But "May 2024" and "Column 1"
# are headings.
_BAD_VALUE = re.compile(r"(?i)#.*|inf(inity)?|\S+ (?!20\d\d)\d{2,}")


class _Layout(NamedTuple):
    delimiter: str
    start: int  # How many lines come before the data.
    headings: list[str]
    place: int  # The index of the column of lengths.


def read(head: list[str], rest: Iterable[str], column: str | None) -> Sample:
    """Reads a table whose first lines are ``head``. Any headings must be among those lines."""
    csv.field_size_limit(1 << 30)  # A column may hold the prompts themselves.
    layout = _layout_from_headings(head, column) or _lone_column(head, column)
    sample = Sample(layout.headings[layout.place].strip() if layout.headings else None)
    for line, text in enumerate(head[: layout.start - bool(layout.headings)], start=1):
        sample.skip("above the table" if text.strip() else "empty", line)
    totals = Totals(layout.place)
    for line, row in _rows(chain(head[layout.start :], rest), layout):
        try:
            if reason := _reason_to_skip(row, layout):
                sample.skip(reason, line)
            elif totals.is_summary(row, line):
                sample.skip("a total or an average", line)
            else:
                length = cells.length(row[layout.place])
                sample.add(length, line)
                if length is not None:
                    totals.add(length, line)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
    totals.finish()
    return sample


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _layout_from_headings(head: list[str], column: str | None) -> _Layout | None:
    """Returns the layout of a table that has a heading for the lengths, or None."""
    filled = [(number, line) for number, line in enumerate(head, 1) if line.strip(" \n\t;|,")]
    title = None
    for at, (number, line) in enumerate(filled):
        if title and any(cells.is_length(_split(line, each)[0]) for each in _DELIMITERS):
            break
        if line.lower().startswith("sep="):
            continue
        following = filled[at + 1][1] if at + 1 < len(filled) else ""
        for delimiter in sorted(
            _DELIMITERS,
            key=lambda each: (-min(line.count(each), following.count(each)), each not in line),
        ):
            headings = _split(line, delimiter)
            try:
                picked = cells.pick(headings, column)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
            if picked:
                layout = _Layout(delimiter, number, headings, picked.place)
                if sum(map(bool, headings)) > 1:
                    return layout
                title = layout  # "Prompt lengths" may be a title, with the headings still to come.
                break
    return title


def _lone_column(head: list[str], column: str | None) -> _Layout:
    """Returns the layout of a file with a single column, which needs no particular heading."""
    lines = [line.strip().rstrip(_DELIMITERS) for line in head]
    if not any(lines):
        return _Layout(",", 0, [], 0)
    start = next((at for at, line in enumerate(lines) if cells.is_length(line)), None)
    # In "12,345" the comma could just as well separate two columns.
    if start is None or column or any("," in line and '"' not in line for line in lines[start:]):
        number, line = next((at, line) for at, line in enumerate(lines, 1) if line)
        names = re.split(f"[{_DELIMITERS}]", line)
        raise ValueError(f"line {number}: {cells.unnamed(names, column)}")
    delimiter = next((each for each in _DELIMITERS if head[start].rstrip("\n ")[-1] == each), ",")
    above = [at for at in range(start) if lines[at] and not _COMMENT.match(lines[at])]
    for at in reversed(above):
        if cells.is_empty(lines[at]):
            continue
        if _MISTYPED.match(lines[at]) or _BAD_VALUE.fullmatch(lines[at]) or "," in lines[at]:
            raise ValueError(
                f"line {at + 1}: {lines[at][:40]!r} is neither a number of tokens nor plainly a "
                "heading. Correct it, or put the heading prompt_tokens above the numbers."
            )
        return _Layout(delimiter, at + 1, _split(head[at], delimiter), 0)
    return _Layout(delimiter, 0, [], 0)


def _reason_to_skip(row: list[str], layout: _Layout) -> str | None:
    """Returns why the row is not data, or None if it is. Raises if it has too many cells."""
    width = max(len(layout.headings), 1)
    cell = row[layout.place] if layout.place < len(row) else None
    if cell is None or not cells.is_length(cell):
        if not any(map(cells.bare, row)):
            return "empty"
        # A row of data may start with # too, so a digit in the place of its length is an error.
        if _COMMENT.match(row[0]) and not (layout.place and _MISTYPED.match(cell or "")):
            return "a comment"
        if cell is None:
            return "too few cells"
        if layout.headings and cells.plain(cell) == cells.plain(layout.headings[layout.place]):
            return "the headings again"
    if any(row[width:]):
        raise ValueError(
            f"it has {len(row)} cells under {width} headings. "
            f"Put quotation marks around each cell that holds {layout.delimiter!r}."
        )
    return None


def _rows(lines: Iterable[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with the number of its first line. Raises for a stray quotation mark."""
    taken: list[str] = []
    number = layout.start + 1

    def stray_quote() -> ValueError:
        return ValueError(
            f"line {number}: a cell opens with a quotation mark that takes in the rest of the row "
            "or the next rows. Quote the cells as a spreadsheet does, or keep the lengths alone."
        )

    def feed() -> Iterator[str]:
        for line in lines:
            # Many programs write tabs without quoting, so there a quotation mark may be just text.
            if taken and layout.delimiter == "\t" and _are_rows((taken[0], line), layout):
                raise stray_quote()
            taken.append(line)
            yield line

    for row in csv.reader(feed(), delimiter=layout.delimiter, skipinitialspace=True):
        if len(taken) > 1 or len(row) <= layout.place:
            try:
                list(
                    csv.reader(
                        taken, delimiter=layout.delimiter, skipinitialspace=True, strict=True
                    )
                )
            except csv.Error:
                raise stray_quote() from None
        yield number, row
        number += len(taken)
        taken.clear()


def _are_rows(lines: Iterable[str], layout: _Layout) -> bool:
    """Whether each line would be a complete row if quotation marks were ordinary text."""
    rows = (line.split(layout.delimiter) for line in lines)
    return all(
        len(row) == len(layout.headings) and cells.is_length(row[layout.place]) for row in rows
    )
