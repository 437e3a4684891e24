"""Kills the device's process at a chosen moment, or fails a load. README.md has the variables."""

from __future__ import annotations

import fcntl
import functools
import os
import signal
import sys
from pathlib import Path
from typing import Any

_FILE = os.environ.get("SDK_ON_CPU_DIES_AT")
# The runtime's statuses, as torch-neuronx words them in public reports.
_LOAD_ERRORS = {
    1: "Could not load the model status=1 message=Unknown Failure",
    4: "Could not load the model status=4 message=Allocation Failure",
    9: "The PyTorch Neuron Runtime could not be initialized.",
}


def load_error(status: int) -> RuntimeError:
    return RuntimeError(_LOAD_ERRORS[status])


@functools.cache
def _take_cores(folder: str) -> None:
    """A process holds its visible cores, or else all of them, until it ends."""
    first, _, last = os.environ.get("NEURON_RT_VISIBLE_CORES", "").partition("-")
    numbers = range(int(first), int(last or first) + 1) if first else os.listdir(folder)
    for number in numbers:
        try:
            core = os.open(f"{folder}/{number}", os.O_WRONLY)
            fcntl.flock(core, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise load_error(9) from None
        os.write(core, f"{os.getpid():10}".encode())


def reached(moment: str) -> None:
    if moment == "load" and (folder := os.environ.get("SDK_ON_CPU_CORES")):
        _take_cores(folder)
    listing = os.environ.get("SDK_ON_CPU_LOAD_FAILS")
    if moment == "load" and listing and (statuses := Path(listing).read_text().split()):
        Path(listing).write_text(" ".join(statuses[1:]))
        raise load_error(int(statuses[0]))
    if _FILE and os.path.exists(_FILE):
        wanted, _, how = Path(_FILE).read_text().partition(" ")
        if wanted and wanted in moment:
            if how != "always":
                os.unlink(_FILE)
            os.kill(os.getpid(), signal.SIGKILL)


def _on_open(event: str, arguments: Any) -> None:
    if event == "open" and str(arguments[0]).endswith("adapter_model.safetensors"):
        reached("adapter")


if _FILE:
    sys.addaudithook(_on_open)
