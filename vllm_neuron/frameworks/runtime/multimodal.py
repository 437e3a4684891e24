"""One Device that combines a decoder with its vision tower."""

from __future__ import annotations

from vllm_neuron.device.interface import Device, Mode, Pending, Row
from vllm_neuron.device.wrapper import DeviceWrapper


class DeviceWithTower(DeviceWrapper):
    def __init__(self, decoder: Device, tower: Device) -> None:
        super().__init__(decoder)
        self._tower = tower

    def submit(self, rows: list[Row]) -> Pending:
        """Images come in calls of their own, while no step is running."""
        if rows[0].mode is not Mode.ENCODE:
            return self.device.submit(rows)
        pending = self._tower.submit(rows)
        self.graph_counts.add(self._tower.graph_counts.take())
        return pending

    def close(self) -> None:
        self.device.close()
        self._tower.close()
