"""Narrow patches that let other tools run as released. Each checks its tool's version."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys

from vllm_neuron.errors import UnsupportedError

# By a tool's module: ours, which patches it before the tool's engine starts.
_PATCHES = {"nnsight.modeling.vllm.vllm": "nnsight.client", "nemo_export.vllm_exporter": "nemo"}


def install() -> None:
    """For the tools that this process has imported."""
    for theirs, ours in _PATCHES.items():
        if theirs in sys.modules:
            importlib.import_module(f"{__name__}.{ours}").install()


def require(distribution: str, series: str) -> None:
    try:
        found = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if not f"{found}.".startswith(f"{series}."):
        raise UnsupportedError(
            f"vllm-neuron works with {distribution} {series}, and finds {found}. "
            f"Run `pip install '{distribution}=={series}.*'`."
        )
