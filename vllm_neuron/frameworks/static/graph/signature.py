"""The inputs and outputs of the static graphs, by name.

Stored builds take the inputs in this order, and tell their graphs apart by the inputs' shapes. So
a change here needs a new GRAPH_FORMAT in builds/key.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class DecoderInputs(NamedTuple):
    input_ids: Tensor  # [batch, width]
    positions: Tensor  # [batch, width]
    slot_mapping: (
        Tensor  # [batch, width]: each token's place in the cache, as block * size + offset.
    )
    block_table: Tensor  # [batch, blocks]: the blocks that each row attends to.
    adapters: Tensor  # [batch]: each row's LoRA adapter, or 0 for none.
    logits_indices: Tensor  # [batch, 1 or width]: the positions whose logits are wanted.
    # The exact sampler's settings, which sampling/graph_format.py describes. Graphs without that
    # sampler ignore it.
    sampling_params: Tensor
    # [batch, 2]: each row's slot and its number of real tokens. Only recurrent models use this.
    rows: Tensor | None = None
    # These two are for a model that takes images or prompt embeddings, as in interface.Embedded.
    # A pipeline's later stages take the first alone, with the hidden states in it.
    embeddings: Tensor | None = None  # [batch, width, features]
    mm_positions: Tensor | None = None  # [batch, width, 6]

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(each for each in self if each is not None)


class DecoderOutputs(NamedTuple):
    # [batch, picks, vocabulary] for each core. With the exact sampler, it may have only its share.
    logits: Sequence[Tensor]
    summary: Tensor | None  # The exact sampler's summary, if the graph has that sampler.
    taps: Sequence[Tensor]  # [batch, width, features] for each of the Spec's taps.

    @classmethod
    def of(cls, by_output: Sequence[Sequence[Tensor]], has_summary: bool) -> DecoderOutputs:
        """Names the outputs of a graph, which come as a list with each core's tensor."""
        logits, *others = by_output
        summary = others.pop(0)[0] if has_summary else None
        return cls(logits, summary, [each[0] for each in others])
