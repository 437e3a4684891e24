"""Frees the device while the engine sleeps."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable
from typing import Any

from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import Device, GraphCounts
from vllm_neuron.device.wrapper import DeviceWrapper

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


class _Asleep(DeviceWrapper):
    """Takes the Device's place. Up to vLLM 0.16 a sleeping engine still gets requests."""

    def __init__(self, stepper: Stepper, reopen: Callable[[], Device]) -> None:
        self.graph_counts = GraphCounts()
        self._stepper, self._reopen = stepper, reopen
        self._was_remote = stepper.device.is_remote

    def woken(self) -> Device:
        logger.info("Loading the model again after its sleep.")
        self._stepper.use(device := self._reopen())
        return device

    def _forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self.woken(), method)(*arguments)

    def profile(self, folder: str | None) -> None:
        if not self._was_remote:  # Otherwise the runtime has ended with its process.
            Device.profile(self, folder)

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        """There is no cache to clear."""

    def close(self) -> None:
        """There is nothing to close."""
