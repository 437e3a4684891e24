"""Decides which graphs compile when, so that a build fails early and fits the host's memory."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError, error_chain
from vllm_neuron.machine import hardware

logger = logging.getLogger(__name__)

LOG = "log-neuron-cc.txt"
WORKER_COUNT = "compilation_worker_count"
# F137 is how the compiler reports that one of its own subprocesses was killed.
_KILLED = re.compile(r"SIGKILL|F137|(?:with|status|code) (?:-9|137)\b")


@dataclass(frozen=True, eq=False)
class Job:
    """The task of compiling one graph."""

    kind: str  # Graphs of one kind differ only in their lengths.
    size: int  # It ranks the graphs of one kind from the smallest to the largest.
    folder: Path  # The compiler writes its log in this folder or in a subfolder.
    run: Callable[[], Any]
    memory: int  # The host memory that the compiler should take, by compiler/host_memory.py.


@dataclass(frozen=True)
class Limit:
    """What the compilers that run at one time may take together. One may always run alone."""

    count: int
    memory: float

    def admits(self, jobs: Sequence[Job]) -> bool:
        fits = len(jobs) <= self.count and sum(job.memory for job in jobs) <= self.memory
        return fits or len(jobs) == 1

    def halved(self) -> Limit:
        return Limit(max(self.count // 2, 1), self.memory / 2)

    def __str__(self) -> str:
        within = f" within {self.memory / 2**30:.0f} GiB" if self.memory < math.inf else ""
        return f"up to {self.count} at once{within}"


def chosen_limit(spec: GraphSpec) -> int | None:
    """Returns the user's limit on concurrent compilers, if any, and refuses an invalid one."""
    chosen = spec.overrides.get(WORKER_COUNT)
    if chosen is not None and (type(chosen) is not int or chosen < 1):
        raise UnsupportedError(f"{WORKER_COUNT} is {chosen!r}. Give a whole number from 1 up.")
    return chosen


def limit(spec: GraphSpec) -> Limit:
    """Returns the user's limit, or else the host's. Call it after tracing, which takes memory."""
    if chosen := chosen_limit(spec):
        return Limit(chosen, math.inf)
    return Limit(len(os.sched_getaffinity(0)), max(hardware.host_bytes() - resident_bytes(), 0))


def resident_bytes() -> int:
    """The memory that this process holds now."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run(jobs: Sequence[Job], limit: Limit) -> dict[Job, Any]:
    """Compiles the largest graph of each kind, and only then the rest. Returns each job's result.

    The largest graph is the likeliest to fail, since it takes the most memory and only long buckets
    use the attention kernel. After a failure no further compiler starts, and those that are running
    finish before the error is raised.
    """
    first = [
        max((job for job in jobs if job.kind == kind), key=lambda job: job.size)
        for kind in dict.fromkeys(job.kind for job in jobs)
    ]
    logger.info(
        "Compiling %d graphs, %s. The compiler may take %.0f GiB of host memory for the largest.",
        len(jobs), limit, max((job.memory for job in jobs), default=0) / 2**30,
    )  # fmt: skip
    results: dict[Job, Any] = {}
    for waiting in list(first), [job for job in jobs if job not in first]:
        while killed := _run_together(waiting, limit, results):
            limit = limit.halved()
            for job in killed:
                logger.warning(
                    "The compiler was killed on %s, probably for lack of host memory. That graph "
                    "is compiled again alone, and the rest %s.",
                    job.folder, limit,
                )  # fmt: skip
                # A later failure must not be blamed on this attempt's log.
                for log in job.folder.rglob(LOG):
                    log.unlink()
                results[job] = job.run()
    return results


def _run_together(waiting: list[Job], limit: Limit, results: dict[Job, Any]) -> list[Job]:
    """Runs the waiting jobs within ``limit``, and adds what they return to ``results``.

    If a compiler is killed after sharing the host with another, no further job starts. Returns the
    jobs that were killed in this way, so that the caller can retry them.
    """
    running: dict[Future[Any], Job] = {}
    ran_concurrently: set[Job] = set()
    killed: list[Job] = []
    with ThreadPoolExecutor(limit.count, "compiler") as pool:
        while running or (waiting and not killed):
            for job in list(waiting):
                if not killed and limit.admits([*running.values(), job]):
                    waiting.remove(job)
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
    return any(map(_KILLED.search, [*texts, *map(str, error_chain(error))]))
