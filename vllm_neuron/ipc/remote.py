"""A DeviceFactory and a Device that pass each call on to the child process."""

from __future__ import annotations

import json
import logging
import time
from typing import Any

from vllm_neuron.device.interface import Device, GraphCounts, Pending, Result, Row
from vllm_neuron.device.spec import Build, GraphSpec, Part, Spec
from vllm_neuron.device.wrapper import DeviceWrapper
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.ipc.process import Child

logger = logging.getLogger(__name__)

_CLOSING_SECONDS = 2
_SLOWER_RELOAD = 5  # A reload that takes this many times the first load has hung.


def _plain(spec: Spec | GraphSpec) -> Any:
    """A setting may be of a subclass from vLLM's process, which the child could not unpickle."""
    return json.loads(json.dumps(spec.to_dict()))


class RemoteFactory:
    def __init__(self, python: str, step_timeout: float) -> None:
        self._python = python
        self._step_timeout = step_timeout
        self._child: Child | None = None

    def build(self, spec: GraphSpec, folder: str, work: str) -> None:
        self._started(spec).ask(None, "build", _plain(spec), folder, work)

    def quantize(self, spec: GraphSpec, folder: str) -> None:
        self._started(spec).ask(None, "quantize", _plain(spec), folder)

    def load(self, spec: Spec, builds: dict[Part, Build]) -> Device:
        parts = {name.name: (_plain(part), folder) for name, (part, folder) in builds.items()}
        loading = "load", _plain(spec), parts
        return RemoteDevice(self._started(spec), self._step_timeout, loading)

    def close(self) -> None:
        if self._child:
            self._child.end(_CLOSING_SECONDS)

    def _started(self, spec: Spec | GraphSpec) -> Child:
        if not self._child or self._child.newer_transformers != spec.newer_transformers:
            self.close()
            self._child = Child(self._python, spec.newer_transformers)
        return self._child


class RemoteDevice(DeviceWrapper):
    """After a DeviceLostError, the next call starts a new child and loads the build again."""

    is_remote = True

    def __init__(self, child: Child, step_timeout: float, loading: Any) -> None:
        self.graph_counts = GraphCounts()
        self._step_timeout = step_timeout
        self._loading = loading
        self._interpreter = child.python, child.newer_transformers
        started = time.monotonic()
        self.capabilities = child.ask(None, *loading)
        self._reload_seconds = max(step_timeout, 60) + _SLOWER_RELOAD * (time.monotonic() - started)
        self._child: Child | None = child

    def submit(self, rows: list[Row]) -> Pending:
        child = self._running()
        self._use(child.tell, "submit", rows)

        def collect() -> list[Result]:
            written, counts = self._use(child.ask, "collect")
            self.graph_counts.add(counts)
            results: list[Result] = child.arena.read(written)
            return results

        return collect

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        if self._child:  # Otherwise the next call starts a new one, whose cache is empty.
            super().clear_cache(blocks)
        elif blocks is not None:
            raise DeviceLostError("The device has lost the blocks that were to be kept.")

    def profile(self, folder: str | None) -> None:
        """A child that is lost here stays in place, so that the next step meets the loss too.

        Otherwise a new child would quietly take over, and be thought to hold the old one's cache.
        """
        try:
            if self._child:
                self._child.ask(self._step_timeout, "call", "profile", folder)
        except DeviceLostError as error:
            logger.warning("The profile has nothing from Neuron's own profiler. %s", error)

    def close(self) -> None:
        if self._child:
            self._child.end(_CLOSING_SECONDS)

    def _forward(self, method: str, *arguments: Any) -> Any:
        return self._use(self._running().ask, "call", method, *arguments)

    def _use(self, method: Any, *message: Any) -> Any:
        try:
            return method(self._step_timeout, *message)
        except DeviceLostError:
            self._child = None
            raise

    def _running(self) -> Child:
        if self._child is None:
            child = Child(*self._interpreter)
            try:
                child.ask(self._reload_seconds, *self._loading)
            except (RuntimeError, ValueError) as error:
                child.end()
                raise DeviceLostError(f"The device did not restart: {error}") from error
            self._child = child
        return self._child
