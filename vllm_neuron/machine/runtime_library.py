"""The Neuron runtime, which is a system package that pip neither installs nor checks."""

from __future__ import annotations

import ctypes
from pathlib import Path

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
    installed = FOLDER / NAME
    library = ctypes.CDLL(str(installed) if installed.exists() else NAME)
    reported = _Version()
    if status := library.nrt_get_version(
        ctypes.byref(reported), ctypes.c_size_t(ctypes.sizeof(reported))
    ):
        raise OSError(f"nrt_get_version returned {status}")
    return tuple(reported.numbers[:3])
