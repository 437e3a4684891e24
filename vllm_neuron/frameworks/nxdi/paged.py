"""The Device for NxDI's paged cache, which serves prefix hits and chunked prefill.

A chunk of a prompt runs as a prefill whose cached prefix is the chunks before it.

Without its attention kernel, which Inf2 and Trn1 use only for 4096 new tokens or more, NxDI does
not mask the unused part of a prefix bucket, and gives wrong logits. So the cached prefix of every
prefill here fills a bucket exactly, and the tokens from there to the Row's start are recomputed.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vllm_neuron.device.buckets import at_or_below, fit
from vllm_neuron.device.interface import Outputs, Pending, Result, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.fixed_batch import Ints, join, take, take_last
from vllm_neuron.frameworks.nxdi.calls import Output, padded
from vllm_neuron.frameworks.nxdi.loaded import Loaded

_SCRATCH = -1  # NxDI writes a token with this slot mapping to a spare block.


class PagedDevice(Loaded):
    def __init__(self, model: Any, spec: Spec) -> None:
        config = model.neuron_config
        self._block: int = config.pa_block_size
        super().__init__(model, spec, (config.pa_num_blocks + 1) * self._block, verifies=False)
        pairs = model.context_encoding_model.neuron_config.buckets
        self._lengths, self._prefixes = (sorted(set(side)) for side in zip(*pairs, strict=True))
        self.capabilities = replace(self.capabilities, resume_positions=self._prefixes)

    def submit(self, rows: list[Row]) -> Pending:
        decodes = [row for row in rows if not row.is_prefill]
        if len(decodes) == len(rows):
            output = self._decode(rows)
            return lambda: [take(output, row.slot, row) for row in rows]
        results = {}
        if decodes:
            output = self._decode(decodes)
            results = {row.slot: take(output, row.slot, row) for row in decodes}
        for row in rows:
            if row.is_prefill:
                is_scored = row.outputs == Outputs.ALL_LOGITS
                results[row.slot] = self._score(row) if is_scored else self._prefill(row)

        def collect() -> list[Result]:
            # Nothing is read from a chunk in the middle of a prompt. Without this wait, its failure
            # would show in the next call, and another request would be blamed.
            self._calls.wait()
            return [results[row.slot] for row in rows]

        return collect

    def _prefill(self, row: Row) -> Result:
        start = at_or_below(self._prefixes, row.start)
        while row.end > start + self._lengths[-1]:
            end = at_or_below(self._prefixes, start + self._lengths[-1])
            self._prefill_piece(row, start, end)
            start = end
        return take_last(self._prefill_piece(row, start, row.end), row)

    def _prefill_piece(self, row: Row, start: int, end: int) -> Output:
        """Prefills the positions from ``start`` to ``end`` in one call.

        We pad the tokens to their bucket ourselves, because NxDI would fill the bucket by
        shortening the cached prefix.
        """
        length = fit(self._lengths, end - start)
        self.graph_counts.count("prefill", length, max(end - max(start, row.start), 0), length)
        table = np.array(row.blocks[: -(-end // self._block)], np.int32)
        blocks, offsets = np.divmod(np.arange(start, end), self._block)
        mapping = np.full(length, _SCRATCH, np.int32)
        mapping[: end - start] = table[blocks] * self._block + offsets
        return self._calls.prefill(
            row,
            *padded([*row.prefix, *row.tokens][:end], start + length),
            mask_width=start + length,
            slot_mapping=torch.from_numpy(mapping[None]),
            block_table=torch.from_numpy(table[None]),
            full_context_lens=torch.tensor([[start + length]], dtype=torch.int32),
            computed_context_lens=torch.tensor([[start]], dtype=torch.int32),
        )

    def _decode(self, rows: list[Row], writes: bool = True) -> Output:
        """Decodes each slot in its own batch row, since that is where NxDI keeps its adapter.

        If ``writes`` is false, the new keys and values go to the spare block.
        """
        span = max(row.start for row in rows)
        ids: Ints = np.zeros((self.slots, 1), np.int32)
        starts: Ints = np.zeros(self.slots, np.int32)
        mapping = np.full((self.slots, 1), _SCRATCH, np.int32)
        table = np.zeros((self.slots, span // self._block + 1), np.int32)
        for row in rows:
            last, offset = divmod(row.start, self._block)
            ids[row.slot, 0], starts[row.slot] = row.tokens[0], row.start
            table[row.slot, : last + 1] = row.blocks[: last + 1]
            if writes:
                mapping[row.slot, 0] = row.blocks[last] * self._block + offset
        return self._calls.decode(
            self._model.token_generation_model,
            rows,
            ids,
            starts,
            span,
            slot_mapping=torch.from_numpy(mapping),
            block_table=torch.from_numpy(table),
            full_context_lens=torch.from_numpy(starts[:, None] + 1),
            computed_context_lens=torch.from_numpy(starts[:, None]),
        )

    def _score(self, row: Row) -> Result:
        """Returns the logits of every position of the Row.

        A prefill returns only the last position's logits. So it merely fills the cache here, and
        each batch row of the decode graph then computes the logits of one position.
        """
        self._prefill(replace(row, outputs=Outputs.NOTHING))
        lanes = [row.slot] if self._adapters else range(self.slots)
        parts = []
        for first in range(row.start, row.end, len(lanes)):
            probes = [
                Row(lane, at, [row.tokens[at - row.start]], Outputs.LOGITS, blocks=row.blocks)
                for lane, at in zip(lanes, range(first, row.end), strict=False)
            ]
            for probe in probes:
                probe.adapter = row.adapter
            output = self._decode(probes, writes=False)
            parts += [Result(logits=output.logits(probe.slot).copy()) for probe in probes]
        return join(parts)
