"""A misspelt setting is an error, with a suggestion."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from vllm_neuron.device.interface import UnsupportedError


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
