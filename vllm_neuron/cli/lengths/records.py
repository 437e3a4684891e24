"""Reads prompt lengths from JSON Lines or a JSON array."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from vllm_neuron.cli.lengths import cells
from vllm_neuron.cli.lengths.sample import Sample, at_line

# This matches what may stand between records: space, commas, control characters and comments.
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a\x1e\0]+|(?:#|//).*)*")
_KEYLESS = 3  # The worst rank. See ``_length_key`` for the others.
_UNWRAP = "Save one record for each prompt, as `jq -c '.{}[]'` does."
_pick = lru_cache(maxsize=64)(cells.pick)


def read(text: str, column: str | None) -> Sample:
    records = list(_records(text))
    # For each rank of key: the line, the key's name and its value. Only the best rank is used.
    by_rank: dict[int, list[tuple[int, str, Any]]] = {}
    complaint = None
    for line, record in records:
        leaves = dict(_leaves(record, "")) if isinstance(record, dict) else {"": record}
        with at_line(line):
            if ranked_key := _length_key(leaves, column, is_alone=len(records) == 1):
                rank, name = ranked_key
                by_rank.setdefault(rank, []).append((line, name, leaves[name]))
            else:  # This is a record of another kind, or that of a request that failed.
                by_rank.setdefault(_KEYLESS, []).append((line, "", None))
                complaint = complaint or f"line {line}: {cells.unnamed(leaves, column)}"
    best = min(by_rank, default=0)
    if best == _KEYLESS:
        raise ValueError(complaint)
    found = by_rank.pop(best, [])
    names = list(dict.fromkeys(name for _, name, _ in found))
    sample = Sample(" or ".join(names) or None)
    for line, name, value in found:
        with at_line(line):
            # Several keys that name the prompt agree in meaning, but general ones may not.
            if best and cells.plain(name) != cells.plain(names[0]):
                raise cells.ambiguous(each or "a bare number" for each in (names[0], name))
            # The exponent form keeps a float's point from being read as a thousands separator.
            cell = f"{value:.17e}" if isinstance(value, float) else str(value)[:50]
            sample.add(cells.length(cell), line)
    for others in by_rank.values():
        sample.skip("no such key", others[0][0], len(others))
    return sample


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


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value that stands alone or in a top-level array, with its line number."""
    decode, line = json.JSONDecoder().raw_decode, 1
    opened_on = arrays = numbers = at = counted = 0  # ``opened_on`` is the open array's line.
    while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == ("]" if opened_on else "["):
            opened_on = 0 if opened_on else line
            arrays, at = arrays + bool(opened_on), at + 1
            continue
        try:
            record, at = decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {line}: the record is not JSON ({error.msg}). Correct it, or delete it."
            ) from None
        for each in _unwrapped(record):
            numbers += not isinstance(each, dict)
            # The second test finds lines such as [100, 20], each an array of its own.
            if isinstance(each, list) or (opened_on and numbers > arrays > 1):
                raise ValueError(
                    f"line {line}: the rows are lists, and nothing says which of their numbers "
                    'is the length. Save the lengths alone, or as {"prompt_tokens": 100}.'
                )
            yield line, each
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
