"""Ends this process if a call of a device that runs in it does not return.

Such a call cannot be interrupted, and it may hold the interpreter's lock. The timer of
``faulthandler`` does not need that lock. It prints "Timeout" and the stacks, and exits with 1.
"""

from __future__ import annotations

import faulthandler
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from vllm_neuron.device.interface import Device, Pending, Row
from vllm_neuron.device.wrapper import DeviceWrapper

T = TypeVar("T")

_STDERR = 2  # vLLM and notebooks replace sys.stderr.
_LONGEST_TIMEOUT = 1e9  # The timer refuses much longer ones.


class WatchedDevice(DeviceWrapper):
    """Only the time inside a call counts, so an idle device is never taken for hung."""

    def __init__(self, device: Device, seconds: float) -> None:
        super().__init__(device)
        self._seconds = min(seconds, _LONGEST_TIMEOUT)

    def submit(self, rows: list[Row]) -> Pending:
        return functools.partial(self._within_step_timeout, super().submit(rows))

    def profile(self, folder: str | None) -> None:
        """A large profile takes long to write, which is no reason to end the server."""
        self.device.profile(folder)

    def _forward(self, method: str, *arguments: Any) -> Any:
        return self._within_step_timeout(getattr(self.device, method), *arguments)

    def _within_step_timeout(self, call: Callable[..., T], *arguments: Any) -> T:
        """The manual tells users to look for this name in the stacks."""
        faulthandler.dump_traceback_later(self._seconds, file=_STDERR, exit=True)
        try:
            return call(*arguments)
        finally:
            faulthandler.cancel_dump_traceback_later()
