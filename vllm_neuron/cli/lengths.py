"""Reads a sample of prompt lengths, however a spreadsheet or a script saved it.

Rows stream by, and only the count of each length is kept.
"""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

# Names of the column, in lower case and without separators. An earlier group wins.
_NAMES = (
    re.compile(
        r"(num|n)?(prompt|input|context|request)(tokens?)?(tokens?|len|length|count|size)s?"
    ),
    re.compile(r"(num|n)?(seq|sequence|token)?(tokens|len|length|lengths|count)|isl"),
)
_LEADING_LINES = 50
_DELIMITERS = "\t;|,"
_EMPTY = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "null", "none"})
# Also a comment, but not a spreadsheet's error such as #DIV/0!.
_SUMMARY = re.compile(r"(?i)(grand |sub)?totals?\b|sum\b|average\b|mean\b|#(?!\S+[!?]$)")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(\1\d{3})*(?:(?!\1)[.,]0+)?")
_BLOCK = 1 << 16
_LONGEST = 1 << 24  # Tokens. More is a timestamp or an id, from the wrong column.


def read(file: Path, column: str | None = None) -> Counter[int]:
    """How many prompts have each length."""
    try:
        with _opened(file) as text:
            head = [
                line
                for _, line in zip(
                    range(_LEADING_LINES), iter(lambda: text.readline(_BLOCK), ""), strict=False
                )
            ]
            content = (line.strip() for line in head if not line.lstrip().startswith(("#", "//")))
            if next(filter(None, content), "").startswith(("{", "[")):
                values = _from_json(chain(head, iter(lambda: text.read(_BLOCK), "")), column)
            else:
                start = "".join(head) + text.readline()
                values = _from_table(list(io.StringIO(start, newline="")), text, column)
            counts = Counter(values)
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror or error}.") from error
    except (csv.Error, EOFError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from error
    del counts[0]
    if not counts:
        raise ValueError(f"{file} has no prompt lengths. Give a number of tokens on each row.")
    return counts


@contextmanager
def _opened(file: Path) -> Iterator[IO[str]]:
    with file.open("rb") as raw:
        data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        start = data.peek(4)[:4]
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
            raise ValueError("it is a workbook, an archive or Parquet. Save it as CSV.")
        encoding = "utf-8-sig"  # Digits are the same in every other one-byte encoding.
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            encoding = "utf-32"
        elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        elif b"\0" in start[:2]:
            encoding = "utf-16-le" if start[0] else "utf-16-be"
        yield io.TextIOWrapper(data, encoding, errors="replace", newline="")


@lru_cache(maxsize=1 << 17)
def _length(text: str) -> int:
    """0 for an empty cell. A length is whole, so a mark before three digits groups them."""
    text = text.strip().strip("\ufeff\u200b\x1a").lstrip("='").strip("\"' ")
    if text.lower() in _EMPTY:
        return 0
    if grouped := _GROUPED.fullmatch(text):
        if re.fullmatch(r"\d+\.000", text):
            raise ValueError(f"{text} is ambiguous; save the column as plain whole numbers")
        text = text.replace(grouped[1], "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = -1
    if not 0 <= value <= _LONGEST or value % 1:
        raise ValueError(f"{text[:40]!r} is not a number of tokens")
    return int(value)


def _is_length(text: str) -> bool:
    try:
        return _length(text) > 0
    except ValueError:
        return False


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def _pick(names: list[str], column: str | None) -> int | None:
    """Which of ``names`` is the prompt's length. Of a dotted name, the last part may match."""
    for pattern in [re.compile(re.escape(_plain(column)))] if column else _NAMES:
        found = [
            index
            for index, name in enumerate(names)
            if any(pattern.fullmatch(_plain(each)) for each in (name, name.rpartition(".")[2]))
        ]
        if len(found) > 1:
            listing = " and ".join(names[index] for index in found)
            raise ValueError(f"both {listing} could be the length. Name one with --column.")
        if found:
            return found[0]
    return None


def _unnamed(names: Iterable[str], column: str | None) -> ValueError:
    wanted = f"is called {column}" if column else "is named like prompt_tokens"
    return ValueError(f"none of {', '.join(names)[:200]} {wanted}. Name the length with --column.")


def _layout(head: list[str], column: str | None) -> tuple[str, int, int]:
    """The delimiter, the first line of data, and the column."""
    for number, line in enumerate(head):
        if line.lower().startswith("sep="):
            continue
        following = next((each for each in head[number + 1 :] if each.strip()), "")
        for delimiter in sorted(
            _DELIMITERS, key=lambda each: -min(line.count(each), following.count(each))
        ):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if (index := _pick(cells, column)) is not None:
                return delimiter, number + 1, index
    filled = [
        (number, line.strip().rstrip(_DELIMITERS))
        for number, line in enumerate(head)
        if line.strip()
    ]
    numbers = [number for number, line in filled if _is_length(line)]
    # A lone column needs no name. In "12,345" the comma could as well part two columns.
    if numbers and not column and not any("," in line and '"' not in line for _, line in filled):
        return (
            next((each for each in _DELIMITERS[:-1] if each in head[numbers[0]]), ","),
            numbers[0],
            0,
        )
    if not filled:
        return ",", 0, 0
    raise _unnamed(re.split(f"[{_DELIMITERS}]", filled[0][1]), column)


def _from_table(head: list[str], rest: Iterable[str], column: str | None) -> Iterator[int]:
    csv.field_size_limit(1 << 30)  # A column may hold the prompts themselves.
    delimiter, first, index = _layout(head, column)
    header = next(csv.reader(head[max(first - 1, 0) : first], delimiter=delimiter), [])
    rows = csv.reader(chain(head[first:], rest), delimiter=delimiter, skipinitialspace=True)
    for row in rows:
        try:
            if len(row) > len(header) > 0 and any(row[len(header) :]):
                raise ValueError(f"it has {len(row)} cells under {len(header)} headings")
            if len(row) > index and not (index and _SUMMARY.match(row[0])):
                yield _length(row[index])
        except ValueError as error:
            is_heading = header and _plain(row[index]) == _plain(header[index])
            if not (is_heading or _SUMMARY.match(row[0])):
                raise ValueError(f"line {first + rows.line_num}: {error}.") from None


def _from_json(blocks: Iterator[str], column: str | None) -> Iterator[int]:
    path: tuple[str, ...] | None = None
    names: list[str] = []
    for number, record in enumerate(_records(blocks), start=1):
        value = _at(record, path or ())
        if isinstance(record, dict) and (path is None or value is None):
            leaves = dict(_leaves(record, ()))
            names = [".".join(each) for each in leaves]
            if (index := _pick(names, column)) is None:
                continue  # A record of another kind, or of a request that failed.
            path, value = next(islice(leaves.items(), index, None))
        try:
            # A JSON number has no marks between thousands.
            yield _length(f"{value:.17e}" if isinstance(value, float) else str(value)[:50])
        except ValueError as error:
            raise ValueError(f"record {number}: {error}.") from None
    if path is None and names:
        raise _unnamed(names, column)


def _at(record: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def _leaves(
    record: dict[str, Any], above: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _records(blocks: Iterator[str]) -> Iterator[Any]:
    """Values on lines of their own, spread over several, or in one array."""
    between = re.compile(r"(?:[\s,\[\]\ufeff\x1a\x1e\0]+|(?:#|//)[^\n]*\n)*").match
    decode, text, count = json.JSONDecoder().raw_decode, "", 0
    for block in chain(blocks, [""]):
        text, at = text + (block or "\n"), 0
        while (at := between(text, at).end()) < len(text):  # type: ignore[union-attr]
            try:
                record, end = decode(text, at)
            except json.JSONDecodeError as error:
                if block and len(text) - at < _LONGEST:  # The rest may be in the next block.
                    break
                raise ValueError(f"record {count + 1} is not JSON ({error.msg}).") from None
            if block and not isinstance(record, dict) and len(text) - end < 3:
                break  # So may the rest of a number.
            at, count = end, count + 1
            yield record
        text = text[at:]
