"""Decides which graphs compile when, so that a build fails early and fits the host's memory."""

from __future__ import annotations

import logging
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import hardware

logger = logging.getLogger(__name__)

LOG = "log-neuron-cc.txt"
WORKER_COUNT = "compilation_worker_count"
# An estimate, since AWS gives no figure. If it is too low, a killed compiler is run again alone.
COMPILER_BYTES = 6 << 30
# F137 is how the compiler reports that one of its own subprocesses was killed.
_KILLED = re.compile(r"SIGKILL|F137|(?:with|status|code) (?:-9|137)\b")


@dataclass(frozen=True, eq=False)
class Job:
    """The task of compiling one graph."""

    kind: str  # Graphs of one kind differ only in their lengths.
    size: int  # It ranks the graphs of one kind from the smallest to the largest.
    folder: Path  # The compiler writes its log in this folder or in a subfolder.
    run: Callable[[], Any]


def chosen_limit(spec: Spec) -> int | None:
    """Returns the user's limit on concurrent compilers, if any, and refuses an invalid one."""
    chosen = spec.overrides.get(WORKER_COUNT)
    if chosen is not None and (type(chosen) is not int or chosen < 1):
        raise UnsupportedError(f"{WORKER_COUNT} is {chosen!r}. Give a whole number from 1 up.")
    return chosen


def limit(spec: Spec) -> int:
    """Returns how many compilers may run at once. Call it after tracing, which takes memory too."""
    if chosen := chosen_limit(spec):
        return chosen
    by_memory = (hardware.host_bytes() - resident_bytes()) // COMPILER_BYTES
    return max(min(by_memory, len(os.sched_getaffinity(0))), 1)


def resident_bytes() -> int:
    """The memory that this process holds now."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run(jobs: Sequence[Job], at_once: int) -> dict[Job, Any]:
    """Compiles the largest graph of each kind, and only then the rest. Returns each job's result.

    The largest graph is the likeliest to fail, since it takes the most memory and only long buckets
    use the attention kernel. After a failure no further compiler starts, and those that are running
    finish before the error is raised.
    """
    first = [
        max((job for job in jobs if job.kind == kind), key=lambda job: job.size)
        for kind in dict.fromkeys(job.kind for job in jobs)
    ]
    logger.info("Compiling %d graphs, up to %d at once.", len(jobs), at_once)
    results: dict[Job, Any] = {}
    for waiting in deque(first), deque(job for job in jobs if job not in first):
        while killed := _run_together(waiting, at_once, results):
            at_once = max(at_once // 2, 1)
            for job in killed:
                logger.warning(
                    "The compiler was killed on %s, probably for lack of host memory. That graph "
                    "is compiled again alone, and the rest up to %d at once.",
                    job.folder, at_once,
                )  # fmt: skip
                # A later failure must not be blamed on this attempt's log.
                for log in job.folder.rglob(LOG):
                    log.unlink()
                results[job] = job.run()
    return results


def _run_together(waiting: deque[Job], at_once: int, results: dict[Job, Any]) -> list[Job]:
    """Runs the waiting jobs, ``at_once`` at a time, and adds what they return to ``results``.

    If a compiler is killed after sharing the host with another, no further job starts. Returns the
    jobs that were killed in this way, so that the caller can retry them.
    """
    running: dict[Future[Any], Job] = {}
    ran_concurrently: set[Job] = set()
    killed: list[Job] = []
    with ThreadPoolExecutor(at_once, "compiler") as pool:
        while running or (waiting and not killed):
            while waiting and not killed and len(running) < at_once:
                job = waiting.popleft()
                running[pool.submit(job.run)] = job
            if len(running) > 1:
                ran_concurrently.update(running.values())
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, error = running.pop(future), future.exception()
                if error and job in ran_concurrently and _was_killed(job, error):
                    killed.append(job)
                else:
                    results[job] = future.result()
    return killed


def _was_killed(job: Job, error: BaseException | None) -> bool:
    texts = [log.read_text(errors="replace")[-4000:] for log in job.folder.rglob(LOG)]
    while error:
        texts.append(str(error))
        error = error.__cause__
    return any(map(_KILLED.search, texts))
