"""Frees the device while the engine sleeps."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable

from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import Capabilities, Device, GraphCounts, Pending, Row

logger = logging.getLogger(__name__)


def is_asleep(stepper: Stepper) -> bool:
    return isinstance(stepper.device, _Asleep)


def sleep(stepper: Stepper, reopen: Callable[[], Device]) -> None:
    if is_asleep(stepper):
        return
    stepper.forget_cache()
    stepper.device.close()
    stepper.use(_Asleep(stepper, reopen))
    gc.collect()  # The libraries free the device's memory only once their objects are gone.


def wake(stepper: Stepper) -> None:
    if isinstance(stepper.device, _Asleep):
        stepper.device.woken()


class _Asleep:
    """Takes the Device's place. Up to vLLM 0.16 a sleeping engine still gets requests."""

    capabilities: Capabilities

    def __init__(self, stepper: Stepper, reopen: Callable[[], Device]) -> None:
        self.graph_counts = GraphCounts()
        self._stepper, self._reopen = stepper, reopen
        if hasattr(stepper.device, "profile"):  # It ran in another process, which has now ended.
            self.profile = lambda folder: None

    def woken(self) -> Device:
        logger.info("Loading the model again after its sleep.")
        self._stepper.use(device := self._reopen())
        return device

    def submit(self, rows: list[Row]) -> Pending:
        return self.woken().submit(rows)

    def set_adapter(self, index: int, path: str | None) -> None:
        self.woken().set_adapter(index, path)

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        """There is no cache to clear."""

    def close(self) -> None:
        """There is nothing to close."""
