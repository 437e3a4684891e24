"""The Device for NxDI's paged cache, which serves prefix hits and chunked prefill.

A chunk of a prompt runs as a prefill whose cached prefix is the chunks before it.

Without its attention kernel, which Inf2 and Trn1 use only for 4096 new tokens or more, NxDI does
not mask the unused part of a prefix bucket, and gives wrong logits. Our default graphs add that
mask. In the plain ones the cached prefix of every prefill must fill a bucket exactly, so the
tokens from there to the Row's start are computed again.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from vllm_neuron.device.buckets import at_or_below, fit
from vllm_neuron.device.interface import Device, Mode, Outputs, Pending, Result, Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi import support, warm_up
from vllm_neuron.frameworks.nxdi.calls import Output, padded
from vllm_neuron.frameworks.nxdi.loaded import KEYS_AND_VALUES, Loaded
from vllm_neuron.frameworks.runtime.rows import Ints, StepCalls, take, take_last

_SCRATCH = -1  # NxDI writes a token with this slot mapping to a spare block.


class PagedDevice(Loaded, Device):
    def __init__(self, model: Any, spec: GraphSpec) -> None:
        config = model.neuron_config
        self._block: int = config.pa_block_size
        super().__init__(model, spec, (config.pa_num_blocks + 1) * self._block, verifies=False)
        self._pairs = model.context_encoding_model.neuron_config.buckets
        self._lengths = sorted({length for length, _ in self._pairs})
        self._prefixes = sorted({prefix for _, prefix in self._pairs})
        self._masks_prefix = support.has_additions(spec)
        self._decodes = warm_up.buckets_of(model.token_generation_model)
        state = model.traced_model.nxd_model.state[0]
        sizes = {len(tensor) for name, tensor in state.items() if KEYS_AND_VALUES in name}
        # Without logits a NaN may go unnoticed. An override may give the cache another layout.
        clears_blocks = self.capabilities.returns_logits and sizes == {config.pa_num_blocks + 1}
        self.capabilities = replace(self.capabilities, clears_blocks=clears_blocks)
        if self._masks_prefix:
            assert spec.paging
            chunk = fit(self._lengths, min(spec.paging.chunk, self._lengths[-1]))
            self.capabilities = replace(self.capabilities, prefill_chunk=chunk)
        else:
            self.capabilities = replace(self.capabilities, resume_positions=self._prefixes)

    def submit(self, rows: list[Row]) -> Pending:
        self.prepare(rows)
        if rows and rows[0].mode is Mode.SAMPLE:  # Such Rows are submitted by themselves.
            return self.sample(rows)
        step = StepCalls(self.queue)
        if decodes := [row for row in rows if not row.is_prefill]:
            step.start(decodes, partial(self._decode, decodes), _take_by_slot)
        for row in rows:
            if row.is_prefill and row.outputs == Outputs.ALL_LOGITS:
                self._score(row, step)
            elif row.is_prefill:
                self._prefill(row, step)
        return partial(step.results, rows)

    def _prefill(self, row: Row, step: StepCalls) -> None:
        def resumable(position: int) -> int:
            return position if self._masks_prefix else at_or_below(self._prefixes, position)

        start = resumable(row.start)
        while start < row.end:
            end, chunk = start + self._lengths[-1], row
            if end < row.end:
                end, chunk = resumable(end), replace(row, outputs=Outputs.NOTHING)
            end = min(end, row.end)
            step.start([chunk], partial(self._prefill_chunk, chunk, start, end), take_last)
            start = end

    def _prefill_chunk(self, row: Row, start: int, end: int) -> Output:
        """Prefills the positions from ``start`` to ``end`` in one call.

        We pad the tokens to their bucket ourselves, because NxDI would fill the bucket by
        shortening the cached prefix.
        """
        prefix = fit(self._prefixes, start)
        length = fit([each for each, its in sorted(self._pairs) if its == prefix], end - start)
        smallest = warm_up.paged_prefill(length, prefix, self._masks_prefix)
        chosen = self._choice.choose(smallest, 1, end - start, start, row.in_largest_graph)
        length, prefix = chosen.width, chosen.context_len
        self.graph_counts.count("prefill", length, max(end - max(start, row.start), 0), length)
        table = np.array(row.blocks[: -(-end // self._block)], np.int32)
        blocks, offsets = np.divmod(np.arange(start, end), self._block)
        mapping = np.full(length, _SCRATCH, np.int32)
        mapping[: end - start] = table[blocks] * self._block + offsets
        tokens = [*row.prefix, *row.tokens][:end]
        mask: Ints
        if not self._masks_prefix:  # NxDI takes the whole prompt, and cuts the prefix off.
            inputs = padded(tokens, start + length)
            mask, table = np.ones((1, start + length), np.int32), table[None]
        elif prefix:
            inputs = padded(tokens[start:], length, start)
            mask = (np.arange(prefix) < start).astype(np.int32)[None]
            cached = table[: -(-start // self._block)]
            table = np.pad(cached, (0, prefix // self._block - len(cached)))[None]
        else:
            inputs = padded(tokens, length)
            mask, table = np.zeros((2, 1), np.int32)
        return self._calls.prefill(
            row,
            *inputs,
            mask,
            slot_mapping=torch.from_numpy(mapping[None]),
            block_table=torch.from_numpy(table),
            full_context_lens=torch.tensor([[start + length]], dtype=torch.int32),
            computed_context_lens=torch.tensor([[start]], dtype=torch.int32),
        )

    def _decode(self, rows: list[Row], writes: bool = True) -> Output:
        """Decodes each slot in its own batch row, since that is where NxDI keeps its adapter.

        If ``writes`` is false, the new keys and values go to the spare block.
        """
        context_len = max(row.start for row in rows)
        ids: Ints = np.zeros((self.slots, 1), np.int32)
        starts: Ints = np.zeros(self.slots, np.int32)
        mapping = np.full((self.slots, 1), _SCRATCH, np.int32)
        table = np.zeros((self.slots, context_len // self._block + 1), np.int32)
        for row in rows:
            last, offset = divmod(row.start, self._block)
            ids[row.slot, 0], starts[row.slot] = row.tokens[0], row.start
            table[row.slot, : last + 1] = row.blocks[: last + 1]
            if writes:
                mapping[row.slot, 0] = row.blocks[last] * self._block + offset
        # NxDI chooses the bucket by these lengths. The graph itself does not read them.
        lengths = starts[:, None]
        smallest = next(each for each in self._decodes if each.context_len > context_len)
        chosen = self._choice.choose(smallest, 1, 1, context_len + 1, rows[0].in_largest_graph)
        if chosen != smallest:
            context_len = chosen.context_len - 1
            lengths = np.full_like(lengths, context_len)
        return self._calls.decode(
            self._model.token_generation_model,
            rows,
            ids,
            starts,
            context_len,
            slot_mapping=torch.from_numpy(mapping),
            block_table=torch.from_numpy(table),
            full_context_lens=torch.from_numpy(lengths + 1),
            computed_context_lens=torch.from_numpy(lengths),
        )

    def _score(self, row: Row, step: StepCalls) -> None:
        """Computes the logits of every position of the Row.

        A prefill returns only the last position's logits. So it merely fills the cache here, and
        each batch row of the decode graph then computes the logits of one position.
        """
        self._prefill(replace(row, outputs=Outputs.NOTHING), step)
        lanes = [row.slot] if self._adapters else range(self.slots)
        for first in range(row.start, row.end, len(lanes)):
            probe = partial(Row, outputs=Outputs.LOGITS, adapter=row.adapter, blocks=row.blocks)
            positions = zip(lanes, range(first, row.end), strict=False)
            probes = [probe(lane, at, [row.tokens[at - row.start]]) for lane, at in positions]
            launch = partial(self._decode, probes, writes=False)
            step.start([row], launch, partial(_join_lanes, probes))


def _take_by_slot(output: Output, row: Row) -> Result:
    return take(output, row.slot, row)


def _join_lanes(probes: list[Row], output: Output, _: Row) -> Result:
    return Result(logits=np.concatenate([output.logits(probe.slot) for probe in probes]))
