"""Keeps the SDK's cache of compiled graphs from repeating a failure or waiting on a stale lock.

That cache lets an interrupted build go on from the graphs that it had finished. But it also
remembers each failure, even one for lack of memory, and a killed compile leaves its lock there.
"""

from __future__ import annotations

import fcntl
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from vllm_neuron.machine.interpreter import temporary_variables

VARIABLE = "NEURON_COMPILE_CACHE_URL"
_COMPILE_FUNCTIONS = "neuron_xla_compile", "neuron_xla_wlo_compile"


def beside(work: Path) -> Path:
    """Returns the folder for one build's compiler cache.

    It lies beside ``work`` and not inside, because every attempt to build empties ``work``.
    """
    return work.with_name(f"{work.name}.compiler-cache")


@contextmanager
def prepared(library: ModuleType, work: Path) -> Iterator[None]:
    """Sets up the compiler cache for one build, and makes the SDK retry graphs that failed before.

    ``library`` is the SDK's module that calls the compiler. Unless the user has named a cache, the
    build gets one of its own.
    """
    with ExitStack() as stack:
        for name in _COMPILE_FUNCTIONS:
            if function := getattr(library, name, None):
                stack.enter_context(mock.patch.object(library, name, _retrying(function)))
        # Others may be using a cache that the user names, so we delete nothing there.
        cache = os.environ.get(VARIABLE) or str(stack.enter_context(_own_cache(beside(work))))
        with temporary_variables({VARIABLE: cache if "://" in cache else os.path.abspath(cache)}):
            yield


def _retrying(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a compile function so that it ignores a cached failure.

    The libraries pass ``retry_failed_compilation=False``, whatever NEURON_CC_FLAGS says.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs | {"retry_failed_compilation": True})

    return call


@contextmanager
def _own_cache(folder: Path) -> Iterator[Path]:
    """Provides a build's own compiler cache, cleared of locked and unfinished entries.

    The cache is deleted once the build succeeds, since the build then holds the same graphs.
    """
    with _held(folder):
        for entry in list(folder.glob("*/MODULE_*")):
            if any(entry.glob("*.lock")) or not any(entry.glob("*.neff")):
                shutil.rmtree(entry)
        yield folder
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """Locks ``folder``, first waiting for any other build that is compiling in it.

    Any lock file of the SDK's that is then still inside was left by a process that has died.
    """
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "in-use").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # No links means that the other build deleted the folder while we waited.
            if os.fstat(file.fileno()).st_nlink:
                yield
                return
