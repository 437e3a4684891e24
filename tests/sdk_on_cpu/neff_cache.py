"""libneuronxla's cache of compiled graphs, which remembers failures too.

It is used only where NEURON_COMPILE_CACHE_URL names a folder, so that tests share nothing.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
from collections.abc import Callable
from pathlib import Path


def compile_once(graph: bytes, flags: str, retry_failed: bool, run: Callable[[], None]) -> None:
    if not (root := os.environ.get("NEURON_COMPILE_CACHE_URL")):
        run()
        return
    key = "+".join(hashlib.sha256(each).hexdigest()[:16] for each in (graph, flags.encode()))
    entry = Path(root, "neuronxcc-0+cpu", f"MODULE_{key}")
    neff, log, lock = entry / "model.neff", entry / "model.log", entry / "model.hlo_module.pb.lock"
    if neff.exists():
        return
    if log.exists() and not retry_failed:
        raise RuntimeError(f"The cache holds a failed compile at {neff}")
    if lock.exists():
        raise TimeoutError(f"The real cache would wait for ever for {lock}")
    entry.mkdir(parents=True, exist_ok=True)
    lock.touch()
    try:
        run()
        neff.touch()
    except subprocess.CalledProcessError as error:
        log.write_text(str(error))
        raise
    finally:
        lock.unlink()
