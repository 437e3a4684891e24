"""A Device over graphs that give each slot a cache line and decode all slots at once.

Both AWS libraries work so, and both corrupt a live slot that a decode leaves out. Here every
call carries every slot, in slot order, and an idle one writes just past its own end.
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
    """Of one call. Each part is copied from the device only when it is asked for."""

    def tokens(self, index: int) -> list[int]:
        """One for each position of batch row ``index``; of a fused graph, the accepted run."""

    def logits(self, index: int) -> Logits:
        """[positions, vocabulary]"""

    def is_finite(self, index: int, position: int, token: int) -> bool:
        """Whether ``token`` exists and, if the graph returns logits, has a finite one there."""

    def tapped(self, index: int) -> list[Logits]:
        """[positions, width] for each tap."""


class Graphs(Protocol):
    capabilities: Capabilities
    graph_counts: GraphCounts
    slots: int
    slot_length: int  # Positions in a cache line.
    longest_prefill: int
    verify_width: int  # Tokens that a row of the wide graph takes; 1 if there is no such graph.
    positions_per_decode: (
        int  # Positions that a row of the narrow graph writes: more than 1 if it is fused.
    )
    verifies_one_row: bool
    is_ring: bool  # The cache wraps around, so that any write destroys an older position.

    def prefill(self, row: Row) -> Output: ...

    def decode(self, rows: Sequence[Row], ids: Ints, starts: Ints) -> Output:
        """``ids`` is [slots, 1 or width] and ``starts`` [slots]; only ``rows`` matter."""

    def set_adapter(self, index: int, path: str | None) -> None: ...

    def clear_cache(self) -> None: ...

    def close(self) -> None: ...


def take(output: Output, index: int, row: Row) -> Result:
    """What ``row`` wants of a call that ran all of its tokens as batch row ``index``."""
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
    """The same of a prefill, which returns its last position alone."""
    result = take(output, 0, replace(row, tokens=row.tokens[-1:]))
    result.tapped = [each[: len(row.tokens)] for each in output.tapped(0)]
    return result


def join(parts: list[Result]) -> Result:
    if len(parts) == 1:
        return parts[0]
    logits = [part.logits for part in parts if part.logits is not None]
    tokens = [token for part in parts for token in part.tokens]
    tapped = [np.concatenate(each) for each in zip(*(part.tapped for part in parts), strict=True)]
    joined = np.concatenate(logits) if logits else None
    return Result(tokens, joined, parts[-1].logprobs, tapped, all(each.is_finite for each in parts))


def split(row: Row, count: int) -> tuple[Row, Row | None]:
    """The row's first ``count`` tokens, and the rest if there are any."""
    if len(row.tokens) <= count:
        return row, None
    outputs = row.outputs if row.outputs.every_position else Outputs.NOTHING
    return (
        replace(row, tokens=row.tokens[:count], outputs=outputs, mode=Mode.PLAIN),
        replace(row, start=row.start + count, tokens=row.tokens[count:], prefix=()),
    )


class FixedBatchDevice:
    def __init__(self, graphs: Graphs) -> None:
        self.capabilities = graphs.capabilities
        self.graph_counts = graphs.graph_counts
        self._graphs = graphs
        self._ends = np.ones(graphs.slots, np.int32)  # Position 0 would mean a prefill.
        # For a ring cache: each slot's tokens, and the slots that no idle write has damaged.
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
                # A prefill gives its last position alone, so the others are forced through.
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
        """Run rows of any length past position 0, in as few calls as the graphs allow."""
        graphs = self._graphs
        while rows:
            long = [row for row in rows if len(row.tokens) > 1]
            width = graphs.verify_width if long else 1
            if width == 1:
                now = rows
            elif graphs.verifies_one_row:
                now = long[:1]
            else:
                now = [row for row in rows if len(row.tokens) > 1 or not _draws(row)]
            # The wide graph is greedy, so a token to draw from waits for the narrow one.
            pieces = [split(row, min(width, max(len(row.tokens) - _draws(row), 1))) for row in now]
            output = self._decode([head for head, _ in pieces], width)
            for head, _ in pieces:
                index = 0 if width > 1 and graphs.verifies_one_row else head.slot
                parts[head.slot].append(take(output, index, head))
            served = {row.slot for row in now}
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
        # A slot too full for this is finished, so its last positions are free to overwrite.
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
        """In a ring there is nowhere harmless to write: prefill again what was overwritten."""
        for row in rows:
            history = self._history[row.slot]
            if row.slot not in self._intact or len(history) != row.start:
                again = replace(row, start=0, tokens=history[: row.start], outputs=Outputs.NOTHING)
                self._prefill(again)
            self._history[row.slot] += row.tokens
        self._intact = {row.slot for row in rows}


def _draws(row: Row) -> bool:
    return row.outputs.tokens and not row.outputs.every_position and row.sampling != GREEDY
