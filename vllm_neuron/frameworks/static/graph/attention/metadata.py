"""Makes the attention backends' inputs on the host, from the rows' block tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_neuron.device.buckets import round_up
from vllm_neuron.frameworks.static.graph.attention.layout import CacheLayout


class CachedRow(NamedTuple):
    """The positions that a row of the batch computes, and each cache group's blocks for them.

    A group with a window may list blocks before that window which now belong to other sequences.
    """

    start: int
    end: int
    tables: Sequence[Sequence[int]]
    others_from: int = 0  # The tables after the first leave out this many blocks at the start.

    def blocks(self, group: int, first: int, last: int) -> Sequence[int]:
        skipped = self.others_from if group else 0
        return self.tables[group][first - skipped : last - skipped]

    def blocks_at(self, index: int) -> list[int]:
        """Returns each group's block of that index."""
        at = index - self.others_from
        return [self.tables[0][index], *[table[at] for table in self.tables[1:]]]


class MetadataBuilder:
    """signature.py describes what it makes."""

    def __init__(self, layout: CacheLayout, scratch: int) -> None:
        self._layout, self._scratch = layout, scratch
        self._block, self._page = layout.block_size, layout.page_size
        self._local_groups = layout.local_groups
        self._localities = {each.cache.locality for each in layout.layers if each.is_local}
        self._reads_whole = any(not each.is_local for each in layout.attending)

    def dense(
        self, rows: Sequence[CachedRow], batch: int, width: int, context_len: int
    ) -> dict[str, Tensor]:
        """Padding has position 0, so it reads the first position of the scratch block."""
        made: dict[str, NDArray[Any]] = {"slot_mapping": self._slot_mapping(rows, batch, width)}
        if self._reads_whole or not self._localities:
            table = np.full((batch, context_len // self._block), self._scratch, np.int32)
            for index, row in enumerate(rows):
                used = -(-row.end // self._block)
                table[index, :used] = row.tables[0][:used]
            made["block_table"] = table
        if self._localities:
            count = min(context_len, self.window_len(width)) // self._block
            tables = np.full((len(self._local_groups), batch, count), self._scratch, np.int32)
            starts = np.zeros(batch, np.int32)
            for index, row in enumerate(rows):
                first = self._first_block(row)
                starts[index] = first * self._block
                for at, group in enumerate(self._local_groups):
                    blocks = self._blocks(row, group, first)
                    tables[at, index, : len(blocks)] = blocks
            made |= {"window_tables": tables, "window_starts": starts}
        return {name: torch.from_numpy(each) for name, each in made.items()}

    def paged(
        self, rows: Sequence[CachedRow], batch: int, width: int, context_len: int
    ) -> dict[str, Tensor]:
        """The lists have room for ``batch`` rows of ``context_len`` positions on average."""
        made: dict[str, NDArray[Any]] = {"slot_mapping": self._slot_mapping(rows, batch, width)}
        if self._reads_whole or not self._localities:
            count = batch * -(-context_len // self._page)
            tables, made["pages"] = self._pages(rows, [0] * len(rows), [0], count)
            made["block_table"] = tables[0]
        if self._localities:
            count = batch * -(-min(context_len, self.window_len(width)) // self._page)
            firsts = list(map(self._first_block, rows))
            lists = self._pages(rows, firsts, self._local_groups, count)
            made["window_tables"], made["window_pages"] = lists
        return {name: torch.from_numpy(each) for name, each in made.items()}

    def drafting(
        self, rows: Sequence[CachedRow], batch: int, context_len: int
    ) -> dict[str, Tensor]:
        """A graph that drafts reads the pages before each row's start, and writes only padding."""
        before = [CachedRow(row.start - 1, row.start, row.tables[:1]) for row in rows]
        count = batch * -(-context_len // self._page)
        tables, pages = self._pages(before, [0] * len(rows), [0], count)
        made = {"slot_mapping": self._slot_mapping([], batch, 1), "block_table": tables[0]}
        return {name: torch.from_numpy(each) for name, each in (made | {"pages": pages}).items()}

    def previous_slots(self, rows: Sequence[CachedRow], batch: int) -> Tensor:
        """Padding and a sequence's first Row get the scratch block's first position."""
        slots = np.tile(np.array([self._scratch, 0], np.int32), (batch, 1))
        for index, row in enumerate(rows):
            if row.start:
                at, offset = divmod(row.start - 1, self._block)
                slots[index] = row.tables[0][at], offset
        return torch.from_numpy(slots)

    def window_len(self, width: int) -> int:
        """Returns the most positions in the blocks that a row of that width sees in a window."""
        reach = max(each.size for each in self._localities) + width - 1
        return round_up(reach + self._block - 1, self._block)

    def longest_read(self, width: int) -> int | None:
        """Returns how many positions a row reads at most, if no layer reads a whole sequence."""
        if self._reads_whole:
            return None
        return self.window_len(width) if self._localities else self._block

    def pages_of(self, start: int, end: int) -> int:
        """Returns how many pages a row takes in the longer of the two lists."""
        if self._reads_whole:
            return -(-end // self._page)
        first = self._first_block(CachedRow(start, end, ())) if self._localities else end
        return max(-(-(end - first * self._block) // self._page), 0)

    def _slot_mapping(self, rows: Sequence[CachedRow], batch: int, width: int) -> NDArray[Any]:
        """Padding writes to the last position of the scratch block.

        If it read a position that several rows write, the real rows' results could vary.
        """
        groups, size = len(self._layout.groups), self._block
        mapping = np.empty((groups, batch, width, 2), np.int32)
        mapping[...] = self._scratch, size - 1
        if width == 1 and rows:  # This is a decode, which is worth a quicker way.
            blocks = [row.blocks_at(row.start // size) for row in rows]
            mapping[:, : len(rows), 0, 0] = np.array(blocks).T
            mapping[:, : len(rows), 0, 1] = [row.start % size for row in rows]
            return mapping
        for index, row in enumerate(rows):
            first, (at, offsets) = row.start // size, np.divmod(np.arange(row.start, row.end), size)
            used = np.array([row.blocks(group, first, at[-1] + 1) for group in range(groups)])
            mapping[:, index, : len(at), 0] = used[:, at - first]
            mapping[:, index, : len(at), 1] = offsets
        return mapping

    def _pages(
        self, rows: Sequence[CachedRow], firsts: Sequence[int], groups: Sequence[int], count: int
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Lists each row's blocks from its first one on. Returns the tables and the pages."""
        per_page = self._page // self._block
        tables = np.full((len(groups), count * per_page), self._scratch, np.int32)
        pages = np.zeros((count, 3), np.int32)
        pages[:, 0] = -1
        if rows and self._layout.attending:
            used = [-(-row.end // self._block) - at for row, at in zip(rows, firsts, strict=True)]
            counts = -(-np.array(used) // per_page)
            for table, group in zip(tables, groups, strict=True):
                listed: list[int] = []
                for row, first, blocks in zip(rows, firsts, used, strict=True):
                    listed += self._blocks(row, group, first)
                    # The row's own block fills its last page, since another could hold a NaN.
                    listed += listed[-1:] * (-blocks % per_page)
                table[: len(listed)] = listed
            owners = np.repeat(np.arange(len(rows)), counts)
            within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
            starts = np.array(firsts)[owners] * self._block + within * self._page
            queries = np.array([row.start for row in rows])[owners]
            pages[: len(owners)] = np.stack([owners, starts, queries], 1)
        return tables.reshape(len(groups), count, per_page), pages

    def _first_block(self, row: CachedRow) -> int:
        return min(each.first_seen(row.start) for each in self._localities) // self._block

    def _blocks(self, row: CachedRow, group: int, first: int) -> Sequence[int]:
        """Returns a group's blocks from ``first`` on, with a live one for any that is freed."""
        live = self._layout.groups[group].first_seen(row.start) // self._block
        blocks = row.blocks(group, max(live, first), -(-row.end // self._block))
        return blocks if live <= first else [*[blocks[0]] * (live - first), *blocks]
