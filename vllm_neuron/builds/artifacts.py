"""Reads and fills the folder that NEURON_COMPILED_ARTIFACTS names.

The folder belongs to the user, so we add files to it and never delete any of theirs. If its
build is outdated, a current one goes into a subfolder, which is then used in its place. Each
graph format has a subfolder of its own, so several releases can serve from one folder.
"""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_neuron.builds import failures, manifest
from vllm_neuron.builds.key import Key, current_format, is_outdated
from vllm_neuron.builds.manifest import DamagedError, Manifest
from vllm_neuron.builds.store import locked
from vllm_neuron.errors import UnsupportedError, build_mismatch, differences

logger = logging.getLogger(__name__)

_STAGING = ".vllm-neuron-partial"
# A difference in these key fields causes only a warning. The graphs take the same inputs whatever
# their values were, and the user has asked for these graphs.
_TOLERATED_FIELDS = ("NEURON_CC_FLAGS", *(f"version.{name}" for name in (
    "neuronx-cc", "libneuronxla", "torch-xla", "transformers",
)))  # fmt: skip


def is_ours(folder: Path) -> bool:
    """Whether the folder holds a complete build that this package made."""
    return (folder / manifest.NAME).exists() and not is_unfinished(folder)


def holds_outdated(folder: Path) -> bool:
    return is_ours(folder) and is_outdated(read(folder).fields)


def successor(folder: Path) -> Path:
    """Returns the subfolder for a current build, in a folder whose own build is outdated."""
    return folder / f"graph-format-{current_format(read(folder).fields)}"


def newest(folder: Path) -> Path:
    """Returns the folder's successor if that has a build, and otherwise the folder."""
    return successor(folder) if holds_outdated(folder) and is_ours(successor(folder)) else folder


def is_unfinished(folder: Path) -> bool:
    """Whether a copy into the folder is still running or was interrupted."""
    return (folder / _STAGING).exists()


def read(folder: Path, verify: bool = False) -> Manifest:
    """Returns the folder's manifest. With ``verify``, it also checks the files' checksums."""
    try:
        saved = Manifest.read(folder)
        if verify:
            saved.verify(folder)
    except DamagedError as error:
        raise UnsupportedError(
            f"NEURON_COMPILED_ARTIFACTS ({folder}) cannot be used: {error}. "
            "Copy the build again, or name an empty folder to compile into."
        ) from error
    return saved


def require_match(folder: Path, key: Key) -> None:
    """Raises UnsupportedError if the folder's build is damaged or was made for other settings."""
    gaps = differences(read(folder, verify=True).fields, key.fields)
    for name in _TOLERATED_FIELDS:
        if gap := gaps.pop(name, None):
            logger.warning("Using %s, though %s.", folder, gap)
    if gaps:
        raise build_mismatch(folder, list(gaps.values()))


def require_writable(folder: Path) -> None:
    """Checks that the folder can take a build, so that an hour's compile is not wasted."""
    with _explaining_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def fill(folder: Path, build: Path, steps: list[failures.Fallback]) -> None:
    """Copies ``build`` and the fallbacks that led to it into the folder, unless it has a build."""
    with _explaining_errors(folder), locked(folder / ".vllm-neuron"):
        if not is_ours(folder):
            if steps:
                failures.write_steps(folder, steps)
            _copy(build, folder)


@contextmanager
def _explaining_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnsupportedError(
            f"NEURON_COMPILED_ARTIFACTS ({folder}) holds no build and cannot take one: {error}."
        ) from error


def _copy(source: Path, folder: Path) -> None:
    """Copies a build into the folder through a staging subfolder.

    While that subfolder exists, the files beside it do not count as a build, so an interrupted copy
    is never used.
    """
    names, staging = [*Manifest.read(source).files, manifest.NAME], folder / _STAGING
    taken = [name for name in names if (folder / name).exists()]
    if taken and not is_unfinished(folder):
        raise FileExistsError(f"it already has a {taken[0]}; name an empty folder")
    shutil.copytree(source, staging, dirs_exist_ok=True)
    manifest.flush(staging)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    shutil.rmtree(staging)
