"""Runs a compile: shows its progress, and explains its failure."""

from __future__ import annotations

import logging
import re
import shutil
import threading
import time
from pathlib import Path

from vllm_neuron.device import hardware
from vllm_neuron.device.interface import Host, UnsupportedError
from vllm_neuron.device.memory import Footprint, gib
from vllm_neuron.device.spec import Spec

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 30.0
_LOG = "log-neuron-cc.txt"
_KILLED = re.compile(r"SIGKILL|F137|(?:with|status|code) (?:-9|137)\b|terminated abruptly")


class CompileError(RuntimeError):
    pass


def compile_graphs(host: Host, spec: Spec, folder: Path, work: Path) -> None:
    """``work`` is ours. It is kept only if the compile fails."""
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    logger.info("Compiling %s, which can take an hour. Logs are in %s.", spec.model.path, work)
    done = threading.Event()
    threading.Thread(target=_show_progress, args=[work, done], daemon=True).start()
    try:
        host.build(spec, str(folder), str(work))
    except UnsupportedError:
        shutil.rmtree(work, ignore_errors=True)
        raise
    except Exception as error:
        raise CompileError(_explain(error, work)) from error
    finally:
        done.set()
    shutil.rmtree(work, ignore_errors=True)


def warn_of_host_memory(spec: Spec) -> None:
    weights, available = Footprint.of(spec).weights * spec.tp, hardware.host_bytes()
    if weights > available * 0.8:
        logger.warning(
            "The weights take %s and this host has %s of memory, which they pass through. "
            "If the process is killed, add swap or use an instance with more host memory.",
            gib(weights), gib(available),
        )  # fmt: skip


def _show_progress(work: Path, done: threading.Event) -> None:
    started = time.monotonic()
    while not done.wait(PROGRESS_SECONDS):
        try:
            logs, running = list(work.rglob(_LOG)), _unfinished(work)
        except OSError:  # The library is emptying the folder.
            continue
        names = ", ".join(_graph(log, work) for log in running[:4])
        state = f"{len(logs) - len(running)} graphs done, {len(running)} running {names}"
        minutes = (time.monotonic() - started) / 60
        logger.info("Compiling for %.1f min: %s.", minutes, state.strip() if logs else "tracing")


def _unfinished(work: Path) -> list[Path]:
    return [log for log in sorted(work.rglob(_LOG)) if not any(log.parent.glob("*.neff"))]


def _graph(log: Path, work: Path) -> str:
    return str(log.parent.relative_to(work))


def _explain(error: BaseException, work: Path) -> str:
    causes, cause = [], error
    while True:
        causes.append(f"{type(cause).__name__}: {cause}")
        if cause.__cause__ is None:
            break
        cause = cause.__cause__
    endings = {log: log.read_bytes()[-4000:].decode(errors="replace") for log in _unfinished(work)}
    failed = [log for log, text in endings.items() if "ERROR" in text] or list(endings)
    message = f"Compiling failed ({causes[-1].strip()[-600:]})."
    for log in failed[:3]:
        message += f" The graph {_graph(log, work)} did not compile; its log is {log}."
    if _KILLED.search(" ".join([*causes, *endings.values()])):
        message += (
            f" It was killed, most likely for lack of host memory ({gib(hardware.host_bytes())} "
            "here). Add swap, lower --max-model-len, or run `vllm-neuron compile` on a larger "
            "machine."
        )
    return message + " Nothing was cached."
