"""Has NxD's two model builders compile their graphs in our order, and within our limit.

Each submits every graph to a thread pool, which starts too many compilers for a small host and
goes on after a failure. Neither takes a pool as an argument, so ours replaces the name
``concurrent`` in the builder's module for the length of a build.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks import compilers

# From the arguments that a builder submits to the kind, the size and the folder of their graph.
Describe = Callable[..., tuple[str, int, Path]]


def scheduled(builder: ModuleType, spec: Spec, describe: Describe) -> AbstractContextManager[Any]:
    pool = _Pool(spec, describe)
    futures = SimpleNamespace(ThreadPoolExecutor=lambda **_: pool, as_completed=pool.as_completed)
    return mock.patch.object(builder, "concurrent", SimpleNamespace(futures=futures))


class _Pool:
    """Collects the graphs, and compiles them once the builder waits for the first."""

    def __init__(self, spec: Spec, describe: Describe) -> None:
        self._spec = spec
        self._describe = describe
        self._jobs: dict[Future[Any], compilers.Job] = {}

    def __enter__(self) -> _Pool:
        return self

    def __exit__(self, *_: object) -> None:
        """No compiler outlives ``as_completed``, so there is nothing to wait for."""

    def submit(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        run = functools.partial(function, *args, **kwargs)
        self._jobs[future] = compilers.Job(*self._describe(*args, **kwargs), run)
        return future

    def as_completed(self, futures: Iterable[Future[Any]]) -> list[Future[Any]]:
        jobs = {future: self._jobs.pop(future) for future in futures}
        results = compilers.run(list(jobs.values()), compilers.limit(self._spec))
        for future, job in jobs.items():
            future.set_result(results[job])
        return list(jobs)
