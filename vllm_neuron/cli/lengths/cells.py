"""Which name means a prompt's length, and which length a cell holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

# Names of the column, in lower case and without separators.
_PROMPT_NAME = re.compile(
    r"(num|n)?(prompt|input|context|request)(tokens?)?(tokens?|len|length|count|size)s?"
)
_GENERAL_NAME = re.compile(r"(num|n)?(seq|sequence|token)?(tokens|len|length|lengths|count)|isl")
_EMPTY = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "null", "none"})
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(\1\d{3})*(?:(?!\1)[.,]\d+)?")
_LONGEST = 1 << 24  # Tokens. More is a timestamp or an id, from the wrong column.


class Picked(NamedTuple):
    place: int
    is_general: bool  # A name such as "length", which could be the length of something else.


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def pick(names: Sequence[str], column: str | None) -> Picked | None:
    """Which of ``names`` is the prompt's length. Of a dotted name, the last part may match."""
    if column and names.count(column) == 1:
        return Picked(names.index(column), False)
    patterns = [re.compile(re.escape(plain(column)))] if column else [_PROMPT_NAME, _GENERAL_NAME]
    for pattern in patterns:
        found = [
            index
            for index, name in enumerate(names)
            if any(pattern.fullmatch(plain(each)) for each in (name, name.rpartition(".")[2]))
        ]
        if len(found) > 1:
            listing = " and ".join(names[index] for index in found)
            raise ValueError(f"both {listing} could be the length. Name one with --column.")
        if found:
            return Picked(found[0], pattern is _GENERAL_NAME)
    return None


def unnamed(names: Iterable[str], column: str | None) -> str:
    wanted = f"is called {column}" if column else "is named like prompt_tokens"
    return f"none of {', '.join(names)[:200]} {wanted}. Name the length with --column."


def bare(cell: str) -> str:
    """Without what spreadsheets put around a value to keep it as text."""
    return cell.strip().strip("\ufeff\u200b\x1a").lstrip("='").strip("\"' ")


@lru_cache(maxsize=1 << 17)
def number(cell: str) -> float:
    """NaN if it is none. Lengths are whole, so a mark before three digits groups them."""
    text = bare(cell)
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


@lru_cache(maxsize=1 << 17)
def length(cell: str) -> int | None:
    """None for a cell that is empty."""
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
