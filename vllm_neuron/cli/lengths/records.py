"""Reads prompt lengths from JSON Lines or a JSON array."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from vllm_neuron.cli.lengths import cells
from vllm_neuron.cli.lengths.sample import Sample

# This matches what may stand between records: space, commas, control characters and comments.
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a\x1e\0]+|(?:#|//)[^\n]*\n)*")
_LONGEST_RECORD = 1 << 24  # In characters.
_NO_KEY = "no such key"
_UNWRAP = "Save one record for each prompt, as `jq -c '.{}[]'` does."
_pick = lru_cache(maxsize=64)(cells.pick)


class _Key:
    """Collects the records whose length is under a key of one rank (see ``_length_key``).

    Only the best rank in the file is used, so an error is stored here and raised later.
    """

    def __init__(self, first_line: int) -> None:
        self.first_line = first_line
        self.rows = 0
        self.names: list[str] = []
        self.sample = Sample()
        self.error: str | None = None

    def add(self, name: str, value: Any, line: int, may_differ: bool) -> None:
        self.rows += 1
        try:
            if name not in self.names:
                if (
                    self.names
                    and not may_differ
                    and cells.plain(name) != cells.plain(self.names[0])
                ):
                    raise ValueError(
                        f"both {self.names[0] or 'a bare number'} and {name or 'a bare number'} "
                        "could be the length. Name one with --column."
                    )
                self.names.append(name)
            # The exponent form keeps a float's decimal point from being read as a thousands
            # separator.
            text = f"{value:.17e}" if isinstance(value, float) else str(value)[:50]
            self.sample.add(cells.length(text), line)
        except ValueError as error:
            self.error = self.error or f"line {line}: {error}"


def read(blocks: Iterator[str], column: str | None) -> Sample:
    records = _records(blocks)
    first_two = list(islice(records, 2))
    keys: dict[int, _Key] = {}
    keyless, complaint = Sample(), None
    for line, record in chain(first_two, records):
        leaves = dict(_leaves(record, "")) if isinstance(record, dict) else {"": record}
        try:
            ranked_key = _length_key(leaves, column, is_alone=len(first_two) == 1)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        if ranked_key:
            rank, name = ranked_key
            if rank not in keys:
                keys[rank] = _Key(line)
            keys[rank].add(name, leaves[name], line, may_differ=rank == 0)
        else:  # This is a record of another kind, or that of a request that failed.
            keyless.skip(_NO_KEY, line)
            complaint = complaint or f"line {line}: {cells.unnamed(leaves, column)}"
    if not keys:
        if complaint:
            raise ValueError(complaint)
        return keyless
    best = keys.pop(min(keys))
    if best.error:
        raise ValueError(best.error)
    best.sample.column = " or ".join(best.names) or None
    for each in keyless.skipped.values():
        best.sample.skip(_NO_KEY, each.first_line, each.rows)
    for other in keys.values():
        best.sample.skip(_NO_KEY, other.first_line, other.rows)
    return best.sample


def _length_key(
    leaves: dict[str, Any], column: str | None, is_alone: bool
) -> tuple[int, str] | None:
    """Returns the rank and the name of the key that holds a record's length, or None.

    A lower rank is better. A key that names the prompt has rank 0, a general key such as "length"
    has rank 1, and a nested general key has rank 2. ``is_alone`` says that the file has only this
    record. Raises ValueError if the record seems to wrap a list of the real records.
    """
    names = tuple(leaves)
    if names == ("",):
        return None if column else (1, "")
    picked = _pick(names, column)
    name = names[picked.place] if picked else ""
    is_count = cells.plain(name.rpartition(".")[2]) == "count"
    for key, value in leaves.items():
        if not isinstance(value, list) or not value or (column and picked):
            continue
        inner = _pick(tuple(value[0]), column) if isinstance(value[0], dict) else None
        if picked and picked.is_general:
            is_wrapper = is_alone or is_count or inner is not None
        else:
            is_wrapper = is_alone and inner is not None
        if is_wrapper:
            remedy = f" If {name} is the length of one prompt, pass --column {name}." * bool(name)
            raise ValueError(f"the prompts may be in the list {key}. {_UNWRAP.format(key)}{remedy}")
    if picked is None:
        return None
    if not picked.is_general:
        return 0, name
    if "." not in name:
        return 1, name
    return None if is_count else (2, name)  # A nested count, such as error.count, is no length.


def _leaves(record: dict[str, Any], above: str) -> Iterator[tuple[str, Any]]:
    """Yields each value of a nested record with its dotted name, which starts with ``above``."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{above}{key}.")
        else:
            yield above + key, value


def _records(blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value with its line number.

    The values may stand alone or in top-level arrays. Such an array is streamed, and is never read
    into memory whole.
    """
    decode, text, line = json.JSONDecoder().raw_decode, "", 1
    opened_on: int | None = None  # The line on which the open array starts.
    arrays = numbers = 0
    for block in chain(blocks, [""]):
        text, at, counted = text + (block or "\n"), 0, 0
        while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if text[at] == ("]" if opened_on else "["):
                opened_on = None if opened_on else line
                arrays, at = arrays + bool(opened_on), at + 1
                continue
            try:
                record, end = decode(text, at)
            except json.JSONDecodeError as error:
                if block and len(text) - at < _LONGEST_RECORD:  # The rest may be in the next block.
                    break
                raise ValueError(
                    f"line {line}: the record is not JSON ({error.msg}). Correct it, or delete it."
                ) from None
            if block and not isinstance(record, dict) and len(text) - end < 3:
                break  # A number may also continue in the next block.
            at = end
            for each in _unwrapped(record):
                numbers += not isinstance(each, dict)
                # The second test finds lines such as [100, 20], each an array of its own.
                if isinstance(each, list) or (opened_on and numbers > arrays > 1):
                    raise ValueError(
                        f"line {line}: the rows are lists, and nothing says which of their numbers "
                        'is the length. Save the lengths alone, or as {"prompt_tokens": 100}.'
                    )
                yield line, each
        line += text.count("\n", counted, at)
        text = text[at:]
    if opened_on:
        raise ValueError(f"line {opened_on}: the array is never closed. Use the whole file.")


def _unwrapped(record: Any) -> list[Any]:
    """Returns the items of a list of records or of a single value, and otherwise ``[record]``.

    Only those two kinds of list leave no doubt about where the lengths are.
    """
    is_list = isinstance(record, list)
    if is_list and (len(record) == 1 or all(isinstance(each, dict) for each in record)):
        return list(record) or [None]
    return [record]
