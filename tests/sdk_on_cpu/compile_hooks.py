"""What tests can see of, and do to, a compile. README.md lists the variables."""

from __future__ import annotations

import fcntl
import os
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

# What the log says when a graph fails for one of its traits. The first three follow public reports.
_ERRORS = {
    "paged": "[NCC_ITEN404] Internal tensorizer error in SimplifyNeuronTensor",
    "kernel": "InlineNativeKernels failed to inline the native attention kernel",
    "sampler": "[INTERNAL_ERROR] [NCC_IXCG856] MATCH_REPLACE8 got too few elements",
    "exact": "[INTERNAL_ERROR] [NCC_IZZZ997] An internal check failed",
    "nxdi": "[INTERNAL_ERROR] [NCC_IZZZ999] An internal check failed",
    "static": "[INTERNAL_ERROR] [NCC_IZZZ998] An internal check failed",
}
_INTERNAL_ERROR = 70
_KILLED = -9


def started() -> None:
    if log := os.environ.get("SDK_ON_CPU_COMPILE_LOG"):
        with open(log, "a") as file:
            print(os.getpid(), file=file)


def size_error(folder: Path) -> str | None:
    """The error for a graph that is too large. size_limits.py replaces this."""
    return None


def compile_graph(folder: Path, traits: Collection[str] = ()) -> None:
    """Leaves the files that neuronx-cc does, or fails as it does."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "log-neuron-cc.txt"
    log.write_text("INFO: started\n")
    with _counted(folder) as running:
        time.sleep(float(os.environ.get("SDK_ON_CPU_COMPILE_SECONDS", 0)))
        status, error = _failure(folder, traits, running)
    if status > 0:
        log.write_text(f"INFO: started\nERROR [neuronx-cc]: {error}\n")
    if status:
        raise subprocess.CalledProcessError(status, "neuronx-cc")
    (folder / "graph.neff").touch()


def _failure(folder: Path, traits: Collection[str], running: int) -> tuple[int, str]:
    """The compiler's exit status, and the error in its log."""
    if error := size_error(folder):
        return _INTERNAL_ERROR, error
    for rule in filter(None, os.environ.get("SDK_ON_CPU_COMPILE_FAILS", "").split(",")):
        name, colon, status = rule.rpartition(":")
        if colon:
            if name in str(folder):
                return int(status), "An internal check failed"
        elif rule == "crowded":
            if running > 1:
                return _KILLED, ""
        elif rule not in _ERRORS:
            raise ValueError(f"SDK_ON_CPU_COMPILE_FAILS names the unknown trait {rule!r}")
        elif rule in traits:
            return _INTERNAL_ERROR, _ERRORS[rule]
    return 0, ""


@contextmanager
def _counted(folder: Path) -> Iterator[int]:
    """Logs the graph, and yields how many compilers run. They may be in several processes."""
    if not (log := os.environ.get("SDK_ON_CPU_GRAPH_LOG")):
        yield 1
        return
    markers = Path(f"{log}.running")
    markers.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=markers):
        with open(log, "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            running = len(os.listdir(markers))
            print(folder, running, file=file)
        yield running
