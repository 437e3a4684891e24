"""The cache's blocks, and the shapes that graphs exist for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.device.buckets import covering, fit, ladder, round_up
from vllm_neuron.device.interface import Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.static.signature import DecoderInputs
from vllm_neuron.sampling.types import ExactSampling

SLOT_BLOCK = 16
# Longer prompts run in pieces, which bounds the activations and the number of graphs.
_LONGEST_PREFILL = 512
_TILE, _CPU_STEP = 128, 4
_WORTH_OF_A_CALL = 24  # On a CPU, reading the weights takes as long as this many positions.


class Graph(NamedTuple):
    kind: str  # "decode", "verify", "prefill" or "score"
    batch: int
    width: int
    span: int  # Positions of the cache that it attends to.

    @property
    def picks(self) -> int:
        """The positions of a row that it gives logits for."""
        return 1 if self.kind == "prefill" else self.width

    @property
    def tag(self) -> str:
        return f"{self.kind}_{self.batch}x{self.width}_{self.span}"


class Layout:
    """A slot's cache line is a run of blocks. On a CPU shapes are free, so buckets are finer."""

    def __init__(self, spec: Spec) -> None:
        self.block = spec.paging.block_size if spec.paging else SLOT_BLOCK
        line = round_up(spec.max_len, self.block)
        self._per_slot = 0 if spec.paging else line // self.block
        self.scratch = spec.paging.num_blocks if spec.paging else spec.slots * self._per_slot
        self.wide = spec.lookahead + 1
        self._is_cpu = spec.cpu
        longest = min(_LONGEST_PREFILL, line)
        if spec.cpu:
            self._batches = list(range(1, spec.slots + 1))
            widths = covering(range(_CPU_STEP, longest, _CPU_STEP), longest)
            decode_spans = prefill_spans = list(range(self.block, line, self.block))
        else:
            self._batches, widths = [spec.slots], ladder(_TILE, longest, 4)
            decode_spans, prefill_spans = ladder(_TILE, line), ladder(_TILE, line, 4)
        self.widths = sorted(spec.prefill_buckets or widths)
        self.scoring_widths = self.widths if spec.cpu else [spec.scoring_width or min(_TILE, line)]
        self._decode_spans, self._prefill_spans = (
            covering([round_up(span, self.block) for span in spans], line)
            for spans in (spec.decode_buckets or decode_spans, prefill_spans)
        )

    def decode(self, rows: Sequence[Row]) -> Graph:
        width = self.wide if any(len(row.tokens) > 1 for row in rows) else 1
        span = fit(self._decode_spans, max(row.end for row in rows))
        return Graph(
            "verify" if width > 1 else "decode", fit(self._batches, len(rows)), width, span
        )

    def prefill(self, count: int, end: int, scores: bool) -> Graph:
        width = fit(self.scoring_widths if scores else self.widths, count)
        return Graph("score" if scores else "prefill", 1, width, fit(self._prefill_spans, end))

    def shares_a_prefill(self, rows: Sequence[Row]) -> bool:
        """Whether to run them in one call. A device has prefill graphs for one row alone."""
        counts = [len(row.tokens) for row in rows]
        if not self._is_cpu or max(counts) > self.widths[-1]:
            return False
        positions = len(rows) * fit(self.widths, max(counts))
        padding = positions - sum(counts)
        return positions <= _LONGEST_PREFILL and padding <= _WORTH_OF_A_CALL * (len(rows) - 1)

    def graphs(self) -> list[Graph]:
        """All that decode and prefill can return. Of two with the same inputs, one serves."""
        found = [
            Graph(kind, batch, width, span)
            for kind, width in {"decode": 1, "verify": self.wide}.items()
            for batch in self._batches
            for span in self._decode_spans
        ]
        for scores, widths in (False, self.widths), (True, self.scoring_widths):
            for fewest in 1, *(width + 1 for width in widths[:-1]):
                found += [
                    self.prefill(fewest, span, scores)
                    for span in self._prefill_spans
                    if span >= fewest
                ]
        return list({(*each[1:], each.picks): each for each in reversed(found)}.values())[::-1]

    def examples(self) -> dict[str, tuple[Tensor, ...]]:
        return {graph.tag: tuple(self.inputs(graph, [])) for graph in self.graphs()}

    def inputs(self, graph: Graph, rows: Sequence[Row]) -> DecoderInputs:
        """Padding sits at position 0 and writes to the scratch block."""
        _, batch, width, span = graph
        ids, positions = np.zeros((2, batch, width), np.int32)
        adapters, picks = np.zeros(batch, np.int32), np.zeros((batch, graph.picks), np.int32)
        writes = np.full((batch, width), self.scratch * self.block, np.int32)
        table = np.full((batch, span // self.block), self.scratch, np.int32)
        noise = np.tile(np.array([1, 0], np.float32), (batch, 1))
        for index, row in enumerate(rows):
            count, used = len(row.tokens), -(-row.end // self.block)
            places = np.arange(row.start, row.end)
            ids[index, :count], positions[index, :count] = row.tokens, places
            table[index, :used] = self._blocks(row)[:used]
            blocks, offsets = np.divmod(places, self.block)
            writes[index, :count] = table[index, blocks] * self.block + offsets
            adapters[index] = 0 if row.adapter is None else row.adapter + 1
            picks[index] = count - 1
            if isinstance(row.sampling, ExactSampling):
                noise[index] = row.sampling.temperature or 1, row.sampling.uniform
        arrays = ids, positions, writes, table, adapters, picks, noise
        return DecoderInputs(*map(torch.from_numpy, arrays))

    def _blocks(self, row: Row) -> Sequence[int]:
        first = row.slot * self._per_slot
        return range(first, first + self._per_slot) if self._per_slot else row.blocks
