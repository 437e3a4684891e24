"""A Device for graphs that use a slot cache and decode all slots in one batch.

NxDI and TNX both work this way, and both corrupt the cache of a live slot that a decode leaves out.
So every decode here carries every slot, in slot order. A slot with no Row in the step gets a dummy
token, which is written just past the end of its sequence, where it does no harm.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from vllm_neuron.device.interface import (
    Capabilities,
    Device,
    GraphCounts,
    Mode,
    Outputs,
    Pending,
    Row,
)
from vllm_neuron.frameworks.runtime.call_queue import CallQueue
from vllm_neuron.frameworks.runtime.rows import Ints, Output, StepCalls, split, take, take_last
from vllm_neuron.sampling.types import GREEDY, LibrarySampling


class Graphs(Protocol):
    """A library's loaded graphs, as FixedBatchDevice calls them."""

    capabilities: Capabilities
    graph_counts: GraphCounts
    slots: int
    slot_length: int  # The number of positions in each slot's part of the cache.
    longest_prefill: int
    verify_width: int  # The tokens in a row of the verify graph, or 1 if there is no such graph.
    # The positions that a row of a one-token decode writes. It is 1, except in the fused graph.
    positions_per_decode: int
    # The verify graph takes a single row, and not one for every slot.
    verifies_one_row: bool
    is_ring: bool  # The cache wraps around, so that any write destroys an older position.

    queue: CallQueue

    def prepare(self, rows: Sequence[Row]) -> None:
        """Writes to the device whatever these Rows need there before their calls."""

    def prefill(self, row: Row) -> Output: ...

    def decode(self, rows: Sequence[Row], ids: Ints, starts: Ints) -> Output:
        """Runs the plain decode graph, or the verify graph if ``ids`` has several columns.

        ``ids`` is [slots, 1 or verify_width], and ``starts`` holds each slot's first position. Only
        the slots of ``rows`` hold real tokens.
        """

    def set_adapter(self, index: int, path: str | None) -> None: ...

    def clear_cache(self) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class _AppliesMasks(Protocol):
    def sample(self, rows: list[Row]) -> Pending:
        """Runs Rows of Mode.SAMPLE."""


class FixedBatchDevice(Device):
    """Turns any list of Rows into prefills of one sequence and decodes of the whole batch."""

    def __init__(self, graphs: Graphs) -> None:
        self.capabilities = graphs.capabilities
        self.graph_counts = graphs.graph_counts
        self._graphs = graphs
        # Where each slot's sequence ends. An empty slot has 1, since position 0 would mean a
        # prefill.
        self._ends = np.ones(graphs.slots, np.int32)
        # Only a ring cache needs these: each slot's tokens, and the slots whose cache no dummy
        # token has damaged.
        self._history: list[list[int]] = [[] for _ in range(graphs.slots)]
        self._intact: set[int] = set()

    def submit(self, rows: list[Row]) -> Pending:
        self._graphs.prepare(rows)
        if rows and rows[0].mode is Mode.SAMPLE:  # Such Rows are submitted by themselves.
            assert isinstance(self._graphs, _AppliesMasks)
            return self._graphs.sample(rows)
        parts = StepCalls(self._graphs.queue)
        self._extend([row for row in rows if row.start], parts)
        for row in rows:
            if not row.start:
                # A prefill returns only its last position. If the Row asks for every position, only
                # its first token is prefilled, and the others go through the decode graphs.
                count = 1 if row.outputs.every_position else self._graphs.longest_prefill
                head, rest = split(row, count)
                self._prefill(head, parts)
                self._extend([rest] if rest else [], parts)
        return partial(parts.results, rows)

    def set_adapter(self, index: int, path: str | None) -> None:
        self._graphs.set_adapter(index, path)

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        self._ends[:] = 1
        self._intact.clear()
        self._graphs.clear_cache()

    def close(self) -> None:
        self._graphs.close()

    def _extend(self, rows: list[Row], parts: StepCalls) -> None:
        """Runs Rows of any length that start past position 0, in as few calls as graphs allow."""
        graphs = self._graphs
        while rows:
            long_rows = [row for row in rows if len(row.tokens) > 1]
            width = graphs.verify_width if long_rows else 1
            if width == 1:
                batch = rows
            elif graphs.verifies_one_row:
                batch = long_rows[:1]
            else:
                batch = [row for row in rows if len(row.tokens) > 1 or not _needs_top_k(row)]
            calls = [split(r, min(width, max(len(r.tokens) - _holds_back(r), 1))) for r in batch]
            self._decode([head for head, _ in calls], width, parts)
            served = {row.slot for row in batch}
            rows = [row for row in rows if row.slot not in served]
            rows += [rest for _, rest in calls if rest]

    def _prefill(self, row: Row, parts: StepCalls) -> None:
        self._ends[row.slot] = row.end
        if self._graphs.is_ring:
            self._history[row.slot] = list(row.tokens)
            self._intact.add(row.slot)
        parts.start([row], partial(self._graphs.prefill, row), take_last)

    def _decode(self, rows: list[Row], width: int, parts: StepCalls) -> None:
        graphs = self._graphs
        if graphs.is_ring:
            self._repair(rows)
        ids = np.zeros((graphs.slots, width), np.int32)
        # An idle slot's dummy tokens go after its sequence. If they do not fit there, that sequence
        # has finished, so its last positions are free to overwrite.
        written = max(width, graphs.positions_per_decode)
        starts = np.minimum(self._ends, graphs.slot_length - written)
        for row in rows:
            ids[row.slot, : len(row.tokens)] = row.tokens
            starts[row.slot] = row.start
            drafts = graphs.positions_per_decode - 1 if row.mode is Mode.DRAFT_AND_VERIFY else 0
            self._ends[row.slot] = row.end + drafts
        is_alone = width > 1 and graphs.verifies_one_row
        launch = partial(graphs.decode, rows, ids, starts)
        parts.start(rows, launch, lambda out, row: take(out, 0 if is_alone else row.slot, row))

    def _repair(self, rows: list[Row]) -> None:
        """Prefills a Row's sequence again if its part of a ring cache is not what the Row needs.

        A ring cache has no harmless place to write. So a slot that sat out a decode has lost a
        position to the dummy token, and a Row cannot go back to an earlier start either.
        """
        for row in rows:
            history = self._history[row.slot]
            if row.slot not in self._intact or len(history) != row.start:
                again = replace(row, start=0, tokens=history[: row.start], outputs=Outputs.NOTHING)
                self._prefill(again, StepCalls(self._graphs.queue))
            self._history[row.slot] += row.tokens
        self._intact = {row.slot for row in rows}


def _is_random(row: Row) -> bool:
    """Whether the Row asks for a token that is sampled at random, and not greedily."""
    return row.outputs.tokens and not row.outputs.every_position and row.sampling != GREEDY


def _holds_back(row: Row) -> bool:
    """Whether the Row's last token must come first in a call.

    That is where the exact sampler expects a lone position that it draws for or keeps, and a
    library's sampler is greedy in the verify graph.
    """
    return _is_random(row) or row.outputs == Outputs.KEPT


def _needs_top_k(row: Row) -> bool:
    """Whether the Row needs a library's sampler to do more than the verify graph's does."""
    return _is_random(row) and isinstance(row.sampling, LibrarySampling)
