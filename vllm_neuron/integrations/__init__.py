"""Small patches that let other tools run on this backend without changes to their code.

Each patch checks its tool's version.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from typing import Any

from vllm_neuron.errors import UnsupportedError

# Maps a tool's module to our module that patches it before the tool's engine starts.
_PATCHES = {"nnsight.modeling.vllm.vllm": "nnsight.client", "nemo_export.vllm_exporter": "nemo"}


def install() -> None:
    """Patches each tool that this process has imported."""
    for tool_module, patch_module in _PATCHES.items():
        if tool_module in sys.modules:
            importlib.import_module(f"{__name__}.{patch_module}").install()


def finished(outputs: list[Any]) -> list[Any]:
    """Returns the outputs of ``LLM.generate``, or raises with the cause if a request failed.

    The tools read no finish reason, so they would take the text before a failure for an answer.
    """
    for completion in (each for output in outputs for each in output.outputs):
        if completion.finish_reason == "error":
            raise RuntimeError(f"A request failed. {completion.stop_reason}")
    return outputs


def require(distribution: str, series: str) -> None:
    """Raises UnsupportedError unless the installed release is in ``series``, such as "0.8"."""
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        version = "none"
    if not f"{version}.".startswith(f"{series}."):
        raise UnsupportedError(
            f"vllm-neuron works with {distribution} {series}, and finds {version}. "
            f"Run `pip install '{distribution}=={series}.*'`."
        )
