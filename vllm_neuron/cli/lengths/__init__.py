"""Reads a sample of prompt lengths, in whichever way a spreadsheet or a script saved it.

Every row is counted, or is reported as skipped, or causes an error that gives its line number.
"""

from __future__ import annotations

import csv
import gzip
import io
import zlib
from pathlib import Path

import charset_normalizer

from vllm_neuron.cli.lengths import records, tables
from vllm_neuron.cli.lengths.sample import Sample

# Only digits and separators matter, so one code page can stand for all similar ones. Given a free
# choice, charset_normalizer mistakes a short file of numbers for a rare encoding.
_ENCODINGS = """utf_8 utf_16 utf_16_le utf_16_be utf_32
    cp1252 cp1251 cp932 gb18030 latin_1""".split()
_ANY_MESS = 100  # By default, charset_normalizer rejects a text that is mostly punctuation.


def read(file: Path, column: str | None = None) -> Sample:
    """Reads a CSV or JSON file. ``column`` names the column or key that holds the lengths."""
    try:
        lines = [line.removeprefix("\ufeff") for line in io.StringIO(_text(file), newline=None)]
        content = (line.strip() for line in lines if not line.lstrip().startswith(("#", "//")))
        if next(filter(None, content), "").startswith(("{", "[")):
            sample = records.read("".join(lines), column)
        else:
            sample = tables.read(lines, column)
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror or error}.") from error
    except (csv.Error, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"{file}: {error}") from error
    if not sample.counts:
        raise ValueError(f"{file} has no prompt lengths. Give a number of tokens on each row.")
    return sample


def _text(file: Path) -> str:
    data = file.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise ValueError("it is a workbook, an archive or Parquet. Save it as CSV.")
    return str(
        charset_normalizer.from_bytes(
            data, cp_isolation=_ENCODINGS, threshold=_ANY_MESS, preemptive_behaviour=False
        ).best()
    )
