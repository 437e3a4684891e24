"""A Device for graphs that use a slot cache and decode all slots in one batch.

NxDI and TNX both work this way, and both corrupt the cache of a live slot that a decode leaves out.
So every decode here carries every slot, in slot order. A slot with no Row in the step gets a dummy
token, which is written just past the end of its sequence, where it does no harm.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from vllm_neuron.device.interface import (
    Capabilities,
    GraphCounts,
    Mode,
    Outputs,
    Pending,
    Result,
    Row,
)
from vllm_neuron.sampling.types import GREEDY, Logits

Ints = NDArray[np.int32]


class Output(Protocol):
    """The outputs of one call of a graph. Each is copied from the device only when it is read."""

    def tokens(self, index: int) -> list[int]:
        """Returns a token for each position of batch row ``index``.

        For the fused graph, these are the tokens that it accepted.
        """

    def logits(self, index: int) -> Logits:
        """Returns the logits of batch row ``index``, as [positions, vocabulary]."""

    def is_finite(self, index: int, position: int, token: int) -> bool:
        """Whether ``token`` is in the vocabulary and its logit at ``position`` is finite.

        If the graph returns no logits, only the vocabulary is checked.
        """

    def tapped(self, index: int) -> list[Logits]:
        """Returns batch row ``index`` of each tap's output, as [positions, width]."""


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

    def prefill(self, row: Row) -> Output: ...

    def decode(self, rows: Sequence[Row], ids: Ints, starts: Ints) -> Output:
        """Runs the plain decode graph, or the verify graph if ``ids`` has several columns.

        ``ids`` is [slots, 1 or verify_width], and ``starts`` holds each slot's first position. Only
        the slots of ``rows`` hold real tokens.
        """

    def set_adapter(self, index: int, path: str | None) -> None: ...

    def clear_cache(self) -> None: ...

    def close(self) -> None: ...


def take(output: Output, index: int, row: Row) -> Result:
    """Returns the Result for ``row``, from a call that ran all of it as batch row ``index``."""
    last = len(row.tokens)
    first = 0 if row.outputs.every_position else last - 1
    result = Result()
    if row.mode is Mode.DRAFT_AND_VERIFY:
        result.tokens = output.tokens(index)
    elif row.outputs.tokens:
        result.tokens = output.tokens(index)[first:last]
    if row.outputs.logits:
        result.logits = output.logits(index)[first:last]
    for position, token in enumerate(result.tokens, first):
        result.is_finite &= output.is_finite(index, position, token)
    result.tapped = [each[:last] for each in output.tapped(index)]
    return result


def take_last(output: Output, row: Row) -> Result:
    """Returns the Result for ``row`` from a prefill, which returns only its last position."""
    result = take(output, 0, replace(row, tokens=row.tokens[-1:]))
    result.tapped = [each[: len(row.tokens)] for each in output.tapped(0)]
    return result


def join(parts: list[Result]) -> Result:
    """Joins the Results of a Row that ran in several pieces."""
    if len(parts) == 1:
        return parts[0]
    logits = [part.logits for part in parts if part.logits is not None]
    tokens = [token for part in parts for token in part.tokens]
    tapped = [np.concatenate(each) for each in zip(*(part.tapped for part in parts), strict=True)]
    joined = np.concatenate(logits) if logits else None
    return Result(tokens, joined, parts[-1].logprobs, tapped, all(each.is_finite for each in parts))


def split(row: Row, count: int) -> tuple[Row, Row | None]:
    """Splits a Row into one for its first ``count`` tokens and one for the rest, if any."""
    if len(row.tokens) <= count:
        return row, None
    outputs = row.outputs if row.outputs.every_position else Outputs.NOTHING
    return (
        replace(row, tokens=row.tokens[:count], outputs=outputs, mode=Mode.PLAIN),
        replace(row, start=row.start + count, tokens=row.tokens[count:], prefix=()),
    )


