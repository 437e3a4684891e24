"""One Device that combines a decoder with its vision tower."""

from __future__ import annotations

from vllm_neuron.device.interface import Device, Mode, Pending, Row


class DeviceWithTower:
    def __init__(self, decoder: Device, tower: Device) -> None:
        self.capabilities, self.graph_counts = decoder.capabilities, decoder.graph_counts
        self._decoder, self._tower = decoder, tower

    def submit(self, rows: list[Row]) -> Pending:
        """Images come in calls of their own, while no step is running."""
        if rows[0].mode is not Mode.ENCODE_IMAGE:
            return self._decoder.submit(rows)
        pending = self._tower.submit(rows)
        self.graph_counts.add(self._tower.graph_counts.take())
        return pending

    def set_adapter(self, index: int, path: str | None) -> None:
        self._decoder.set_adapter(index, path)

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        self._decoder.clear_cache(blocks)

    def close(self) -> None:
        self._decoder.close()
        self._tower.close()
