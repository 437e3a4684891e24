"""Chooses the shapes for which a decoder's graphs are built."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import NamedTuple

from vllm_neuron.device.buckets import covering, fit, geometric_buckets, round_up
from vllm_neuron.device.interface import Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.runtime import mask_graphs
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.graph import decode_buckets
from vllm_neuron.frameworks.static.graph.attention import choice, cross
from vllm_neuron.frameworks.static.graph.attention.metadata import MetadataBuilder
from vllm_neuron.frameworks.static.graph.decode_buckets import TILE
from vllm_neuron.frameworks.static.graph.layer_caches import block_size, cache_layout
from vllm_neuron.towers.registry import served_tower

# Longer prompts run in chunks, which bounds the activations and the number of graphs.
_LONGEST_PREFILL = 512
_CPU_STEP = 4
# On a CPU, reading the weights for one more call takes as long as computing this many positions.
_CALL_COST = 24
_LONG_CONTEXT = 16384
_PACKED_PROMPTS = 4  # A compiled graph takes up to this many short prompts in one call.


class Graph(NamedTuple):
    """The kind and the input shape of one graph."""

    # "decode", "verify", "prefill", "score", "draft", "sample" for the sampler alone, or "cross"
    # for the keys and values of cross-attention.
    kind: str
    batch: int
    # The number of tokens in each row, or of the drafts that it gets.
    width: int
    # The number of cache positions that each row attends to. With the paged attention backend it is
    # their average, since the rows share one list of pages.
    context_len: int

    @property
    def is_decode(self) -> bool:
        return self.kind in ("decode", "verify")

    @property
    def logits_per_row(self) -> int:
        """The number of positions in each row that the graph returns logits for."""
        return 1 if self.kind in ("prefill", "draft") else self.width

    @property
    def tag(self) -> str:
        return f"{self.kind}_{self.batch}x{self.width}_{self.context_len}"


class GraphShapes:
    """Chooses the graph for some Rows.

    In CPU mode nothing is compiled and another shape costs nothing, so the buckets are finer.
    """

    def __init__(self, spec: GraphSpec) -> None:
        self.block = block_size(spec)
        slot_length = round_up(spec.max_len, self.block)
        # The most tokens that a Row may have in a decode: its own token and the drafts.
        self.verify_width = spec.lookahead + 1
        self._is_cpu = spec.cpu
        self._has_head, self.is_paged = spec.is_last_stage, choice.decodes_over_pages(spec)
        self._layout = cache_layout(spec)
        self._metadata = MetadataBuilder(self._layout, scratch_block(spec))
        self._draft_context_lens = {}
        if spec.draft_head:
            self._draft_context_lens = decode_buckets.drafting(spec, self._layout)
        self._samplers = mask_graphs.buckets(spec) if support.has_exact_sampler(spec) else []

        def context_lens(sizes: Sequence[int]) -> list[int]:
            return covering([round_up(size, self.block) for size in sizes], slot_length)

        # An image whose tokens attend to each other must lie in one call.
        longest = min(max(_LONGEST_PREFILL, served_tower(spec).bidirectional_tokens), slot_length)
        positions = spec.model.encoder_positions
        self.crosses = [Graph(cross.KIND, 1, positions, 0)] if positions else []
        # The context lengths of the decode graphs, by their batch size.
        self._decode_context_lens: dict[int, list[int]]
        self._packed: Graph | None = None
        self._gathering: set[int] = set()  # The batch sizes that gather their experts.
        if spec.cpu:
            widths = covering(range(_CPU_STEP, longest, _CPU_STEP), longest)
            self.widths = self.scoring_widths = sorted(spec.prefill_buckets or widths)
            every = context_lens(range(1, slot_length, self.block))
            self._prefill_context_lens = self._scoring_context_lens = every
            every = context_lens(spec.decode_buckets or every)
            self._decode_context_lens = dict.fromkeys(range(1, spec.slots + 1), every)
            return

        def sizes(smallest: int, largest: int, factor: int = 2) -> list[int]:
            return [largest] if spec.few_buckets else geometric_buckets(smallest, largest, factor)

        self.widths = sorted(set(map(_in_tiles, spec.prefill_buckets or sizes(TILE, longest, 4))))
        self.scoring_widths = [_in_tiles(spec.scoring_width or min(TILE, slot_length))]
        # The graphs of a long context take much of a core's memory, and its shortest saves little.
        shortest = TILE if slot_length <= _LONG_CONTEXT else _LONGEST_PREFILL
        self._prefill_context_lens = context_lens(sizes(shortest, slot_length, 4))
        self._scoring_context_lens = self._prefill_context_lens[::-2][::-1]
        width, batch = self.widths[0], min(spec.slots, _PACKED_PROMPTS)
        if spec.prefill_buckets:  # No graph may be larger than the longest that was chosen.
            batch = min(batch, self.widths[-1] // width)
        if batch > 1 and width <= TILE < slot_length and not spec.few_buckets:
            self._packed = Graph("prefill", batch, width, round_up(width, self.block))
        if self.is_paged:
            row = min(spec.max_len, self._metadata.longest_read(self.verify_width) or spec.max_len)
            self._decode_context_lens = decode_buckets.paged(spec, self._layout, row)
            smaller = list(self._decode_context_lens)[:-1]
            self._gathering = {at for at in smaller if decode_buckets.gathers_experts(spec, at)}
        else:
            self._decode_context_lens = decode_buckets.dense(spec, self.block)

    def decodes(self, rows: Sequence[Row]) -> list[tuple[Graph, Sequence[Row]]]:
        """Returns the calls that decode or verify these Rows, each with its cheapest graph.

        It is one call, unless their pages outgrow the longest list.
        """
        width = self.verify_width if any(len(row.tokens) > 1 for row in rows) else 1
        kind, by_batch = "verify" if width > 1 else "decode", self._decode_context_lens
        if not self.is_paged:
            batch = fit(list(by_batch), len(rows))
            context_len = fit(by_batch[batch], self.context_len(rows, batch))
            return [(Graph(kind, batch, width, context_len), rows)]
        holding = [
            Graph(kind, batch, width, fit(lens, needed))
            for batch, lens in by_batch.items()
            if batch >= len(rows) and (needed := self.context_len(rows, batch)) <= lens[-1]
        ]
        if holding:
            return [(min(holding, key=self._read_bytes), rows)]
        by_length = sorted(rows, key=lambda row: row.end)
        return self.decodes(by_length[::2]) + self.decodes(by_length[1::2])

    def drafts(self, rows: Sequence[Row]) -> list[tuple[Graph, Sequence[Row]]]:
        """Returns the calls in which the draft head continues these Rows."""
        for batch, lens in self._draft_context_lens.items():
            needed = self._average_length(rows, batch)
            if batch >= len(rows) and needed <= lens[-1]:
                return [(Graph("draft", batch, self.verify_width - 1, fit(lens, needed)), rows)]
        by_length = sorted(rows, key=lambda row: row.end)
        return self.drafts(by_length[::2]) + self.drafts(by_length[1::2])

    def drafters(self) -> list[Graph]:
        return [
            Graph("draft", batch, self.verify_width - 1, context_len)
            for batch, context_lens in self._draft_context_lens.items()
            for context_len in context_lens
        ]

    def context_len(self, rows: Sequence[Row], batch: int) -> int:
        """Returns the shortest context_len with which a decode of that batch holds these Rows."""
        if not self.is_paged:
            return max(row.end for row in rows)
        return self._average_length(rows, batch)

    def _average_length(self, rows: Sequence[Row], batch: int) -> int:
        """Returns each row's share of a list of these Rows' pages, in positions."""
        pages = sum(self._metadata.pages_of(row.start, row.end) for row in rows)
        return -(-pages // batch) * self._layout.page_size

    def prefill(self, count: int, end: int, scores: bool) -> Graph:
        """Returns the smallest graph for ``count`` tokens that end at position ``end``.

        If ``scores`` is set, the graph returns the logits of every position.
        """
        if scores:
            return Graph(
                "score", 1, fit(self.scoring_widths, count), fit(self._scoring_context_lens, end)
            )
        context_lens = self._prefill_context_lens
        # Rounding to blocks may let the shortest context hold more than a tile. That is no reason
        # to build a wide graph for it.
        if count > TILE and not self._is_cpu:
            end = min(max(end, round_up(TILE, self.block) + 1), context_lens[-1])
        return Graph("prefill", 1, fit(self.widths, count), fit(context_lens, end))

    def shared_prefill(self, rows: Sequence[Row], scores: bool) -> Graph | None:
        """Returns a graph that prefills all these Rows in one call, if that is worth it."""
        counts, end = [len(row.tokens) for row in rows], max(row.end for row in rows)
        if packed := self._packed:
            return (
                packed if not scores and len(rows) <= packed.batch and end <= packed.width else None
            )
        if not self._is_cpu or max(counts) > self.widths[-1]:
            return None
        positions = len(rows) * fit(self.widths, max(counts))
        if positions > _LONGEST_PREFILL or positions - sum(counts) > _CALL_COST * (len(rows) - 1):
            return None
        return self.prefill(max(counts), end, scores)._replace(batch=len(rows))

    def samplers(self) -> list[Graph]:
        return [Graph(*each) for each in self._samplers]

    def graphs(self) -> list[Graph]:
        """Lists every graph that runs the target, beginning with a full decode.

        If two graphs have inputs of the same shapes, only the first is listed, and it serves for
        both.
        """
        all_graphs = [
            Graph(kind, batch, width, context_len)
            for kind, width in {"decode": 1, "verify": self.verify_width}.items()
            for batch, context_lens in reversed(self._decode_context_lens.items())
            for context_len in context_lens
        ]
        for scores, widths, context_lens in (
            (False, self.widths, self._prefill_context_lens),
            (True, self.scoring_widths, self._scoring_context_lens if self._has_head else []),
        ):
            for fewest in 1, *(width + 1 for width in widths[:-1]):
                all_graphs += [
                    self.prefill(fewest, context_len, scores)
                    for context_len in context_lens
                    if context_len >= fewest
                ]
        all_graphs += [self._packed] if self._packed else []
        by_shapes: dict[tuple[int, ...], Graph] = {}
        for graph in all_graphs:
            read = min(graph.context_len, self._metadata.longest_read(graph.width) or sys.maxsize)
            if has_pages := self.is_paged and graph.is_decode:
                read = round_up(read, self._layout.page_size)
            shape = graph.batch, graph.width, read, graph.logits_per_row, has_pages
            by_shapes.setdefault(shape, graph)
        return list(by_shapes.values())

    def _read_bytes(self, graph: Graph) -> tuple[int, ...]:
        """Orders graphs by what they read. Gathering fewer experts outweighs any cache."""
        row = graph.context_len * self._layout.bytes_per_token + 2 * self._layout.bytes_per_slot
        experts = graph.batch if graph.batch in self._gathering else sys.maxsize
        return experts, graph.batch * row, graph.batch


def blocks_per_slot(spec: GraphSpec) -> int:
    """In a slot cache, each slot owns a run of this many consecutive blocks."""
    return -(-spec.max_len // block_size(spec))


def scratch_block(spec: GraphSpec) -> int:
    """Returns the index of the cache's last block, to which padding is written."""
    return spec.paging.num_blocks if spec.paging else spec.slots * blocks_per_slot(spec)


def _in_tiles(width: int) -> int:
    """A core works on 128 tokens at a time, and is slow on a last tile that is partly full."""
    return round_up(width, TILE) if width > TILE else width
