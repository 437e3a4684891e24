"""What tests can see of, and do to, a compile. README.md lists the variables."""

from __future__ import annotations

import os
import subprocess
import time
from pathlib import Path


def started() -> None:
    if log := os.environ.get("SDK_ON_CPU_COMPILE_LOG"):
        with open(log, "a") as file:
            print(os.getpid(), file=file)


def compile_graph(folder: Path) -> None:
    """Leaves the files that neuronx-cc does, or fails as it does."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "log-neuron-cc.txt"
    log.write_text("INFO: started\n")
    time.sleep(float(os.environ.get("SDK_ON_CPU_COMPILE_SECONDS", 0)))
    graph, _, status = os.environ.get("SDK_ON_CPU_COMPILE_FAILS", "").rpartition(":")
    if graph and graph in str(folder):
        if int(status) > 0:
            log.write_text("ERROR: an internal check failed\n")
        raise subprocess.CalledProcessError(int(status), "neuronx-cc")
    (folder / "graph.neff").touch()
