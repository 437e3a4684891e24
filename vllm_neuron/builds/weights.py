"""Identifies a checkpoint's weights by their content, wherever they lie."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from vllm_neuron.builds.manifest import checksums
from vllm_neuron.model.weights import weight_files

_SHA256 = re.compile(r"[0-9a-f]{64}")


def digest(notes: Path, model: str) -> str:
    """Reading a large model takes minutes, so each file's checksum is kept in ``notes``."""
    each = (_of_file(notes, file.resolve()) for file in weight_files(model))
    return hashlib.sha256(" ".join(each).encode()).hexdigest()


def _of_file(notes: Path, file: Path) -> str:
    if file.parent.name == "blobs" and _SHA256.fullmatch(file.name):  # The hub's cache.
        return file.name
    stat = file.stat()
    identity = repr((str(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    note = notes / hashlib.sha256(identity.encode()).hexdigest()
    with suppress(OSError, ValueError):
        if _SHA256.fullmatch(known := note.read_text()):
            return known
    (found,) = checksums([file])
    with suppress(OSError):
        notes.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found
