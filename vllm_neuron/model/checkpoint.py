"""Names a model and what it is used for. This module needs neither torch nor NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Checkpoint:
    path: str  # A hub id until the worker has downloaded it, then a folder.
    config: dict[str, Any]  # config.json, with the user's hf_overrides.
    revision: str | None = None
    trust_remote_code: bool = False
    pooling: str | None = None  # "cls", "last" or "mean": the model embeds, and has no head.
