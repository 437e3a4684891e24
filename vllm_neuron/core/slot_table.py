"""Which sequences and adapters are on the device, and where."""

from __future__ import annotations

from vllm_neuron.core.adapter_files import Adapter
from vllm_neuron.core.adapters import Adapters
from vllm_neuron.core.block_contents import BlockContents
from vllm_neuron.core.sequence import Sequence
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import AdapterError


class SlotTable:
    """Taking a sequence's slot away is always safe: its next row recomputes what was lost."""

    def __init__(self, device: Device, spec: Spec) -> None:
        self.block_contents = BlockContents(spec.paging.block_size) if spec.paging else None
        self.adapters = Adapters(device, spec.lora) if spec.lora else None
        self._slots: list[Sequence | None] = [None] * spec.slots

    def assign(self, sequence: Sequence) -> int:
        """Give the sequence a slot, and find how much of it the cache holds."""
        for rival in self._rivals(sequence, self._occupants()):
            self.release(rival)
        if None not in self._slots:
            # V0 does not say what it has preempted, nor always what has finished.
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

    def have_rival_blocks(self, sequences: list[Sequence]) -> bool:
        """Whether two of them need different contents in one block, and so cannot run together."""
        return any(self._rivals(each, sequences) for each in sequences if each.slot is None)

    def _rivals(self, sequence: Sequence, others: list[Sequence]) -> list[Sequence]:
        """A scheduler shares blocks by an adapter's name, which may have meant other weights."""
        if not (self.block_contents and self.adapters):
            return []
        blocks = set(sequence.blocks)
        return [
            other
            for other in others
            if other.adapter != sequence.adapter and not blocks.isdisjoint(other.blocks)
        ]

    @property
    def is_empty(self) -> bool:
        return not self._occupants()

    def running_adapters(self) -> set[Adapter | None]:
        return {sequence.adapter for sequence in self._occupants()}

    def adapter_row(self, adapter: Adapter, step: int) -> int:
        """The adapter's row of the device's table. If need be, sequences not in ``step`` yield."""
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
        for sequence in self._occupants():
            self.release(sequence)
        if self.block_contents:
            self.block_contents.clear()
        if self.adapters:
            self.adapters.forget_device()

    def _occupants(self) -> list[Sequence]:
        return [sequence for sequence in self._slots if sequence]
