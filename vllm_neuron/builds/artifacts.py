"""The folder that NEURON_COMPILED_ARTIFACTS names. It is the user's: we only ever add to it."""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_neuron.builds import failures, manifest
from vllm_neuron.builds.key import Key
from vllm_neuron.builds.manifest import DamagedError, Manifest
from vllm_neuron.builds.store import locked
from vllm_neuron.errors import UnsupportedError, build_mismatch, differences

logger = logging.getLogger(__name__)

_STAGING = ".vllm-neuron-partial"
# The graphs take the same inputs whatever these were, and the user has asked for these graphs.
_TOLERATED = ("NEURON_CC_FLAGS", *(f"version.{name}" for name in (
    "neuronx-cc", "libneuronxla", "torch-xla", "transformers",
)))  # fmt: skip


def is_ours(folder: Path) -> bool:
    return (folder / manifest.NAME).exists() and not is_unfinished(folder)


def is_unfinished(folder: Path) -> bool:
    return (folder / _STAGING).exists()


def read(folder: Path, verify: bool = False) -> Manifest:
    try:
        found = Manifest.read(folder)
        if verify:
            found.verify(folder)
    except DamagedError as error:
        raise UnsupportedError(
            f"NEURON_COMPILED_ARTIFACTS ({folder}) cannot be used: {error}. "
            "Copy the build again, or name an empty folder to compile into."
        ) from error
    return found


def require_match(folder: Path, key: Key) -> None:
    gaps = differences(read(folder, verify=True).fields, key.fields)
    for name in _TOLERATED:
        if gap := gaps.pop(name, None):
            logger.warning("Using %s, though %s.", folder, gap)
    if gaps:
        raise build_mismatch(folder, list(gaps.values()))


def require_writable(folder: Path) -> None:
    """Says before the compile, and not an hour later, that its result cannot be put here."""
    with _explaining_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def fill(folder: Path, build: Path, steps: list[failures.Fallback]) -> None:
    """Copies ``build`` there, with the fallbacks that led to it, unless the folder has one."""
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
    """While the staging folder exists, what lies beside it does not count as a build."""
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
