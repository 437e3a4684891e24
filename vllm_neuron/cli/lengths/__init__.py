"""Reads a sample of prompt lengths, in whichever way a spreadsheet or a script saved it.

The file is streamed, and only the count of each length is kept. Every row is counted, or is
reported as skipped, or causes an error that gives its line number.
"""

from __future__ import annotations

import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from vllm_neuron.cli.lengths import records, tables
from vllm_neuron.cli.lengths.sample import Sample

_LEADING_LINES = 50
_BLOCK = 1 << 16
# These are the encodings to detect. Only digits and separators matter, so one code page can stand
# for all similar ones. If charset_normalizer may choose any encoding, it mistakes a short file of
# numbers for a rare one.
_ENCODINGS = """utf_8 utf_16 utf_16_le utf_16_be utf_32
    cp1252 cp1251 cp932 gb18030 latin_1""".split()
# By default, charset_normalizer rejects a text that is mostly punctuation. This threshold accepts
# any text.
_ANY_MESS = 100


def read(file: Path, column: str | None = None) -> Sample:
    """Reads a CSV or JSON file. ``column`` names the column or key that holds the lengths."""
    try:
        with _opened(file) as text:
            # Each read is limited to a block, because a JSON file may be one long line.
            head = list(islice(iter(lambda: text.readline(_BLOCK), ""), _LEADING_LINES))
            head = [line.removeprefix("\ufeff") for line in head]
            content = (line.strip() for line in head if not line.lstrip().startswith(("#", "//")))
            if next(filter(None, content), "").startswith(("{", "[")):
                sample = records.read(chain(head, iter(lambda: text.read(_BLOCK), "")), column)
            else:
                lines = list(io.StringIO("".join(head) + text.readline()))
                sample = tables.read(lines, text, column)
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror or error}.") from error
    except (csv.Error, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"{file}: {error}") from error
    if not sample.counts:
        raise ValueError(f"{file} has no prompt lengths. Give a number of tokens on each row.")
    return sample


@contextmanager
def _opened(file: Path) -> Iterator[IO[str]]:
    """Opens the file as text, after undoing any gzip compression and detecting the encoding."""
    with file.open("rb", _BLOCK) as raw:
        data: Any = raw
        if data.peek().startswith(b"\x1f\x8b"):
            data = io.BufferedReader(gzip.GzipFile(fileobj=raw), _BLOCK)
        start = data.peek()
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
            raise ValueError("it is a workbook, an archive or Parquet. Save it as CSV.")
        if len(start) == _BLOCK:
            while not start[-4:].isascii():  # The block must not end in half a character.
                start = start[:-4]
        match = charset_normalizer.from_bytes(
            start, cp_isolation=_ENCODINGS, threshold=_ANY_MESS, preemptive_behaviour=False
        ).best()
        if match is None:
            raise ValueError("it is not text. Save it as CSV.")
        yield io.TextIOWrapper(data, match.encoding, errors="replace")
