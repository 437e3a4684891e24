"""The Neuron runtime, which is a system package that pip neither installs nor checks."""

from __future__ import annotations

import ctypes
import logging
import os
from pathlib import Path

logger = logging.getLogger(__name__)

NAME = "libnrt.so.1"
FOLDER = Path("/opt/aws/neuron/lib")


class _Version(ctypes.Structure):
    """``nrt_version_t``, from the runtime's nrt_version.h."""

    _fields_ = (
        ("numbers", ctypes.c_uint64 * 4),
        ("detail", ctypes.c_char * 128),
        ("git_hash", ctypes.c_char * 64),
    )


def version() -> tuple[int, ...]:
    """Returns the runtime's version, without starting the runtime or taking any core.

    Raises OSError if the library cannot be loaded or does not report a version.
    """
    reported, size = _Version(), ctypes.c_size_t(ctypes.sizeof(_Version))
    if status := _loaded().nrt_get_version(ctypes.byref(reported), size):
        raise OSError(f"nrt_get_version returned {status}")
    return tuple(reported.numbers[:3])


def profile(folder: str | None) -> None:
    """Starts Neuron's profiler in this process, or stops it if ``folder`` is None.

    A failure is only logged, since the host's trace is of use without it.
    """
    os.environ["NEURON_RT_INSPECT_ENABLE"] = "1" if folder else "0"
    if folder:
        os.environ["NEURON_RT_INSPECT_OUTPUT_DIR"] = folder
        os.environ.setdefault("NEURON_RT_INSPECT_DEVICE_PROFILE", "0")  # It takes gigabytes.
    function = "nrt_inspect_begin" if folder else "nrt_inspect_stop"
    try:
        if status := getattr(_loaded(), function)():
            raise OSError(f"{function} returned {status}")
    except (AttributeError, OSError) as error:
        logger.warning("The profile has nothing from Neuron's own profiler: %s.", error)


def _loaded() -> ctypes.CDLL:
    installed = FOLDER / NAME
    return ctypes.CDLL(str(installed) if installed.exists() else NAME)
