"""Tracks which LoRA adapters are known, and which of them are on the device."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Collection

from vllm_neuron.core.adapter_files import Adapter, snapshot
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Lora
from vllm_neuron.errors import AdapterError
from vllm_neuron.model.peft import Stamp


class Adapters:
    """Manages the device's adapter table, and evicts the least recently used adapters from it."""

    def __init__(self, device: Device, lora: Lora) -> None:
        self._device = device
        self._lora = lora
        # The path and stamp of each adapter, by vLLM's id. A server may know thousands of adapters,
        # so this does not keep their files in memory.
        self._known: dict[int, tuple[str, Stamp]] = {}
        self._pinned: dict[int, Adapter] = {}
        # Each loaded adapter's row in the table. The least recently used adapter comes first.
        self._rows: dict[Adapter, int] = {}
        # This keeps the files of recently loaded adapters in memory. They can then be loaded again
        # after a restart has emptied the device's table, even if their folders are gone.
        self._lately_loaded: deque[Adapter] = deque(maxlen=lora.table_size)

    def register(self, adapter_id: int, adapter: Adapter) -> bool:
        """Records the adapter's id. Returns whether the id is new or meant other weights before."""
        is_new = self._known.get(adapter_id) != (adapter.path, adapter.stamp)
        self._known[adapter_id] = adapter.path, adapter.stamp
        if adapter_id in self._pinned:
            self._pinned[adapter_id] = adapter
        return is_new

    def remove(self, adapter_id: int, running: Collection[Adapter | None]) -> None:
        """Forgets an adapter. Requests that are using it finish with it."""
        self._pinned.pop(adapter_id, None)
        if (known := self._known.pop(adapter_id, None)) is None or known in self._known.values():
            return
        adapter = Adapter(*known, files={})
        while adapter in self._lately_loaded:
            self._lately_loaded.remove(adapter)
        if adapter in self._rows and adapter not in running:
            self._device.set_adapter(self._rows.pop(adapter), None)

    def pin(self, adapter_id: int) -> Adapter:
        """Protects an adapter from eviction, and returns it. This does not load it."""
        if adapter_id not in self._known:
            raise AdapterError(f"LoRA adapter {adapter_id} is not loaded. Add it, then pin it.")
        if adapter_id not in self._pinned and len(self._pinned) == self._lora.max_loras:
            raise AdapterError(
                f"max_loras ({self._lora.max_loras}) adapters are pinned already. "
                "Remove one, or raise max_loras."
            )
        self._pinned[adapter_id] = snapshot(self._known[adapter_id][0])
        return self._pinned[adapter_id]

    def have_room_for(self, adapters: Collection[Adapter | None]) -> bool:
        """Whether the table can hold all of these at once, beside the pinned ones."""
        return len({*adapters, *self._pinned.values()} - {None}) <= self._lora.table_size

    def ids(self) -> set[int]:
        return set(self._known)

    def row(self, adapter: Adapter) -> int | None:
        """Returns the adapter's row in the device's table, or None. This counts as a use."""
        row = self._rows.pop(adapter, None)
        if row is not None:
            self._rows[adapter] = row
        return row

    def load(self, adapter: Adapter, running: Collection[Adapter | None]) -> int | None:
        """Loads an adapter and returns its row, or None if every row is pinned or in use."""
        kept = {*running, *self._pinned.values()}
        idle = [each for each in self._rows if each not in kept]
        free = set(range(self._lora.table_size)) - set(self._rows.values())
        if not idle and not free:
            return None
        # A free row is preferred, so that an adapter which fails to load evicts nothing.
        row = min(free) if free else self._rows.pop(idle.pop(0))
        adapter.load_with(functools.partial(self._device.set_adapter, row))
        self._rows[adapter] = row
        if adapter not in self._lately_loaded:
            self._lately_loaded.append(adapter)
        # Now that the load has worked, idle adapters beyond max_loras are evicted.
        for each in idle[: max(len(self._rows) - self._lora.max_loras, 0)]:
            del self._rows[each]
        return row

    def forget_device(self) -> None:
        """Treats the device's table as empty after a fault. Adapters are reloaded at next use."""
        self._rows.clear()
