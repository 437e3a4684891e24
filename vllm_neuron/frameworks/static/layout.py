"""Lays out the cache in blocks, and chooses the shapes for which graphs are built."""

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

# A slot cache is stored in blocks too, of this many positions.
SLOT_BLOCK = 16
# Longer prompts run in pieces, which bounds the activations and the number of graphs.
_LONGEST_PREFILL = 512
_TILE, _CPU_STEP = 128, 4
# On a CPU, reading the weights for one more call takes as long as computing this many positions.
_CALL_COST = 24


class Graph(NamedTuple):
    """The kind and the input shape of one graph."""

    kind: str  # "decode", "verify", "prefill" or "score"
    batch: int
    # The number of tokens in each row.
    width: int
    span: int  # The number of cache positions that each row attends to.

    @property
    def picks(self) -> int:
        """The number of positions in each row that the graph returns logits for."""
        return 1 if self.kind == "prefill" else self.width

    @property
    def tag(self) -> str:
        return f"{self.kind}_{self.batch}x{self.width}_{self.span}"


class Layout:
    """Chooses the graph for some Rows, and builds its inputs.

    In a slot cache, each slot owns a run of consecutive blocks. In CPU mode nothing is compiled and
    another shape costs nothing, so the buckets are finer.
    """

    def __init__(self, spec: Spec) -> None:
        self.block = spec.paging.block_size if spec.paging else SLOT_BLOCK
        slot_length = round_up(spec.max_len, self.block)
        self._per_slot = 0 if spec.paging else slot_length // self.block
        # The index of one extra block, to which padding is written.
        self.scratch = spec.paging.num_blocks if spec.paging else spec.slots * self._per_slot
        # The most tokens that a Row may have in a decode: its own token and the drafts.
        self.verify_width = spec.lookahead + 1
        self._is_cpu = spec.cpu
        longest = min(_LONGEST_PREFILL, slot_length)
        if spec.cpu:
            self._batches = list(range(1, spec.slots + 1))
            widths = covering(range(_CPU_STEP, longest, _CPU_STEP), longest)
            decode_spans = prefill_spans = list(range(self.block, slot_length, self.block))
        else:
            self._batches, widths = [spec.slots], ladder(_TILE, longest, 4)
            decode_spans, prefill_spans = ladder(_TILE, slot_length), ladder(_TILE, slot_length, 4)
        self.widths = sorted(spec.prefill_buckets or widths)
        self.scoring_widths = (
            self.widths if spec.cpu else [spec.scoring_width or min(_TILE, slot_length)]
        )
        self._decode_spans, self._prefill_spans = (
            covering([round_up(span, self.block) for span in spans], slot_length)
            for spans in (spec.decode_buckets or decode_spans, prefill_spans)
        )

    def decode(self, rows: Sequence[Row]) -> Graph:
        """Returns the smallest graph that decodes or verifies all of ``rows`` in one call."""
        width = self.verify_width if any(len(row.tokens) > 1 for row in rows) else 1
        span = fit(self._decode_spans, max(row.end for row in rows))
        return Graph(
            "verify" if width > 1 else "decode", fit(self._batches, len(rows)), width, span
        )

    def prefill(self, count: int, end: int, scores: bool) -> Graph:
        """Returns the smallest graph for ``count`` tokens that end at position ``end``.

        If ``scores`` is set, the graph returns the logits of every position.
        """
        width = fit(self.scoring_widths if scores else self.widths, count)
        return Graph("score" if scores else "prefill", 1, width, fit(self._prefill_spans, end))

    def shares_a_prefill(self, rows: Sequence[Row]) -> bool:
        """Whether to prefill these Rows in one call. Compiled prefill graphs take only one row."""
        counts = [len(row.tokens) for row in rows]
        if not self._is_cpu or max(counts) > self.widths[-1]:
            return False
        positions = len(rows) * fit(self.widths, max(counts))
        padding = positions - sum(counts)
        return positions <= _LONGEST_PREFILL and padding <= _CALL_COST * (len(rows) - 1)

    def graphs(self) -> list[Graph]:
        """Lists every graph that ``decode`` and ``prefill`` can return.

        If two graphs have inputs of the same shapes, only the first is listed, and it serves for
        both.
        """
        all_graphs = [
            Graph(kind, batch, width, span)
            for kind, width in {"decode": 1, "verify": self.verify_width}.items()
            for batch in self._batches
            for span in self._decode_spans
        ]
        for scores, widths in (False, self.widths), (True, self.scoring_widths):
            for fewest in 1, *(width + 1 for width in widths[:-1]):
                all_graphs += [
                    self.prefill(fewest, span, scores)
                    for span in self._prefill_spans
                    if span >= fewest
                ]
        return list({(*each[1:], each.picks): each for each in reversed(all_graphs)}.values())[::-1]

    def examples(self) -> dict[str, tuple[Tensor, ...]]:
        return {graph.tag: tuple(self.inputs(graph, [])) for graph in self.graphs()}

    def inputs(self, graph: Graph, rows: Sequence[Row]) -> DecoderInputs:
        """Returns the graph's inputs. Padding has position 0 and writes to the scratch block."""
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
