"""Gives the conformance cases their block tables, from however few blocks the cache has."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice

from vllm_neuron.device.interface import Row
from vllm_neuron.device.spec import Spec

_SHORT = 160  # A case has one sequence at most that is longer than this.
_MARGIN = 8  # A case may add this many tokens to a Row, or decode them with its tables.


class BlockPool:
    """Hands out blocks in a random order. A long sequence may take those of an earlier one."""

    def __init__(self, spec: Spec, chance: random.Random) -> None:
        self._spec, self._groups = spec, spec.cache_groups
        self.slots = spec.slots  # How many sequences a case may run at once.
        if not spec.paging:
            return
        self._free = chance.sample(range(spec.num_blocks), spec.num_blocks)
        self._own: dict[int, list[list[int]]] = defaultdict(lambda: [[] for _ in self._groups])
        self._shared: dict[int, list[Sequence[int]]] = {}
        whole, short = self._blocks(spec.max_len), self._blocks(_SHORT) * len(self._groups)
        windows = sum(bool(each.size) for each in self._groups)
        spare = spec.num_blocks - whole * (len(self._groups) - windows)
        self.slots = min(spec.slots, max(spare // short + (not windows), 1))
        # A window's table goes round this many blocks, which leaves some for a prefix hit.
        self._ring = spare // max(windows, 1) - 2 * (1 + self._blocks(_MARGIN)) * (self.slots > 1)

    def placed(self, row: Row) -> Row:
        """Gives the Row its slot's block tables."""
        if not self._spec.paging:
            return row
        if not row.start:
            self._shared.pop(row.slot, None)
        shared = self._shared.get(row.slot, [()] * len(self._groups))
        count, tables = self._blocks(row.end + _MARGIN) - len(shared[0]), []
        for group, own, first in zip(self._groups, self._own[row.slot], shared, strict=True):
            distinct = min(count, self._ring) if group.size else count
            self._free += own[distinct:]
            own[:] = own[:distinct] + [self._take(row.slot) for _ in range(distinct - len(own))]
            tables.append([*first, *islice(cycle(own), count)])
        row.blocks, *row.other_blocks = tables
        return row

    def longest_row(self, row: Row) -> int:
        """Returns how many of the Row's tokens can run in one step."""
        paging = self._spec.paging
        goes_round = paging and self._spec.frees_blocks and self._blocks(row.end) > self._ring
        return paging.chunk if paging and goes_round else len(row.tokens)

    def share(self, source: Row, blocks: int, slot: int) -> None:
        if slot != source.slot:
            self._shared[slot] = [table[:blocks] for table in source.block_tables]

    def _take(self, slot: int) -> int:
        if not self._free:
            others = (each for each in self._own if each != slot)
            longest = max(others, key=lambda each: len(self._own[each][0]))
            self._free = [block for table in self._own.pop(longest) for block in table]
        return self._free.pop()

    def _blocks(self, length: int) -> int:
        return -(-min(length, self._spec.max_len) // self._spec.block_size)
