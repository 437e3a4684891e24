"""Estimates what loaded graphs take on a core, beside the tensors.

The runtime keeps a fixed part, each graph's code and spill rings, and one scratchpad that is as
large as any graph needs. The figures are from foxl-ai/kiln (docs/neuron-notes.md at fc21e10,
"Compile farm"), which measured a mixture of experts with 45 layers on Trn1, with compiler 2.27. How
they scale to other models is our estimate.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vllm_neuron.frameworks.runtime import mask_graphs
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket

LOAD_LIMIT = int(15.9 * 2**30)  # A load failed when the core's total reached this.
RUNTIME_BYTES = int(0.13 * 2**30)
_INSTRUCTION_BYTES = 64
# One layer's instructions: a fixed number, and so many for each token of a call. A layer with
# experts took 2 MiB of code in a decode, and about 3 and 5 MiB in prefills of 256 and 512 tokens. A
# dense layer took 32,000 instructions for 512 tokens. Its decode was not measured; we take half.
_WITH_EXPERTS, _DENSE = (32_000, 100), (16_000, 32)
MOST_INSTRUCTIONS = 5_000_000  # The compiler refuses a graph with more.
# One instruction multiplies a tile of this many cached values by at most this many queries. We take
# it that the tile's gather and its share of the softmax need two more.
_TILE_VALUES, _TILE_QUERIES, _TILE_INSTRUCTIONS = 128 * 128, 512, 3
_RINGS_PER_CODE = 0.25  # The spill rings took from 3% to 39% as much as the code.
# The largest scratchpad was 0.31, 0.5 and 1 GiB for prefills of 256, 512 and 1,024 tokens. We take
# the least of those, and add one layer's activations.
_LEAST_SCRATCHPAD = int(0.3 * 2**30)
# Past these, attention is taken to work in tiles, as ours and the libraries' kernels do.
_MOST_QUERIES, _MOST_KEYS = 2048, 8192
_LAYER = re.compile(r"\.\d+\.")


class CacheRead(NamedTuple):
    """How one attention layer of the static graphs reads its cache."""

    key_heads: int  # On one core.
    head_values: int  # Of one head's key and value together.
    window: int  # The most positions that a token sees, or 0 if it sees all.
    sharers: int  # The cores that divide its positions. A prefill gathers them all.

    def values(self, graph: Bucket) -> int:
        """Returns how many cached values a core attends to in one call."""
        seen = min(graph.context_len, self.window + graph.width if self.window else math.inf)
        sharers = self.sharers if graph.kind in ("decode", "verify", "draft") else 1
        return graph.batch * int(seen) * self.key_heads * self.head_values // sharers


@dataclass(frozen=True)
class Layers:
    """The sizes of a model's layers that decide how large its graphs are. Widths are one core's."""

    dense: int
    with_experts: int
    heads: int
    width: int  # The values that a token has at once in a layer, apart from its experts.
    experts_width: int  # The outputs of the first projections of all of a layer's experts.
    reads: tuple[CacheRead, ...] = ()  # They are known only for the static graphs.

    @classmethod
    def of(cls, parameters: Iterable[tuple[str, Any]], hidden: int, heads: int, tp: int) -> Layers:
        """``parameters`` are those that the cores hold together, by name."""
        experts, widest = Counter[str](), 0
        for name, tensor in parameters:
            if number := _LAYER.search(name):
                is_stacked = tensor.dim() == 3 and "conv" not in name
                is_expert = is_stacked or ".experts." in name
                experts[name[: number.end()]] += tensor.numel() * is_expert
                widest = max(widest, 0 if is_expert else max(tensor.shape, default=0))
        with_experts = sum(map(bool, experts.values()))
        return cls(
            dense=len(experts) - with_experts,
            with_experts=with_experts,
            heads=-(-heads // tp),
            width=2 * hidden + 2 * widest // tp,
            # The gate and up projections are two of an expert's three matrices.
            experts_width=2 * max(experts.values(), default=0) // (3 * hidden * tp),
        )

    def instructions(self, graph: Bucket) -> int:
        tokens = graph.batch * graph.width
        if graph.kind == mask_graphs.KIND:  # It has no layer. We take its sampler for a dense one.
            return _DENSE[0] + _DENSE[1] * tokens
        if graph.kind == "draft":  # It runs the head's one layer for each draft, on the last cache.
            has_experts = int(self.with_experts > 0)
            head = replace(
                self, dense=1 - has_experts, with_experts=has_experts, reads=self.reads[-1:]
            )
            return graph.width * head.instructions(graph._replace(kind="decode", width=1))
        kinds = (self.dense, _DENSE), (self.with_experts, _WITH_EXPERTS)
        instructions = sum(count * (fixed + each * tokens) for count, (fixed, each) in kinds)
        for read in self.reads:
            passes = math.ceil(graph.width * self.heads / read.key_heads / _TILE_QUERIES)
            instructions += read.values(graph) // _TILE_VALUES * passes * _TILE_INSTRUCTIONS
        return instructions

    def code_bytes(self, graph: Bucket) -> int:
        """Returns the bytes of a graph's code and spill rings."""
        code = min(self.instructions(graph), MOST_INSTRUCTIONS) * _INSTRUCTION_BYTES
        return int(code * (1 + _RINGS_PER_CODE))

    def scratchpad_bytes(
        self, graph: Bucket, itemsize: int, gathered_per_token: int, expert_tokens: int
    ) -> int:
        """Returns the scratchpad that a graph needs.

        It holds the cache that one layer gathers. Without ``reads``, that is an even share of
        ``gathered_per_token`` bytes for each position. Each layer runs ``expert_tokens`` tokens
        through every expert.
        """
        values = graph.batch * graph.width * self.width + expert_tokens * self.experts_width
        keys = min(max(graph.context_len, graph.width), _MOST_KEYS)
        scores = graph.batch * self.heads * min(graph.width, _MOST_QUERIES) * keys * 4
        gathered = graph.batch * graph.context_len * gathered_per_token
        gathered //= max(self.dense + self.with_experts, 1)
        if self.reads:  # The static graphs also make one mask for the whole context, in float32.
            mask = graph.batch * graph.width * graph.context_len * 4
            gathered = mask + max(each.values(graph) for each in self.reads) * itemsize
        return _LEAST_SCRATCHPAD + values * itemsize + scores + gathered
