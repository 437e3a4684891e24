"""Tracks what each block of a paged cache really holds."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import chain

from vllm_neuron.core.host_contents import HostContents
from vllm_neuron.core.sequence import Sequence, Work
from vllm_neuron.core.windows import Windows
from vllm_neuron.device.interface import Row
from vllm_neuron.device.spec import Spec

_PADDING_BLOCK = 0  # NxDI pads block tables with it, so any Row may read it.


class BlockContents:
    """Checks the scheduler's prefix hits against a hash of each block's tokens and cache group.

    The scheduler cannot know that the device restarted, that a row failed, or that an adapter's
    name now means other weights. V0 also counts all of a prompt's blocks as computed after its
    first chunk. In each case, a hit is shortened to the blocks that hold the right contents. With
    windows that may be impossible, so the scheduler is also told which blocks to forget.

    It also knows where a NaN may lie. Attention multiplies masked positions by zero, so a Row whose
    result is finite has read no NaN in any of its blocks. Only the blocks that were written since
    then are in doubt, and they are called unchecked.
    """

    def __init__(self, spec: Spec) -> None:
        self.windows = Windows(spec) if spec.frees_blocks else None
        self.host = HostContents()
        self._size, self._count = spec.block_size, spec.num_blocks
        self._contents: dict[int, int] = {}
        # The step and the slot that last wrote each unchecked block.
        self._unchecked: dict[int, tuple[int, int | None]] = {}
        # For ``take_stale``: the blocks that were cleared, and those that a sequence could not use.
        self._cleared: set[int] = set()
        self._refused: set[int] = set()

    @property
    def block_size(self) -> int:
        return self._size

    def valid_prefix_length(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's leading tokens are already in the blocks it has."""
        self._hash(sequence, len(sequence.tokens) // self._size)
        count = min(len(sequence.blocks), len(sequence.block_hashes))
        for group, (first, table) in enumerate(self._tables(sequence)):
            for index in range(first, count):
                if self._contents.get(table[index]) != sequence.block_hashes[index] + group:
                    count = index
                    break
        sequence.valid_blocks = count
        return count * self._size

    def note_write(self, sequence: Sequence, start: int, end: int) -> None:
        """Notes that the sequence's current step writes positions ``start`` to ``end``.

        Their blocks then hold nothing that is known, and are unchecked.
        """
        first, writer = start // self._size, (sequence.last_step, sequence.slot)
        blocks = self._written(sequence, first, end)
        for block in blocks:
            self._unchecked[block] = writer
        # Most decodes go on in a block that an earlier Row has begun.
        if first < sequence.valid_blocks or (end - 1) // self._size * self._size >= start:
            sequence.valid_blocks = min(sequence.valid_blocks, first)
            for block in blocks:
                self._contents.pop(block, None)

    def mark_valid(self, sequence: Sequence, length: int) -> None:
        """Records the contents of the full blocks within the first ``length`` positions."""
        full = length // self._size
        if full > sequence.valid_blocks:
            self._hash(sequence, full)
            for group, (first, table) in enumerate(self._tables(sequence)):
                for index in range(max(first, sequence.valid_blocks), full):
                    self._contents[table[index]] = contents = sequence.block_hashes[index] + group
                    self.host.offer(table[index], contents)
            sequence.valid_blocks = full

    def note_load(self, block: int, contents: int | None) -> None:
        """Notes that a block has been filled from the host, or with None that it is about to be."""
        if contents is None:
            self._contents.pop(block, None)
        else:
            self._contents[block] = contents
            self._unchecked.pop(block, None)

    def held_in(self, block: int) -> int | None:
        """Returns the hash of a block's contents, or None if it holds nothing that is known."""
        return self._contents.get(block)

    def is_checked(self, block: int) -> bool:
        return block not in self._unchecked

    def wanted_in(self, sequence: Sequence, blocks: Collection[int]) -> dict[int, int]:
        """Returns the hash that each of these blocks has once the sequence has computed it."""
        found: dict[int, int] = {}
        tables = list(enumerate(sequence.block_tables))
        # A table may also name a block where the sequence had it before it left a window.
        for index in range(len(sequence.tokens) // self._size)[::-1]:
            for group, table in tables:
                if index < len(table) and table[index] in blocks:
                    self._hash(sequence, index + 1)
                    found.setdefault(table[index], sequence.block_hashes[index] + group)
            if len(found) == len(blocks):
                break
        return found

    def scheduled_blocks(self, work: Work) -> list[int]:
        """Returns the blocks in which the scheduler expects a Work to write."""
        return self._written(work.sequence, work.start // self._size, work.end + len(work.drafts))

    def rivals(self, sequence: Sequence, others: list[Sequence]) -> list[Sequence]:
        """Returns those of ``others`` that need other contents in one of the sequence's blocks.

        The scheduler shares a block whenever its own hashes agree. They may agree wrongly, since
        they trust the names of adapters and images, and can outlast a change of the prompt.
        """
        indices, found = self._indices(sequence), []
        for other in others:
            if other is sequence:
                continue
            if shared := indices.keys() & chain(*(blocks for _, blocks in self._held(other))):
                last = max(shared, key=indices.__getitem__)  # Its hash covers the earlier blocks.
                theirs = next(
                    at + each.index(last) for at, each in self._held(other) if last in each
                )
                wanted = self._wanted(sequence, indices[last])
                if wanted is None or wanted != self._wanted(other, theirs):
                    found.append(other)
        return found

    def mark_checked(self, work: Work, row: Row, step: int) -> None:
        """Notes a finite result. It says nothing of what later steps or other Rows then wrote."""
        unchecked, own = self._unchecked, (step, row.slot)
        if self.windows:  # The earlier Rows were checked too, and their blocks may be others' now.
            first = min(work.start, row.start) // self._size
            for block in self._written(work.sequence, first, row.end):
                if unchecked.get(block) == own:
                    del unchecked[block]
            return
        for index in range((row.end - 1) // self._size, -1, -1):
            if (writer := unchecked.get(row.blocks[index])) is None:
                break
            if writer[0] < step or writer == own:
                del unchecked[row.blocks[index]]

    def take_unchecked(self) -> list[int]:
        """Forgets the contents of the blocks that may hold NaN, and returns those blocks."""
        blocks = set(self._unchecked)
        if _PADDING_BLOCK not in self._contents:
            blocks.add(_PADDING_BLOCK)
        for block in blocks:
            self._contents.pop(block, None)
        self._unchecked.clear()
        if self.windows:
            self._cleared |= blocks
        return sorted(blocks)

    def refuse(self, sequence: Sequence) -> None:
        """Notes that a lost sequence's blocks do not hold what the scheduler takes them to."""
        held = self._indices(sequence).items()
        self._refused.update(block for block, index in held if index >= sequence.valid_blocks)

    def take_stale(self) -> set[int]:
        """Returns the blocks that the scheduler must no longer offer as prefix hits."""
        if not (self._cleared or self._refused):
            return set()
        stale = self._cleared.difference(self._contents) | self._refused
        self._cleared, self._refused = set(), set()
        return stale

    def lend(self, sequence: Sequence) -> list[list[int]] | None:
        """Returns block tables for a test: the sequence's valid blocks, and one to write in.

        It returns None if the sequence no longer has the blocks that a Row would need there.
        """
        valid = min(self.valid_prefix_length(sequence), len(sequence.tokens) - 1) // self._size
        if self.windows and not self.windows.can_start(sequence, valid * self._size):
            return None
        tables = [table[: valid + 1] for table in sequence.block_tables]
        for table in tables:
            self._contents.pop(table[-1], None)
        return tables

    def prefix_hash(self, sequence: Sequence, length: int) -> int:
        """Returns a hash of all that the sequence's first ``length`` positions depend on."""
        self._hash(sequence, length // self._size)
        return self._hash_from(sequence, length // self._size, length)

    def clear(self) -> None:
        self._contents.clear()
        self._unchecked.clear()
        if self.windows:
            self._cleared = set(range(self._count))

    def _written(self, sequence: Sequence, first: int, end: int) -> list[int]:
        """Returns every group's blocks from index ``first`` to position ``end``."""
        last = (end - 1) // self._size + 1
        blocks = sequence.blocks[first:last]
        for table in sequence.other_blocks:
            blocks += table[first:last]
        return blocks

    def _tables(self, sequence: Sequence) -> Iterable[tuple[int, list[int]]]:
        """Returns each group's table, after the index of the first block that it still has."""
        firsts = self.windows.first_blocks(sequence) if self.windows else [0]
        return zip(firsts, sequence.block_tables, strict=True)

    def _held(self, sequence: Sequence) -> list[tuple[int, list[int]]]:
        """Returns the blocks that each group has in this step, after the index of the first."""
        if not self.windows:
            return [(0, sequence.blocks)]
        # A later step's blocks may be those that another sequence has only up to this step.
        last = -(-sequence.scheduled.stop // self._size)
        return [(first, table[first:last]) for first, table in self._tables(sequence)]

    def _indices(self, sequence: Sequence) -> dict[int, int]:
        held = self._held(sequence)
        return {block: at for first, blocks in held for at, block in enumerate(blocks, first)}

    def _wanted(self, sequence: Sequence, index: int) -> int | None:
        """Returns the hash of one of the sequence's blocks, or None if it has yet to fill it."""
        if index >= len(sequence.tokens) // self._size:
            return None
        self._hash(sequence, index + 1)
        return sequence.block_hashes[index]

    def _hash(self, sequence: Sequence, blocks: int) -> None:
        """Extends the sequence's hashes to cover that many blocks.

        Each hash also covers the blocks before it, the sequence's adapter and any images.
        """
        for index in range(len(sequence.block_hashes), blocks):
            sequence.block_hashes.append(self._hash_from(sequence, index, (index + 1) * self._size))

    def _hash_from(self, sequence: Sequence, block: int, end: int) -> int:
        start = block * self._size
        media = sequence.media.contents(start, end) if sequence.media else ()
        earlier = sequence.block_hashes[block - 1] if block else sequence.adapter
        return hash((earlier, *sequence.tokens[start:end], *media))
