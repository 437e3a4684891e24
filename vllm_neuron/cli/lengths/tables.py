"""Reads prompt lengths from CSV and similar formats, or from a single column of numbers."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_neuron.cli.lengths import cells
from vllm_neuron.cli.lengths.sample import Sample, at_line
from vllm_neuron.cli.lengths.totals import Totals

_LEADING_LINES = 50  # Any headings must be among these.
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


def read(lines: list[str], column: str | None) -> Sample:
    head = lines[:_LEADING_LINES]
    csv.field_size_limit(1 << 30)  # A column may hold the prompts themselves.
    layout = _layout_from_headings(head, column) or _lone_column(head, column)
    sample = Sample(layout.headings[layout.place].strip() if layout.headings else None)
    for line, text in enumerate(head[: layout.start - bool(layout.headings)], start=1):
        sample.skip("above the table" if text.strip() else "empty", line)
    totals = Totals(layout.place)
    for line, row in _rows(lines[layout.start :], layout):
        with at_line(line):
            if reason := _reason_to_skip(row, layout):
                sample.skip(reason, line)
            elif totals.is_summary(row, line):
                sample.skip("a total or an average", line)
            else:
                length = cells.length(row[layout.place])
                sample.add(length, line)
                if length is not None:
                    totals.add(length, line)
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
        ranks = {d: (-min(line.count(d), following.count(d)), d not in line) for d in _DELIMITERS}
        for delimiter in sorted(ranks, key=ranks.__getitem__):
            headings = _split(line, delimiter)
            with at_line(number):
                picked = cells.pick(headings, column)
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


def _rows(lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with the number of its first line."""
    reader, first = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True), 0
    for row in reader:
        number, taken = layout.start + first + 1, lines[first : reader.line_num]
        if (len(taken) > 1 or len(row) <= layout.place) and _has_stray_quote(taken, layout):
            raise ValueError(
                f"line {number}: a cell opens with a quotation mark that takes in the rest of the "
                "row or the next rows. Quote the cells as a spreadsheet does, or keep the lengths "
                "alone."
            )
        yield number, row
        first = reader.line_num


def _has_stray_quote(lines: list[str], layout: _Layout) -> bool:
    try:
        list(csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # Many programs write tabs without quoting, so two stray marks may look like one quoted cell.
    is_row = [
        len(row) == len(layout.headings) and cells.is_length(row[layout.place])
        for row in (line.split("\t") for line in lines)
    ]
    return layout.delimiter == "\t" and is_row[0] and any(is_row[1:])
