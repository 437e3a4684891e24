"""Keeps the recurrent layers' states between calls, and takes snapshots of them.

A state cannot go back, so a decode does not fold its tokens into the stored state. It stores them
beside it as pending, and the next call applies only those before its own start. That takes back a
rejected draft or a wrong guess, for about 1% of a state's memory for each token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_neuron.device.interface import SAVES_PER_CALL, Row
from vllm_neuron.device.spec import NO_SNAPSHOTS, GraphSpec
from vllm_neuron.frameworks.protocol import OwnFallback
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.attention.layout import STATE_POSITIONS
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs

FALLBACK = OwnFallback(
    NO_SNAPSHOTS,
    "The recurrent layers cannot resume after a cached prefix, so every prompt is computed whole.",
    lambda spec: bool(spec.snapshots),
    changes="cache",
)


class StateRows:
    """Numbers the rows of the states' buffers: those of the slots, the snapshots, and a spare."""

    def __init__(self, spec: GraphSpec) -> None:
        self._per_slot = spec.states_per_slot
        self._first_snapshot = spec.slots * spec.states_per_slot
        self._spare = self._first_snapshot + spec.snapshots
        self._is_cpu, self._has_snapshots = spec.cpu, bool(spec.snapshots)

    def __len__(self) -> int:
        return self._spare + 1

    def read_by(self, row: Row) -> int:
        if row.restores is not None:
            return self.of_snapshot(row.restores)
        return row.slot * self._per_slot + row.start % self._per_slot

    def written_by(self, row: Row) -> int:
        return row.slot * self._per_slot + row.end % self._per_slot

    def of_snapshot(self, snapshot: int) -> int:
        return self._first_snapshot + snapshot

    def inputs(self, rows: Sequence[Row], batch: int) -> dict[str, Tensor]:
        """Returns the inputs for recurrent layers. Padding reads and writes the spare row."""
        padding = batch - len(rows)
        indices = [(self.read_by(row), self.written_by(row)) for row in rows]
        lists: dict[str, Sequence[object]] = {
            "state_indices": indices + [(self._spare, self._spare)] * padding,
            "query_lens": [len(row.tokens) for row in rows] + [0] * padding,
        }
        saves = [
            (index, position - row.start, self.of_snapshot(snapshot))
            for index, row in enumerate(rows)
            for position, snapshot in row.saves
        ]
        if self._has_snapshots and not self._is_cpu:
            saves += [(0, 0, self._spare)] * (SAVES_PER_CALL - len(saves))
        lists |= {"snapshots": saves} if saves else {}
        return {name: torch.tensor(each, dtype=torch.int32) for name, each in lists.items()}


class Selection(NamedTuple):
    """Some of the batch's rows, each after a number of its tokens."""

    rows: Tensor | None  # None means all, in order.
    counts: Tensor

    def of(self, by_row: Tensor) -> Tensor:
        return by_row if self.rows is None else by_row.index_select(0, self.rows)


class RecurrentStates:
    """Reads and writes the states in one forward call."""

    def __init__(self, cache: KVCache, inputs: DecoderInputs) -> None:
        assert inputs.state_indices is not None and inputs.query_lens is not None
        self._cache, self.query_lens = cache, inputs.query_lens
        self._read, self._written = inputs.state_indices.long().unbind(1)
        start = inputs.positions[:, :1].int()
        self._is_resumed = start[:, 0] > 0
        # Whether the call's tokens become pending. Otherwise they are folded in at once.
        self.defers = inputs.positions.shape[1] <= cache.layout.pending_tokens
        # The points at which a state with no pending tokens is stored.
        self.folded = [] if self.defers else [Selection(None, inputs.query_lens)]
        if inputs.snapshots is not None:
            rows, counts, snapshots = inputs.snapshots.unbind(1)
            self.folded.append(Selection(rows.long(), counts))
            self._written = torch.cat([self._written.int(), snapshots]).long()
        # How many of each row's pending tokens it keeps.
        self.accepted = (start - self._resumed(cache.read_state(STATE_POSITIONS, self._read)))[:, 0]
        reached = [each.of(start) + each.counts[:, None].int() for each in self.folded]
        self._write(STATE_POSITIONS, [start, *reached] if self.defers else reached)

    def read(self, index: int, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
        """Returns what a layer has stored for each row, as layout.placed_state describes it."""
        names = self._cache.state_buffers(index, shape, dtype)
        return [self._resumed(self._cache.read_state(name, self._read)) for name in names]

    def write(self, index: int, *by_buffer: Sequence[Tensor]) -> None:
        """Takes, for each buffer, the batch's rows if it ``defers``, and then the ``folded``."""
        placements = self._cache.layout.layers[index].placements
        for placement, parts in zip(placements, by_buffer, strict=True):
            self._write(placement.buffer, parts)

    def _resumed(self, stored: Tensor) -> Tensor:
        """A new sequence gets zeros. A product would keep a stale NaN."""
        return torch.where(self._is_resumed.reshape(-1, *[1] * (stored.dim() - 1)), stored, 0)

    def _write(self, name: str, parts: Sequence[Tensor]) -> None:
        joined = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
        self._cache.write_state(name, self._written, joined)
