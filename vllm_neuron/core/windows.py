"""Says which of a sequence's blocks vLLM keeps, in the cache groups that have a window.

vLLM frees the blocks that a sequence has left behind, and does not tell the worker. So a block
table's first entries may name other requests' blocks, and a Row cannot go back very far.
"""

from __future__ import annotations

from vllm_neuron.core.sequence import Sequence
from vllm_neuron.device.spec import Spec
from vllm_neuron.model.locality import Locality
from vllm_neuron.towers.registry import served_tower


def kept_localities(spec: Spec) -> tuple[Locality, ...]:
    """Returns what vLLM is told that each cache group attends to.

    A sliding window is declared a little longer than it is. A Row can then go back by a block, or
    to the start of an image whose tokens see each other, and still find its whole window.
    """
    if not any(each.window for each in spec.cache_groups):
        return spec.cache_groups
    slack = spec.block_size + served_tower(spec).bidirectional_tokens
    return tuple(
        Locality(window=each.window + slack) if each.window else each for each in spec.cache_groups
    )


class Windows:
    """Works out a sequence's blocks from the positions that vLLM last scheduled for it."""

    def __init__(self, spec: Spec) -> None:
        self._size, self._kept = spec.block_size, kept_localities(spec)
        self._kinds = set(zip(spec.cache_groups, self._kept, strict=True))
        self._reach = max(each.size for each in spec.cache_groups)

    def first_blocks(self, sequence: Sequence) -> list[int]:
        """Returns, for each group, the index of the first block that is still the sequence's."""
        return [each.first_seen(sequence.scheduled.start) // self._size for each in self._kept]

    def can_start(self, sequence: Sequence, position: int) -> bool:
        """Whether the sequence still has every block that a Row from this position would use."""
        size, scheduled = self._size, sequence.scheduled.start
        return all(
            own.first_seen(position) // size >= kept.first_seen(scheduled) // size
            for own, kept in self._kinds
        )

    def other_blocks(self, sequence: Sequence, start: int) -> tuple[int, list[list[int]]]:
        """Returns a Row's ``other_blocks_from`` and ``other_blocks``, which end the tables."""
        first = max(start - self._reach, 0) // self._size
        return first, [table[first:] for table in sequence.other_blocks]
