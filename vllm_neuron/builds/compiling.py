"""Runs a compile, logs its progress and explains why it failed."""

from __future__ import annotations

import logging
import re
import shutil
import threading
import time
from pathlib import Path

from vllm_neuron.builds.compiler_errors import HOST_MEMORY, KNOWN_ERRORS, identify
from vllm_neuron.device.interface import DeviceFactory
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory import Footprint, gib
from vllm_neuron.machine import hardware

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 30.0
_LOG = "log-neuron-cc.txt"
# Only the end of a log is read. It holds the fatal error, while earlier lines may name harmless
# ones.
_LOG_END_BYTES = 8000
_ERROR_LINE = re.compile(r"^.*(?:\[NCC_\w+\]|\[F\d+\]|ERROR).*$", re.MULTILINE)
# Tracing holds the checkpoint and a sharded copy of it at once.
HOST_COPIES_OF_WEIGHTS = 2


class CompileError(RuntimeError):
    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code  # A key of KNOWN_ERRORS, or None if the error is not known.
        self.part: str | None = None  # The name of the Part that failed, which the Opener adds.


def compile_graphs(factory: DeviceFactory, spec: Spec, folder: Path, work: Path) -> None:
    """Compiles one part into ``folder``.

    The compiler's logs go to the scratch folder ``work``, which is emptied first, and is kept only
    if the compile fails.
    """
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    logger.info("Compiling %s, which can take an hour. Logs are in %s.", spec.model.path, work)
    done = threading.Event()
    threading.Thread(target=_show_progress, args=[work, done], daemon=True).start()
    try:
        factory.build(spec, str(folder), str(work))
    except UnsupportedError:
        shutil.rmtree(work, ignore_errors=True)
        raise
    except Exception as error:
        raise _as_compile_error(error, work) from error
    finally:
        done.set()
    shutil.rmtree(work, ignore_errors=True)


def warn_of_host_memory(spec: Spec) -> None:
    weights, available = Footprint.of(spec).weights * spec.tp, hardware.host_bytes()
    if weights * HOST_COPIES_OF_WEIGHTS > available * 0.9:
        logger.warning(
            "The weights take %s, loading them needs about twice that, and this host has %s. "
            "If the process is killed, add swap or use an instance with more host memory.",
            gib(weights), gib(available),
        )  # fmt: skip


def _show_progress(work: Path, done: threading.Event) -> None:
    started = time.monotonic()
    while not done.wait(PROGRESS_SECONDS):
        try:
            logs, running = list(work.rglob(_LOG)), _unfinished(work)
        except OSError:  # The library is emptying the folder at this moment.
            continue
        names = ", ".join(_graph(log, work) for log in running[:4])
        state = f"{len(logs) - len(running)} graphs done, {len(running)} running {names}"
        minutes = (time.monotonic() - started) / 60
        logger.info("Compiling for %.1f min: %s.", minutes, state.strip() if logs else "tracing")


def _unfinished(work: Path) -> list[Path]:
    """Returns the logs of the graphs that have no compiled program (a NEFF file) yet."""
    return [log for log in sorted(work.rglob(_LOG)) if not any(log.parent.glob("*.neff"))]


def _graph(log: Path, work: Path) -> str:
    return str(log.parent.relative_to(work))


def _as_compile_error(error: BaseException, work: Path) -> CompileError:
    """Returns an error that names the failed graphs, quotes their logs and explains the cause."""
    causes, cause = [], error
    while True:
        causes.append(f"{type(cause).__name__}: {cause}")
        if cause.__cause__ is None:
            break
        cause = cause.__cause__
    endings = {
        log: log.read_bytes()[-_LOG_END_BYTES:].decode(errors="replace")
        for log in _unfinished(work)
    }
    failed = [log for log, text in endings.items() if _ERROR_LINE.search(text)] or list(endings)
    errors = [line for log in failed for line in _ERROR_LINE.findall(endings[log])]
    message = f"Compiling failed ({causes[-1].strip()[-600:]})."
    for log in failed[:3]:
        message += f" The graph {_graph(log, work)} did not compile; its log is {log}."
    if errors:
        best_line = next((line for line in errors if "[NCC_" in line), errors[0])
        message += f' The compiler said: "{best_line.strip()[:300]}"'
    code = identify("\n".join([*causes, *errors]))
    if code:
        message += f" {KNOWN_ERRORS[code].meaning}"
        if code == HOST_MEMORY:
            message += f" This host has {gib(hardware.host_bytes())}."
        # If a fallback step avoids the error, the fallback ladder applies the remedy itself.
        if not KNOWN_ERRORS[code].step:
            message += f" {KNOWN_ERRORS[code].remedy}"
    return CompileError(message, code)
