"""The vLLM backend for AWS Inferentia2 and Trainium1.

vLLM imports this module while it looks for plugins, on any platform, so it must import little.
"""

from __future__ import annotations

import glob
import os

__version__ = "0.2.0"  # After a change, `make version` copies it into docker/ and docs/.

# The vllm-neuron command sets this variable to select our platform even without a Neuron device. It
# is an environment variable because vLLM's own subprocesses must see it too.
_CLAIMED = "_VLLM_NEURON_CLAIMED"


def _is_wanted() -> bool:
    """Whether there is a Neuron device or SDK, or a variable asks for this backend."""
    from vllm_neuron.machine import interpreter

    return bool(
        os.environ.get(_CLAIMED)
        or glob.glob("/dev/neuron*")
        or os.path.lexists(interpreter.SDK_FOLDER)
        or os.environ.get("VLLM_NEURON_FRAMEWORK")
        or os.environ.get("VLLM_NEURON_PYTHON")
        or interpreter.is_cpu_mode()
    )


def register() -> str | None:
    """The ``vllm.platform_plugins`` entry point."""
    return "vllm_neuron.platform.NeuronPlatform" if _is_wanted() else None


def _patch_vllm() -> None:
    """The ``vllm.general_plugins`` entry point."""
    if _is_wanted():
        from vllm_neuron.patches import installing

        installing.install()
