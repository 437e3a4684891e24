"""Which LoRA adapters are known, and which of them are on the device."""

from __future__ import annotations

from collections.abc import Collection

from vllm_neuron.core.sequence import Adapter
from vllm_neuron.device.interface import AdapterError, Device
from vllm_neuron.device.peft import stamp
from vllm_neuron.device.spec import Lora


class Adapters:
    def __init__(self, device: Device, lora: Lora) -> None:
        self._device = device
        self._lora = lora
        self._known: dict[int, Adapter] = {}
        self._pinned: dict[int, Adapter] = {}
        self._rows: dict[Adapter, int] = {}  # Least recently used first.

    def identify(self, adapter_id: int, path: str) -> Adapter:
        """What a request means by this id and path. A loaded adapter outlives its files."""
        known, current = self._known.get(adapter_id), Adapter(path, stamp(path))
        files_gone = current.stamp == (path,)
        return known if known and known.path == path and files_gone else current

    def register(self, adapter_id: int, adapter: Adapter) -> bool:
        """Returns whether it is new."""
        is_new = self._known.get(adapter_id) != adapter
        self._known[adapter_id] = adapter
        if adapter_id in self._pinned:
            self._pinned[adapter_id] = adapter
        return is_new

    def remove(self, adapter_id: int, running: Collection[Adapter | None]) -> bool:
        """Forget an adapter. Requests that are using it finish with it."""
        self._pinned.pop(adapter_id, None)
        adapter = self._known.pop(adapter_id, None)
        if adapter in self._rows and adapter not in (*running, *self._known.values()):
            self._device.set_adapter(self._rows.pop(adapter), None)
        return adapter is not None

    def pin(self, adapter_id: int) -> Adapter:
        if adapter_id not in self._known:
            raise AdapterError(f"LoRA adapter {adapter_id} is not loaded. Add it, then pin it.")
        if adapter_id not in self._pinned and len(self._pinned) == self._lora.max_loras:
            raise AdapterError(
                f"max_loras ({self._lora.max_loras}) adapters are pinned already. "
                "Remove one, or raise max_loras."
            )
        self._pinned[adapter_id] = self._known[adapter_id]
        return self._pinned[adapter_id]

    def ids(self) -> set[int]:
        return set(self._known)

    def row(self, adapter: Adapter) -> int | None:
        """The adapter's row of the device's table, if it is there. Counts as a use."""
        row = self._rows.pop(adapter, None)
        if row is not None:
            self._rows[adapter] = row
        return row

    def load(self, adapter: Adapter, running: Collection[Adapter | None]) -> int | None:
        """Put an adapter on the device. None if every row is pinned or running."""
        kept = {*running, *self._pinned.values()}
        idle = [each for each in self._rows if each not in kept]
        free = set(range(self._lora.table_size)) - set(self._rows.values())
        if not idle and not free:
            return None
        # A free row first, so that a bad adapter evicts nothing.
        row = min(free) if free else self._rows.pop(idle.pop(0))
        self._device.set_adapter(row, adapter.path)
        self._rows[adapter] = row
        for each in idle[: max(len(self._rows) - self._lora.max_loras, 0)]:
            del self._rows[each]
        return row

    def forget_device(self) -> None:
        """The device restarted. Each adapter goes back on it at its next use."""
        self._rows.clear()
