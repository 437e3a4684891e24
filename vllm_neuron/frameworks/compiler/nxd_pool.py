"""Makes NxD's two model builders compile their graphs in our order, and within our limit.

Each builder submits every graph to a thread pool, which starts too many compilers for a small host
and goes on after a failure. Neither takes a pool as an argument, so we replace the name
``concurrent`` in the builder's module while a build runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.compiler import jobs

# A function that takes the arguments which a builder submits for one graph, and returns that
# graph's kind, size, folder and memory, as jobs.Job defines them.
Describe = Callable[..., tuple[str, int, Path, int]]


@contextmanager
def scheduled(builder: ModuleType, spec: GraphSpec, describe: Describe) -> Iterator[None]:
    """A context in which the module ``builder`` uses our pool in place of its own."""
    pool = _Pool(spec, describe)
    futures = SimpleNamespace(ThreadPoolExecutor=lambda **_: pool, as_completed=pool.as_completed)
    rewrite = _once_for_each_graph(builder.hlo_utils.apply_layout_transformation)
    with (
        mock.patch.object(builder, "concurrent", SimpleNamespace(futures=futures)),
        mock.patch.object(builder.hlo_utils, "apply_layout_transformation", rewrite),
    ):
        yield


def _once_for_each_graph(rewrite: Callable[..., None]) -> Callable[..., None]:
    """Makes it safe to run a job again after its compiler was killed.

    The second builder's job starts by rewriting its graph, in place, for the layout of the weights
    that the priority graph chose. A graph that is rewritten twice keeps its shapes, so it would
    compile and then read scrambled weights. The first builder rewrites before it submits.
    """
    rewritten: set[str] = set()

    def rewrite_once(*, key: str, **artifacts: Any) -> None:
        if key not in rewritten:
            rewrite(key=key, **artifacts)
            rewritten.add(key)

    return rewrite_once


class _Pool(Executor):
    """Replaces ThreadPoolExecutor. It collects the jobs, and runs them when the builder waits."""

    def __init__(self, spec: GraphSpec, describe: Describe) -> None:
        self._spec = spec
        self._describe = describe
        self._jobs: dict[Future[Any], jobs.Job] = {}

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        run = functools.partial(function, *args, **kwargs)
        kind, size, folder, memory = self._describe(*args, **kwargs)
        self._jobs[future] = jobs.Job(kind, size, folder, run, memory)
        return future

    def as_completed(self, futures: Iterable[Future[Any]]) -> list[Future[Any]]:
        queued = {future: self._jobs.pop(future) for future in futures}
        results = jobs.run(list(queued.values()), jobs.limit(self._spec))
        for future, job in queued.items():
            future.set_result(results[job])
        return list(queued)
