"""What the steps cost, for the metrics."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from vllm_neuron.device.interface import Device, Pending, Result, Row


@dataclass
class Stats:
    """Since they were last taken."""

    steps: list[tuple[float, float]] = field(default_factory=list)  # Device and host seconds.
    graphs: dict[str, list[int]] = field(default_factory=dict)
    device_rows: int = 0
    host_rows: int = 0
    restarts: int = 0
    builds: dict[str, int] = field(default_factory=dict)  # By where they came from.


class Meter:
    """A Device that splits the engine's time into the device's share and the host's.

    The device's is what the engine spends launching, waiting and copying.
    """

    def __init__(self, device: Device) -> None:
        self.capabilities, self.graph_counts = device.capabilities, device.graph_counts
        self.stats = Stats()
        self._device = device
        self._inside = 0.0
        self._mark = time.perf_counter()

    def submit(self, rows: list[Row]) -> Pending:
        started = time.perf_counter()
        pending = self._device.submit(rows)
        self._inside += time.perf_counter() - started

        def collect() -> list[Result]:
            started = time.perf_counter()
            results = pending()
            self._inside += time.perf_counter() - started
            return results

        return collect

    def set_adapter(self, index: int, path: str | None) -> None:
        self._device.set_adapter(index, path)

    def clear_cache(self) -> None:
        self._device.clear_cache()

    def close(self) -> None:
        self._device.close()

    def resume(self) -> None:
        """The time since the last step was idle."""
        self._mark, self._inside = time.perf_counter(), 0.0

    def end_step(self) -> None:
        self.stats.steps.append((self._inside, time.perf_counter() - self._mark - self._inside))
        self.resume()

    def take(self) -> dict[str, Any]:
        stats, self.stats = self.stats, Stats()
        stats.graphs = self.graph_counts.take()
        return vars(stats)
