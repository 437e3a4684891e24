"""The file that makes a folder a build. docs/compiling.md gives its format."""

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
    pass


@dataclass(frozen=True)
class Manifest:
    kind: str
    model: str
    fields: dict[str, Any]
    files: dict[str, dict[str, Any]]  # By relative path: size and sha256.
    created: str
    format: int = FORMAT

    @classmethod
    def seal(cls, folder: Path, kind: str, model: str, fields: dict[str, Any]) -> Manifest:
        """Write the manifest of all that is in ``folder``."""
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
                raise NewerFormatError(
                    f"its manifest has format {values['format']}, from a later vllm-neuron"
                )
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
        try:
            found = checksums([folder / name for name in self.files])
        except OSError as error:
            raise DamagedError(f"{error.filename} cannot be read ({error.strerror})") from error
        for (name, entry), digest in zip(self.files.items(), found, strict=True):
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
    """So that a power cut after the rename cannot leave a build of empty files."""
    for path in folder, *folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
