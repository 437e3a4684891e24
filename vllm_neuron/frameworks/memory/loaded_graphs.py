"""Estimates what loaded graphs take on a core, beside the tensors.

The runtime keeps a fixed part, each graph's code and spill rings, and one scratchpad that is as
large as any graph needs. The figures are from foxl-ai/kiln (docs/neuron-notes.md at fc21e10,
"Compile farm"), which measured a mixture of experts with 45 layers on Trn1, with compiler 2.27. How
they scale to other models is our estimate.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vllm_neuron.frameworks.runtime.bucket_choice import Bucket

LOAD_LIMIT = int(15.9 * 2**30)  # A load failed when the core's total reached this.
RUNTIME_BYTES = int(0.13 * 2**30)
_INSTRUCTION_BYTES = 64
# One layer's instructions: a fixed number, and so many for each token of a call. A layer with
# experts took 2 MiB of code in a decode, and about 3 and 5 MiB in prefills of 256 and 512 tokens. A
# dense layer took 32,000 instructions for 512 tokens. Its decode was not measured; we take half.
_WITH_EXPERTS, _DENSE = (32_000, 100), (16_000, 32)
_MOST_INSTRUCTIONS = 5_000_000  # The compiler refuses a graph with more.
_RINGS_PER_CODE = 0.25  # The spill rings took from 3% to 39% as much as the code.
# The largest scratchpad was 0.31, 0.5 and 1 GiB for prefills of 256, 512 and 1,024 tokens. We take
# the least of those, and add one layer's activations.
_LEAST_SCRATCHPAD = int(0.3 * 2**30)
# Past these, attention is taken to work in tiles, as ours and the libraries' kernels do.
_MOST_QUERIES, _MOST_KEYS = 2048, 8192
_LAYER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Layers:
    """The sizes of a model's layers that decide how large its graphs are. Widths are one core's."""

    dense: int
    with_experts: int
    heads: int
    width: int  # The values that a token has at once in a layer, apart from its experts.
    experts_width: int  # The outputs of the first projections of all of a layer's experts.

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

    def code_bytes(self, graph: Bucket) -> int:
        """Returns the bytes of a graph's code and spill rings."""
        tokens = graph.batch * graph.width
        kinds = (self.dense, _DENSE), (self.with_experts, _WITH_EXPERTS)
        instructions = sum(count * (fixed + each * tokens) for count, (fixed, each) in kinds)
        code = min(instructions, _MOST_INSTRUCTIONS) * _INSTRUCTION_BYTES
        return int(code * (1 + _RINGS_PER_CODE))

    def scratchpad_bytes(
        self, graph: Bucket, itemsize: int, gathered_per_token: int, expert_tokens: int
    ) -> int:
        """Returns the scratchpad that a graph needs.

        All layers together copy ``gathered_per_token`` bytes of each cached position that they
        attend to, and each runs ``expert_tokens`` tokens through every expert.
        """
        values = graph.batch * graph.width * self.width + expert_tokens * self.experts_width
        keys = min(max(graph.context_len, graph.width), _MOST_KEYS)
        scores = graph.batch * self.heads * min(graph.width, _MOST_QUERIES) * keys * 4
        gathered = graph.batch * graph.context_len * gathered_per_token
        layers = max(self.dense + self.with_experts, 1)
        return _LEAST_SCRATCHPAD + values * itemsize + scores + gathered // layers
