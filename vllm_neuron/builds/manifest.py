"""The manifest, which describes a build and lists its files.

A folder counts as a build only if it has one. docs/compiling.md gives the format.
"""

from __future__ import annotations

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path, PurePosixPath
from typing import Any

NAME = "vllm-neuron.json"
FORMAT = 1


class DamagedError(ValueError):
    """The folder does not hold the build that it claims to."""


class NewerFormatError(DamagedError):
    """A later release of this package wrote the build, in a format that this one cannot read."""


@dataclass(frozen=True)
class Manifest:
    kind: str
    model: str
    fields: dict[str, Any]
    files: dict[str, dict[str, Any]]  # Maps each file's relative path to its size and sha256.
    created: str
    format: int = FORMAT

    @classmethod
    def seal(cls, folder: Path, kind: str, model: str, fields: dict[str, Any]) -> Manifest:
        """Writes a manifest that lists every file in ``folder``, and returns it."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {
            path.relative_to(folder).as_posix(): {"size": path.stat().st_size, "sha256": digest}
            for path, digest in zip(paths, checksums(paths), strict=True)
        }
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        manifest = cls(kind, model, fields, files, now)
        (folder / NAME).write_bytes(manifest.to_bytes())
        return manifest

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            return cls.parse((folder / NAME).read_bytes())
        except OSError as error:
            raise DamagedError(f"its manifest cannot be read ({error.strerror})") from error

    @classmethod
    def parse(cls, data: bytes) -> Manifest:
        try:
            values = json.loads(data)
            if values["format"] > FORMAT:
                later = f"format {values['format']}, from a later vllm-neuron"
                raise NewerFormatError(f"its manifest has {later}")
            manifest = cls(**{name: values[name] for name in cls.__dataclass_fields__})
            for name, entry in manifest.files.items():
                path = PurePosixPath(name)
                if path.is_absolute() or ".." in path.parts or not entry["sha256"].isalnum():
                    raise ValueError(name)
            if not (manifest.size and manifest.fields.keys()):
                raise ValueError("it is empty")
        except NewerFormatError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedError(f"its manifest is not valid ({error!r})") from error
        return manifest

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), indent=1, sort_keys=True).encode() + b"\n"

    @property
    def size(self) -> int:
        return sum(int(entry["size"]) for entry in self.files.values())

    def verify(self, folder: Path) -> None:
        """Raises DamagedError if a listed file cannot be read or does not match its checksum."""
        try:
            digests = checksums([folder / name for name in self.files])
        except OSError as error:
            raise DamagedError(f"{error.filename} cannot be read ({error.strerror})") from error
        for (name, entry), digest in zip(self.files.items(), digests, strict=True):
            if digest != entry["sha256"]:
                raise DamagedError(f"{name} does not match its checksum")


def checksums(paths: list[Path]) -> list[str]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_checksum, paths))


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def flush(folder: Path) -> None:
    """Forces the folder's files onto the disk.

    Call it before renaming the folder, so that a power cut cannot leave a build of empty files.
    """
    for path in folder, *folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