class FixedBatchDevice:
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
        if all(row.start and len(row.tokens) == 1 for row in rows):
            output = self._decode(rows, 1)
            return lambda: [take(output, row.slot, row) for row in rows]
        parts: dict[int, list[Result]] = {row.slot: [] for row in rows}
        self._extend([row for row in rows if row.start], parts)
        for row in rows:
            if not row.start:
                # A prefill returns only its last position. If the Row asks for every position, only
                # its first token is prefilled, and the others go through the decode graphs.
                count = 1 if row.outputs.every_position else self._graphs.longest_prefill
                head, rest = split(row, count)
                parts[row.slot].append(take_last(self._prefill(head), head))
                self._extend([rest] if rest else [], parts)
        results = [join(parts[row.slot]) for row in rows]
        return lambda: results

    def set_adapter(self, index: int, path: str | None) -> None:
        self._graphs.set_adapter(index, path)

    def clear_cache(self) -> None:
        self._ends[:] = 1
        self._intact.clear()
        self._graphs.clear_cache()

    def close(self) -> None:
        self._graphs.close()

    def _extend(self, rows: list[Row], parts: dict[int, list[Result]]) -> None:
        """Runs Rows of any length that start past position 0, in as few calls as the graphs allow.

        The Result of each call is appended to the list for its slot in ``parts``.
        """
        graphs = self._graphs
        while rows:
            long_rows = [row for row in rows if len(row.tokens) > 1]
            width = graphs.verify_width if long_rows else 1
            if width == 1:
                batch = rows
            elif graphs.verifies_one_row:
                batch = long_rows[:1]
            else:
                batch = [row for row in rows if len(row.tokens) > 1 or not _is_random(row)]
            # The verify graph is greedy. So if a Row samples at random, its last token is held back
            # for the plain decode graph.
            pieces = [
                split(row, min(width, max(len(row.tokens) - _is_random(row), 1))) for row in batch
            ]
            output = self._decode([head for head, _ in pieces], width)
            for head, _ in pieces:
                index = 0 if width > 1 and graphs.verifies_one_row else head.slot
                parts[head.slot].append(take(output, index, head))
            served = {row.slot for row in batch}
            rows = [row for row in rows if row.slot not in served]
            rows += [rest for _, rest in pieces if rest]

    def _prefill(self, row: Row) -> Output:
        self._ends[row.slot] = row.end
        if self._graphs.is_ring:
            self._history[row.slot] = list(row.tokens)
            self._intact.add(row.slot)
        return self._graphs.prefill(row)

    def _decode(self, rows: list[Row], width: int) -> Output:
        graphs = self._graphs
        if graphs.is_ring:
            self._repair(rows)
        ids = np.zeros((graphs.slots, width), np.int32)
        # An idle slot's dummy tokens go after its sequence. If they do not fit there, that sequence
        # has finished, so its last positions are free to overwrite.
        starts = np.minimum(
            self._ends, graphs.slot_length - max(width, graphs.positions_per_decode)
        )
        for row in rows:
            ids[row.slot, : len(row.tokens)] = row.tokens
            starts[row.slot] = row.start
            self._ends[row.slot] = row.end + (
                graphs.positions_per_decode - 1 if row.mode is Mode.DRAFT_AND_VERIFY else 0
            )
        return graphs.decode(rows, ids, starts)

    def _repair(self, rows: list[Row]) -> None:
        """Prefills a Row's sequence again if its part of a ring cache is not what the Row needs.

        A ring cache has no harmless place to write. So a slot that sat out a decode has lost a
        position to the dummy token, and a Row cannot go back to an earlier start either.
        """
        for row in rows:
            history = self._history[row.slot]
            if row.slot not in self._intact or len(history) != row.start:
                again = replace(row, start=0, tokens=history[: row.start], outputs=Outputs.NOTHING)
                self._prefill(again)
            self._history[row.slot] += row.tokens
        self._intact = {row.slot for row in rows}


def _is_random(row: Row) -> bool:
    """Whether the Row asks for a token that is sampled at random, and not greedily."""
    return row.outputs.tokens and not row.outputs.every_position and row.sampling != GREEDY
