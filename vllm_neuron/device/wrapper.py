"""The base of every Device that passes its calls on to another."""

from __future__ import annotations

from typing import Any

from vllm_neuron.device.interface import BlockCopies, Device, Pending, Row


class DeviceWrapper(Device):
    """Passes each method of the interface to ``_forward``.

    A subclass overrides the methods that it changes, or ``_forward`` to change them all. One whose
    device is not at hand, such as that in the child, has no ``device`` and overrides ``_forward``.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.capabilities, self.graph_counts = device.capabilities, device.graph_counts

    @property
    def is_remote(self) -> bool:
        return self.device.is_remote

    def submit(self, rows: list[Row]) -> Pending:
        pending: Pending = self._forward("submit", rows)
        return pending

    def set_adapter(self, index: int, path: str | None) -> None:
        self._forward("set_adapter", index, path)

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        self._forward("clear_cache", blocks)

    def copy_blocks(self, copies: BlockCopies) -> None:
        self._forward("copy_blocks", copies)

    def profile(self, folder: str | None) -> None:
        self._forward("profile", folder)

    def close(self) -> None:
        self._forward("close")

    def _forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self.device, method)(*arguments)


def unwrapped(device: Device) -> Any:
    """Returns the framework's own Device, which must run in this process."""
    return unwrapped(device.device) if isinstance(device, DeviceWrapper) else device
