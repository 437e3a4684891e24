"""Tracks what each block of a paged cache really holds."""

from __future__ import annotations

from vllm_neuron.core.sequence import Sequence
from vllm_neuron.device.interface import Row

_PADDING_BLOCK = 0  # NxDI pads block tables with it, so any Row may read it.


class BlockContents:
    """Checks the scheduler's prefix hits against a hash of each block's tokens.

    The scheduler cannot know that the device restarted, that a row failed, or that an adapter's
    name now means other weights. V0 also counts all of a prompt's blocks as computed after its
    first chunk. In each case, a hit is shortened to the blocks that hold the right contents.

    It also knows where a NaN may lie. Attention multiplies masked positions by zero, so a Row whose
    result is finite has read no NaN in any of its blocks. Only the blocks that were written since
    then are in doubt, and they are called unchecked.
    """

    def __init__(self, block_size: int) -> None:
        self._size = block_size
        self._contents: dict[int, int] = {}
        # The step and the slot that last wrote each unchecked block.
        self._unchecked: dict[int, tuple[int, int | None]] = {}

    def valid_prefix_length(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's leading tokens are already in its blocks."""
        self._hash(sequence, len(sequence.tokens) // self._size)
        count = 0
        for block, content in zip(sequence.blocks, sequence.block_hashes, strict=False):
            if self._contents.get(block) != content:
                break
            count += 1
        sequence.valid_blocks = count
        return count * self._size

    def invalidate(self, sequence: Sequence, start: int, end: int) -> None:
        """Forgets the blocks of positions ``start`` to ``end``, which are about to be written."""
        first = start // self._size
        sequence.valid_blocks = min(sequence.valid_blocks, first)
        for block in sequence.blocks[first : (end - 1) // self._size + 1]:
            self._contents.pop(block, None)

    def mark_valid(self, sequence: Sequence, length: int) -> None:
        """Records the contents of the full blocks within the first ``length`` positions."""
        full = length // self._size
        if full > sequence.valid_blocks:
            self._hash(sequence, full)
            for index in range(sequence.valid_blocks, full):
                self._contents[sequence.blocks[index]] = sequence.block_hashes[index]
            sequence.valid_blocks = full

    def rivals(self, sequence: Sequence, others: list[Sequence]) -> list[Sequence]:
        """Returns those of ``others`` that need other contents in one of the sequence's blocks.

        The scheduler shares a block whenever its own hashes agree. They may agree wrongly, since
        they trust the names of adapters and images, and can outlast a change of the prompt.
        """
        indices = {block: index for index, block in enumerate(sequence.blocks)}
        found = []
        for other in others:
            if other is not sequence and (shared := indices.keys() & other.blocks):
                last = max(shared, key=indices.__getitem__)  # Its hash covers the earlier blocks.
                wanted = self._wanted(sequence, indices[last])
                if wanted is None or wanted != self._wanted(other, other.blocks.index(last)):
                    found.append(other)
        return found

    def mark_unchecked(self, sequence: Sequence, start: int, end: int) -> None:
        """Notes that positions ``start`` to ``end`` are written in the sequence's current step."""
        for block in sequence.blocks[start // self._size : (end - 1) // self._size + 1]:
            self._unchecked[block] = sequence.last_step, sequence.slot

    def mark_checked(self, row: Row, step: int) -> None:
        """Notes a finite result. It says nothing of what later steps or other Rows then wrote."""
        for index in range((row.end - 1) // self._size, -1, -1):
            if (writer := self._unchecked.get(row.blocks[index])) is None:
                break
            if writer[0] < step or writer == (step, row.slot):
                del self._unchecked[row.blocks[index]]

    def take_unchecked(self) -> list[int]:
        """Forgets the contents of the blocks that may hold NaN, and returns those blocks."""
        blocks = set(self._unchecked)
        if _PADDING_BLOCK not in self._contents:
            blocks.add(_PADDING_BLOCK)
        for block in blocks:
            self._contents.pop(block, None)
        self._unchecked.clear()
        return sorted(blocks)

    def lend(self, sequence: Sequence) -> list[int]:
        """Returns a block table for a test: the sequence's valid blocks, and one to write in."""
        valid = min(self.valid_prefix_length(sequence), len(sequence.tokens) - 1) // self._size
        table = sequence.blocks[: valid + 1]
        self._contents.pop(table[-1], None)
        return table

    def clear(self) -> None:
        self._contents.clear()
        self._unchecked.clear()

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
        hashes = sequence.block_hashes
        for index in range(len(hashes), blocks):
            start, end = index * self._size, (index + 1) * self._size
            media = sequence.media.contents(start, end) if sequence.media else ()
            earlier = hashes[-1] if hashes else sequence.adapter
            hashes.append(hash((earlier, *sequence.tokens[start:end], *media)))
