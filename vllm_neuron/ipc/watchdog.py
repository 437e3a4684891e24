"""Ends this process if a call of a device that runs in it does not return.

Such a call cannot be interrupted, and it may hold the interpreter's lock, which would stop a
watching thread too. So a small process watches, through memory that each call writes to.
"""

from __future__ import annotations

import faulthandler
import functools
import itertools
import mmap
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from vllm_neuron.device.interface import Capabilities, Device, Mode, Pending, Row
from vllm_neuron.ipc import watcher

T = TypeVar("T")

_STDERR = 2


class WatchedDevice:
    """Only the time inside a call counts, so an idle device is never taken for hung."""

    def __init__(self, device: Device, seconds: float, host_tower: bool = False) -> None:
        """With ``host_tower`` an image has no time limit, because a CPU may well need minutes."""
        self.device, self._host_tower = device, host_tower
        self.graph_counts = device.graph_counts
        self._serials = itertools.count(1)
        faulthandler.register(watcher.DUMP_SIGNAL, _STDERR)
        with open(os.memfd_create("vllm-neuron-watchdog"), "r+b") as file:
            file.truncate(watcher.SHARED_BYTES)
            memory = file.fileno()
            self._shared = memoryview(mmap.mmap(memory, watcher.SHARED_BYTES)).cast("q")
            arguments = map(str, (os.getpid(), memory, seconds))
            self._watcher = subprocess.Popen(
                [sys.executable, "-I", "-S", watcher.__file__, *arguments],
                pass_fds=[memory],
                stdin=subprocess.PIPE,  # The watcher exits when this pipe closes.
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which may yet hang in `close`.
            )

    @property
    def capabilities(self) -> Capabilities:
        return self.device.capabilities

    @capabilities.setter
    def capabilities(self, capabilities: Capabilities) -> None:
        self.device.capabilities = capabilities

    def __getattr__(self, name: str) -> Any:
        """Passes on what a device offers beyond the interface, such as its module for NNsight."""
        return getattr(self.device, name)

    def submit(self, rows: list[Row]) -> Pending:
        if self._host_tower and rows[0].mode is Mode.ENCODE_IMAGE:
            return self.device.submit(rows)
        pending = self._watch("submit", self.device.submit, rows)
        return functools.partial(self._watch, "collect", pending)

    def set_adapter(self, index: int, path: str | None) -> None:
        self._watch("set_adapter", self.device.set_adapter, index, path)

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        self._watch("clear_cache", self.device.clear_cache, blocks)

    def close(self) -> None:
        try:
            self._watch("close", self.device.close)
        finally:
            self._watcher.kill()
            self._watcher.communicate()

    def _watch(self, name: str, call: Callable[..., T], *arguments: Any) -> T:
        self._shared[1] = watcher.CALLS.index(name)
        self._shared[0] = next(self._serials)
        try:
            return call(*arguments)
        finally:
            self._shared[0] = 0
