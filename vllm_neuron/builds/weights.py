"""Identifies a checkpoint's weights by their content, so that their location does not matter."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from vllm_neuron.builds.manifest import checksums
from vllm_neuron.model.weights.files import weight_files

_SHA256 = re.compile(r"[0-9a-f]{64}")


def digest(checksum_cache: Path, model: str) -> str:
    """Returns one digest for all of the model's weight files.

    Reading a large model takes minutes, so each file's checksum is saved in the folder
    ``checksum_cache``.
    """
    file_checksums = (_of_file(checksum_cache, file.resolve()) for file in weight_files(model))
    return hashlib.sha256(" ".join(file_checksums).encode()).hexdigest()


def _of_file(checksum_cache: Path, file: Path) -> str:
    # Hugging Face's cache names each large file by its checksum.
    if file.parent.name == "blobs" and _SHA256.fullmatch(file.name):
        return file.name
    stat = file.stat()
    identity = repr((str(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    saved_file = checksum_cache / hashlib.sha256(identity.encode()).hexdigest()
    with suppress(OSError, ValueError):
        if _SHA256.fullmatch(known := saved_file.read_text()):
            return known
    (checksum,) = checksums([file])
    with suppress(OSError):
        checksum_cache.mkdir(parents=True, exist_ok=True)
        saved_file.write_text(checksum)
    return checksum
