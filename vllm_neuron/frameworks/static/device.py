"""Pads rows to buckets and runs them on a static model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from vllm_neuron.device.buckets import covering, fit, ladder, round_up
from vllm_neuron.device.interface import (
    Caps,
    Logits,
    Pending,
    Result,
    Row,
    Tally,
    UnsupportedError,
    Want,
)
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.fixed_batch import join, split
from vllm_neuron.frameworks.static.graph import StaticModel
from vllm_neuron.frameworks.static.lora import AdapterTable

_SLOT_BLOCK = 16
# Longer prompts run in pieces, which bounds the activations and the number of graphs.
_LONGEST_PREFILL = 512
_EVERY_POSITION = (Want.ALL_TOKENS, Want.ALL_LOGITS)


class Layout:
    """The cache's blocks and the graphs' shapes. A slot's cache line is a run of blocks."""

    def __init__(self, spec: Spec) -> None:
        self.block = spec.paging.block_size if spec.paging else _SLOT_BLOCK
        line = round_up(spec.max_len, self.block)
        self._per_slot = 0 if spec.paging else line // self.block
        self.scratch = spec.paging.num_blocks if spec.paging else spec.slots * self._per_slot
        self.batches = ladder(1, spec.slots)
        self.wide = spec.lookahead + 1
        longest = min(_LONGEST_PREFILL, line)
        self.widths = sorted(spec.prefill_buckets or ladder(16, longest))
        spans = spec.decode_buckets or ladder(32, line)
        self.spans = covering([round_up(span, self.block) for span in spans], line)

    def blocks(self, row: Row) -> Sequence[int]:
        first = row.slot * self._per_slot
        return range(first, first + self._per_slot) if self._per_slot else row.blocks


class StaticDevice:
    def __init__(self, model: StaticModel, layout: Layout, spec: Spec) -> None:
        self._model = model
        self._layout = layout
        self.tally = Tally()
        self._adapters = AdapterTable(model.model, spec) if spec.lora else None
        self._run([], 1, 1, every_position=False)  # Allocates the cache.
        self.caps = Caps(cache_bytes=sum(each.nbytes for each in model.cache.buffers), top_k=1)

    def submit(self, rows: list[Row]) -> Pending:
        layout, results = self._layout, {}
        decodes = [row for row in rows if not row.is_prefill and len(row.tokens) <= layout.wide]
        if decodes:
            width = layout.wide if any(len(row.tokens) > 1 for row in decodes) else 1
            logits = self._run(decodes, fit(layout.batches, len(decodes)), width, width > 1)
            for row, own in zip(decodes, logits, strict=False):
                results[row.slot] = _result(row, own[: len(row.tokens)])
        for row in rows:
            if row.slot not in results:
                results[row.slot] = self._prefill(row)
        return lambda: [results[row.slot] for row in rows]

    def set_adapter(self, index: int, path: str | None) -> None:
        if self._adapters is None:
            raise UnsupportedError("LoRA is not enabled. Start with --enable-lora.")
        self._adapters.write(index + 1, path)

    def close(self) -> None:
        self._model.cache.buffers.clear()

    def _prefill(self, row: Row | None) -> Result:
        widths, parts = self._layout.widths, []
        while row:
            head, row = split(row, widths[-1])
            count = len(head.tokens)
            logits = self._run([head], 1, fit(widths, count), head.want in _EVERY_POSITION)
            parts.append(_result(head, logits[0, :count]))
        return join(parts)

    def _run(self, rows: list[Row], batch: int, width: int, every_position: bool) -> Logits:
        """Padding sits at position 0 and writes to the scratch block."""
        layout = self._layout
        span = fit(layout.spans, max((row.end for row in rows), default=1))
        ids, positions = np.zeros((2, batch, width), np.int64)
        adapters, picks = np.zeros((2, batch), np.int64)
        writes = np.full((batch, width), layout.scratch * layout.block, np.int64)
        table = np.full((batch, span // layout.block), layout.scratch, np.int64)
        for index, row in enumerate(rows):
            count, used = len(row.tokens), -(-row.end // layout.block)
            places = np.arange(row.start, row.end)
            ids[index, :count], positions[index, :count] = row.tokens, places
            table[index, :used] = layout.blocks(row)[:used]
            blocks, offsets = np.divmod(places, layout.block)
            writes[index, :count] = table[index, blocks] * layout.block + offsets
            adapters[index] = 0 if row.adapter is None else row.adapter + 1
            picks[index] = count - 1
        inputs = map(torch.from_numpy, (ids, positions, writes, table, adapters))
        with torch.no_grad():
            output = self._model(*inputs, None if every_position else torch.from_numpy(picks))
        logits: Logits = output.numpy()
        return logits


def _result(row: Row, logits: Logits) -> Result:
    if row.want not in _EVERY_POSITION:
        logits = logits[-1:]
    result = Result()
    if row.want in (Want.TOKEN, Want.TOKEN_AND_LOGITS, Want.ALL_TOKENS):
        result.tokens = logits.argmax(-1).tolist()
    if row.want in (Want.LOGITS, Want.TOKEN_AND_LOGITS, Want.ALL_LOGITS):
        result.logits = logits
    return result
