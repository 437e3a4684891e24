"""The inputs and outputs of a decoder's graphs, by name.

In the shapes below, B is the batch size and T the number of new tokens in each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class DecoderInputs(NamedTuple):
    """The inputs' names and shapes tell the compiled graphs apart."""

    input_ids: Tensor  # [B, T]
    positions: Tensor  # [B, T]
    adapters: Tensor  # [B]: each row's index in the table of LoRA adapters, or 0 for none.
    logits_indices: Tensor  # [B, 1 or T]: the positions whose logits are wanted.
    # attention/metadata.py makes the next six. The dense backend has a row of each table for each
    # row of the batch. The paged one has a row for each of P pages.
    slot_mapping: Tensor  # [groups, B, T, 2]: each token's block in the cache, and its offset.
    # A graph has the others only if it needs them.
    block_table: Tensor | None = None  # [B or P, blocks], for layers that read a whole sequence.
    window_tables: Tensor | None = None  # [groups, B or P, blocks], for layers with a window.
    window_starts: Tensor | None = None  # [B]: the first position in each row of those tables.
    # [P, 3]: each page's row of the batch or -1, its first position, and that of the row's queries.
    pages: Tensor | None = None
    window_pages: Tensor | None = None
    sampling_params: Tensor | None = None  # The exact sampler's, as in sampling/graph_format.py.
    # recurrent_states.py makes the next three.
    state_indices: Tensor | None = None  # [B, 2]: the rows of states that a row reads and writes.
    query_lens: Tensor | None = None  # [B]: each row's real tokens.
    # [2, 3]: a row of the batch, a number of its tokens, and the row that gets its states then.
    snapshots: Tensor | None = None
    inputs_embeds: Tensor | None = None  # [B, T, features]: vectors in place of some tokens.
    mm_positions: Tensor | None = None  # [B, T, 6], as in interface.Embedded.
    hidden_states: Tensor | None = None  # [B, T, features], from a pipeline's previous stage.
    # [B, 2]: the block and the offset of the position before each row's first, for a draft head.
    previous_slots: Tensor | None = None
    draft_positions: Tensor | None = None  # [B, drafts]. Only a graph that drafts has them.
    encoder_rows: Tensor | None = None  # [B]: each row's place among cross-attention's keys.

    @classmethod
    def of_prompt(cls, length: int) -> DecoderInputs:
        """Returns inputs for some prompt of that length, in a cache of one block and one slot."""
        at, zero = torch.arange(length)[None], torch.zeros(1, dtype=torch.long)
        slot_mapping = torch.stack([0 * at, at], 2)[None]
        made = cls(at + 1, at, zero, at, slot_mapping, zero[None])
        pair = zero.expand(1, 2)
        made = made._replace(state_indices=pair, query_lens=zero + length)
        return made._replace(previous_slots=pair, encoder_rows=zero)

    def by_name(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._asdict().items() if each is not None}


class SamplerInputs(NamedTuple):
    """The inputs of a graph that has only the exact sampler. Each core gets masks of its own."""

    input_ids: Tensor
    sampling_params: Tensor
    token_masks: Tensor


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
