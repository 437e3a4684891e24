"""The inputs and outputs of a decoder's graphs, by name.

In the shapes below, B is the batch size and T the number of new tokens in each row.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def by_name(module: torch.nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Names a module's inputs as its ``forward`` does. Every graph is called by those names."""
    return dict(inspect.signature(module.forward).bind(*inputs).arguments)


class DecoderInputs(NamedTuple):
    """The inputs' names and shapes tell the compiled graphs apart."""

    input_ids: Tensor  # [B, T]
    positions: Tensor  # [B, T]
    adapters: Tensor  # [B]: each row's index in the table of LoRA adapters, or 0 for none.
    logits_indices: Tensor  # [B, 1 or T]: the positions whose logits are wanted.
    # The attention backend makes and reads these.
    slot_mapping: Tensor  # [B, T]: each token's place in the cache, as block * size + offset.
    block_table: Tensor  # [B, blocks]: the blocks that each row attends to.
    # A graph has the others only if it needs them.
    sampling_params: Tensor | None = None  # The exact sampler's, as in sampling/graph_format.py.
    state_indices: Tensor | None = None  # [B]: the slot that has each row's recurrent states.
    query_lens: Tensor | None = None  # [B]: each row's real tokens, for recurrent layers.
    inputs_embeds: Tensor | None = None  # [B, T, features]: vectors in place of some tokens.
    mm_positions: Tensor | None = None  # [B, T, 6], as in interface.Embedded.
    hidden_states: Tensor | None = None  # [B, T, features], from a pipeline's previous stage.

    @classmethod
    def of_prompt(cls, length: int) -> DecoderInputs:
        """Returns inputs for some prompt of that length, in a cache of one block and one slot."""
        at, zero = torch.arange(length)[None], torch.zeros(1, dtype=torch.long)
        return cls(at + 1, at, zero, at, at, zero[None], None, zero, zero + length)

    def by_name(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._asdict().items() if each is not None}


class DecoderOutputs(NamedTuple):
    # [B, 1 or T, vocabulary] for each core. With the exact sampler, it may have only its share.
    logits: Sequence[Tensor]
    summary: Tensor | None  # The exact sampler's summary, if the graph has that sampler.
    taps: Sequence[Tensor]  # [B, T, features] for each of the spec's taps.

    @classmethod
    def of(cls, by_output: Sequence[Sequence[Tensor]], has_summary: bool) -> DecoderOutputs:
        """Names the outputs of a graph, which come as a list with each core's tensor."""
        logits, *others = by_output
        summary = others.pop(0)[0] if has_summary else None
        return cls(logits, summary, [each[0] for each in others])
