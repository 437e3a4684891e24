"""Runs a compile, logs its progress and explains why it failed."""

from __future__ import annotations

import logging
import re
import shutil
import threading
import time
from pathlib import Path

from vllm_neuron.builds.known_errors import HOST_MEMORY, KNOWN_ERRORS, identify
from vllm_neuron.device.interface import DeviceFactory
from vllm_neuron.device.spec import GraphSpec, Spec
from vllm_neuron.errors import UnsupportedError, error_chain
from vllm_neuron.frameworks.compiler.jobs import LOG as _LOG
from vllm_neuron.frameworks.memory.footprint import Footprint, gib
from vllm_neuron.machine import hardware

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 30.0
# Only the end of a log is read. It holds the fatal error, while earlier lines may name harmless
# ones.
_LOG_END_BYTES = 8000
_ERROR_LINE = re.compile(r"^.*(?:\[NCC_\w+\]|\[F\d+\]|ERROR).*$", re.MULTILINE)
# Tracing holds the checkpoint and a sharded copy of it at once.
HOST_COPIES_OF_WEIGHTS = 2
# torch-xla copies a core's cache when it moves the module, and again when the tracer maps it.
HOST_COPIES_OF_CACHE = 2
# These find a graph's kind in the name of its folder, on any framework.
_KINDS = {
    "prefill": "context|prefill",
    "decode": "token.gen|decode|verify|speculat",
    "score": "score",
}


class CompileError(RuntimeError):
    def __init__(self, message: str, code: str | None = None, graph: str | None = None) -> None:
        super().__init__(message)
        self.code = code  # A key of KNOWN_ERRORS, or None if the error is not known.
        self.graph = graph  # A key of _KINDS, if only graphs of that kind failed.
        self.part: str | None = None  # The name of the failed Part. The BuildLoader adds it.


def compile_graphs(factory: DeviceFactory, spec: GraphSpec, folder: Path, work: Path) -> None:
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


def warn_of_host_memory(spec: Spec, will_trace: bool) -> None:
    footprint, available = Footprint.of(spec), hardware.host_bytes()
    weights, cache = footprint.weights * spec.tp, footprint.cache * will_trace
    if weights * HOST_COPIES_OF_WEIGHTS + cache * HOST_COPIES_OF_CACHE <= available * 0.9:
        return
    needs, remedy = "", ""
    if will_trace:
        needs = f" Tracing also needs twice a core's cache of {gib(cache)}."
        remedy = ", shrink the cache with --kv-cache-memory-bytes or --max-model-len,"
    logger.warning(
        "The weights take %s, and loading them needs about twice that.%s This host has %s. "
        "If the process is killed, add swap%s or use an instance with more host memory.",
        gib(weights), needs, gib(available), remedy,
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
    causes = [f"{type(cause).__name__}: {cause}" for cause in error_chain(error)]
    tails = {log: log.read_bytes()[-_LOG_END_BYTES:] for log in _unfinished(work)}
    endings = {log: tail.decode(errors="replace") for log, tail in tails.items()}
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
        # If one step of the fallback chain avoids the error, that step is the remedy.
        if KNOWN_ERRORS[code].is_too_large or not KNOWN_ERRORS[code].steps:
            message += f" {KNOWN_ERRORS[code].remedy}"
    kinds = {_kind(_graph(log, work)) for log in failed}
    if kinds == {"score"}:
        message += " VLLM_NEURON_SCORING_WIDTH sets the size of that graph."
    return CompileError(message, code, kinds.pop() if len(kinds) == 1 else None)


def _kind(graph: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, graph)), None)
