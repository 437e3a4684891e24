"""What the SDK asks of the machine that it runs on."""

from __future__ import annotations

import errno
import os
import sys


def require_program(name: str) -> None:
    """The SDK installs its programs beside the interpreter, and runs them by name."""
    if os.path.dirname(sys.executable) not in os.get_exec_path():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


def platform_target(*_: object) -> str:
    """The variable passes through as it is. A device answers "trn1", even on Inf2."""
    if target := os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE"):
        return target
    if os.environ.get("SDK_ON_CPU_NO_DEVICE"):
        raise RuntimeError("Unsupported Platform: there is no device, and no target was named")
    return "trn1"
