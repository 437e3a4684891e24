"""Tracks which sequences and adapters are on the device, and where."""

from __future__ import annotations

from vllm_neuron.core.adapter_files import Adapter
from vllm_neuron.core.adapters import Adapters
from vllm_neuron.core.block_contents import BlockContents
from vllm_neuron.core.sequence import Sequence
from vllm_neuron.core.snapshots import Snapshots
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import AdapterError


class SlotTable:
    """Gives sequences their slots, and adapters their rows in the device's adapter table.

    It is always safe to take a sequence's slot away, because what was lost is then computed again.
    """

    def __init__(self, device: Device, spec: Spec) -> None:
        self.block_contents = BlockContents(spec) if spec.paging else None
        self.windows = self.block_contents.windows if self.block_contents else None
        self.snapshots = None
        if self.block_contents and spec.snapshots:
            self.snapshots = Snapshots(spec, self.block_contents)
        self.adapters = Adapters(device, spec.lora) if spec.lora else None
        self._slots: list[Sequence | None] = [None] * spec.slots

    def assign(self, sequence: Sequence) -> int:
        """Gives the sequence a slot, and finds how many of its tokens the cache already holds."""
        for rival in self._rivals(sequence, self._occupants()):
            self.release(rival)
        if None not in self._slots:
            # V0 does not say what it has preempted, nor always what has finished, so the sequence
            # that has been idle longest gives up its slot.
            self.release(min(self._occupants(), key=lambda each: each.last_step))
        sequence.slot = slot = self._slots.index(None)
        self._slots[slot] = sequence
        sequence.cached_length = (
            self.block_contents.valid_prefix_length(sequence) if self.block_contents else 0
        )
        return slot

    def release(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self._slots[sequence.slot] = None
        sequence.slot, sequence.cached_length, sequence.draft_cached_length = None, 0, 0
        sequence.counted_length = None

    def can_run_together(self, sequences: list[Sequence]) -> bool:
        """Whether these sequences can share a call of the device.

        They may need different contents in one block. Or they may need more rows than the adapter
        table has, since the scheduler counts the versions of a replaced adapter as one adapter.
        """
        if self.adapters and not self.adapters.have_room_for([each.adapter for each in sequences]):
            return False
        return not any(self._rivals(each, sequences) for each in sequences if each.slot is None)

    def _rivals(self, sequence: Sequence, others: list[Sequence]) -> list[Sequence]:
        """Rivals take turns on the device, and each computes the blocks again in its turn."""
        return self.block_contents.rivals(sequence, others) if self.block_contents else []

    @property
    def is_empty(self) -> bool:
        return not self._occupants()

    def running_adapters(self) -> set[Adapter | None]:
        return {sequence.adapter for sequence in self._occupants()}

    def adapter_row(self, adapter: Adapter, step: int) -> int:
        """Returns the adapter's row in the device's table, and loads the adapter if necessary.

        If the table is full, the sequences that have an adapter and are not in step number ``step``
        lose their slots, so that their adapters can be evicted.
        """
        if self.adapters is None:
            raise AdapterError("LoRA is not enabled. Start with --enable-lora.")
        row = self.adapters.row(adapter)
        if row is None:
            row = self.adapters.load(adapter, self.running_adapters())
        if row is None:
            for sequence in self._occupants():
                if sequence.adapter and sequence.last_step < step:
                    self.release(sequence)
            row = self.adapters.load(adapter, self.running_adapters())
        if row is None:
            raise AdapterError(
                "Every LoRA row on the device is in use. Give each adapter an id of its own, "
                "or raise max_loras."
            )
        return row

    def forget_device(self) -> None:
        """Forgets every slot, snapshot and adapter that the device held, after a fault."""
        for sequence in self._occupants():
            self.release(sequence)
        if self.snapshots:
            self.snapshots.clear()
        if self.adapters:
            self.adapters.forget_device()

    def _occupants(self) -> list[Sequence]:
        return [sequence for sequence in self._slots if sequence]
