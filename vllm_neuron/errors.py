"""The exceptions, and the checks that raise the commonest of them. It imports nothing of ours."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any


class DeviceLostError(RuntimeError):
    """Its cache, its adapters and the steps in flight are gone. The next call restarts it."""


class GraphError(RuntimeError):
    """A graph compiled and loaded, but failed when it ran. A plainer build may still work."""


class UnsupportedError(ValueError):
    """A model or a setting that we cannot run right. The message gives the cause and a remedy."""


class AdapterError(ValueError):
    """Fails one request or one load, never the server."""


def require_known(keys: Iterable[str], known: Collection[str], where: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, list(known), n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise UnsupportedError(f"{where} has the key {key!r}, which nothing reads. {remedy}")


def require_fixed(overrides: Mapping[str, Any], fixed: Mapping[str, tuple[Any, str]]) -> None:
    """``fixed`` gives, by key, the one value that works and why no other does."""
    for key, (value, reason) in fixed.items():
        if overrides.get(key, value) != value:
            raise UnsupportedError(
                f"override_neuron_config cannot set {key} to {overrides[key]!r}: {reason}."
            )


def differences(built: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """By field, both values."""
    return {
        name: f"{name} is {built.get(name, 'unset')} in the build "
        f"and {wanted.get(name, 'unset')} here"
        for name in sorted({*built, *wanted})
        if built.get(name) != wanted.get(name)
    }


def build_mismatch(folder: Path, gaps: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"NEURON_COMPILED_ARTIFACTS ({folder}) was built for other settings: {'; '.join(gaps)}. "
        "Pass the build's values, or name an empty folder to compile into."
    )


def unusable_build(folder: Path, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"NEURON_COMPILED_ARTIFACTS ({folder}) was built by another backend, and {cause}. "
        "Name an empty folder to compile into."
    )
