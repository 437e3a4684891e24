"""Recognises the name of a column of prompt lengths, and parses the lengths in its cells."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

# These patterns match the column's name, in lower case and without separators.
_PROMPT_NAME = re.compile(
    r"(num|n)?(prompt|input|context|request)(tokens?)?(tokens?|len|length|count|size)s?"
)
_GENERAL_NAME = re.compile(r"(num|n)?(seq|sequence|token)?(tokens|len|length|lengths|count)|isl")
_EMPTY = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "null", "none"})
# This matches a number with thousands separators, such as 1,234 or 1 234,5.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(\1\d{3})*(?:(?!\1)[.,]\d+)?")
# A number of tokens above this must be a timestamp or an id from the wrong column.
_LONGEST = 1 << 24


class Picked(NamedTuple):
    """The column that holds the lengths. ``place`` is its index among the names."""

    place: int
    # True for a name such as "length", which could be the length of something other than the
    # prompt.
    is_general: bool


def plain(name: str) -> str:
    """Returns the name in lower case and without separators."""
    return re.sub(r"[\W_]+", "", name).lower()


def pick(names: Sequence[str], column: str | None) -> Picked | None:
    """Finds the name that means the prompt's length, or that matches ``column`` if it is given.

    A dotted name such as usage.prompt_tokens may match by its last part. Returns None if no name
    matches, and raises ValueError if several do.
    """
    if column and names.count(column) == 1:
        return Picked(names.index(column), False)
    patterns = [re.compile(re.escape(plain(column)))] if column else [_PROMPT_NAME, _GENERAL_NAME]
    for pattern in patterns:
        matches = [
            index
            for index, name in enumerate(names)
            if any(pattern.fullmatch(plain(each)) for each in (name, name.rpartition(".")[2]))
        ]
        if len(matches) > 1:
            raise ambiguous(names[index] for index in matches)
        if matches:
            return Picked(matches[0], pattern is _GENERAL_NAME)
    return None


def ambiguous(names: Iterable[str]) -> ValueError:
    return ValueError(f"both {' and '.join(names)} could be the length. Name one with --column.")


def unnamed(names: Iterable[str], column: str | None) -> str:
    """Returns the error message for the case that ``pick`` found no name."""
    wanted = f"is called {column}" if column else "is named like prompt_tokens"
    return f"none of {', '.join(names)[:200]} {wanted}. Name the length with --column."


def bare(cell: str) -> str:
    """Strips the quotes and marks that spreadsheets put around a value to keep it as text."""
    return cell.strip().strip("\ufeff\u200b\x1a").lstrip("='").strip("\"' ")


@lru_cache(maxsize=1 << 17)
def number(cell: str) -> float:
    """Returns the cell's number, or NaN if it holds none.

    Lengths are whole numbers, so a comma or point before three digits is read as a thousands
    separator.
    """
    text = bare(cell)
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


@lru_cache(maxsize=1 << 17)
def length(cell: str) -> int | None:
    """Returns the cell's length, or None if it is empty. Raises ValueError for anything else."""
    text, value = bare(cell), number(cell)
    if is_empty(cell):
        return None
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise ValueError(f"{text} is ambiguous. Save the column as plain whole numbers.")
    if not 0 <= value <= _LONGEST or value % 1:
        raise ValueError(f"{text[:40]!r} is not a number of tokens. Correct it, or delete the row.")
    return int(value)


def is_length(cell: str) -> bool:
    try:
        return length(cell) is not None
    except ValueError:
        return False


def is_empty(cell: str) -> bool:
    return bare(cell).lower() in _EMPTY
