"""Measures what the steps cost, for the metrics."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from vllm_neuron.device.interface import BlockCopies, Device, GraphCounts, Pending, Result, Row
from vllm_neuron.device.wrapper import DeviceWrapper


@dataclass
class Stats:
    """What has happened since the statistics were last taken."""

    # The seconds that each step spent on the device and on the host.
    steps: list[tuple[float, float]] = field(default_factory=list)
    graphs: dict[str, list[int]] = field(default_factory=dict)  # See GraphCounts.
    device_rows: int = 0  # How many rows the device sampled.
    host_rows: int = 0  # How many rows the host sampled.
    restarts: int = 0
    # The rest describes the start, so only the first statistics have it.
    builds: dict[str, int] = field(default_factory=dict)  # How many builds came from each source.
    fallbacks: list[str] = field(default_factory=list)
    max_sequences: int = 0


class TimedDevice(DeviceWrapper):
    """Wraps a Device, and splits the engine's time into the device's share and the host's.

    The device's share is the time that the engine spends launching calls, waiting for them and
    copying their results.
    """

    def __init__(self, device: Device, is_compiled: bool) -> None:
        super().__init__(device)
        self._is_compiled = is_compiled
        self.stats = Stats()
        # While a profile is taken, this marks a phase of the step in the trace.
        self.phase: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self._device_seconds = 0.0
        self._step_started = time.perf_counter()

    def submit(self, rows: list[Row]) -> Pending:
        started = time.perf_counter()
        with self.phase("neuron: submit to the device"):
            pending = self.device.submit(rows)
        self._device_seconds += time.perf_counter() - started

        def collect() -> list[Result]:
            started = time.perf_counter()
            with self.phase("neuron: wait for the device"):
                results = pending()
            self._device_seconds += time.perf_counter() - started
            return results

        return collect

    def copy_blocks(self, copies: BlockCopies) -> None:
        started = time.perf_counter()
        with self.phase("neuron: copy blocks"):
            self.device.copy_blocks(copies)
        self._device_seconds += time.perf_counter() - started

    def resume(self) -> None:
        """Restarts the clock, so that idle time since the last step is not counted."""
        self._step_started, self._device_seconds = time.perf_counter(), 0.0

    def end_step(self) -> float:
        """Returns the seconds since the last step ended."""
        seconds = time.perf_counter() - self._step_started
        self.stats.steps.append((self._device_seconds, seconds - self._device_seconds))
        self.resume()
        return seconds

    def take(self) -> dict[str, Any]:
        """Returns the statistics, and starts again from zero."""
        stats, self.stats = self.stats, Stats()
        stats.graphs = self.graph_counts.take()
        if not self._is_compiled:  # A call can have any size, and each would become a series.
            merged = GraphCounts()
            for name, counts in stats.graphs.items():
                merged.add({f"{name.split()[0]} none": counts})
            stats.graphs = merged.take()
        return vars(stats)
