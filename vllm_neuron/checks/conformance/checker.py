"""Drives a device with random tokens, and compares what it returns with Hugging Face's output.

The checker chooses every input token itself. If it continued from sampled tokens, one near tie
could make the device and the reference diverge for the rest of a case.
"""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vllm_neuron.checks import merging
from vllm_neuron.checks.conformance.block_pool import BlockPool
from vllm_neuron.device.buckets import geometric_buckets
from vllm_neuron.device.interface import Device, Mode, Outputs, Result, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.model import encoder_states
from vllm_neuron.model.peft import Factors
from vllm_neuron.sampling.types import ExactSampling, Logits

# The largest error allowed in a logit, in standard deviations of that position's logits.
TOLERANCES = {"float32": 2e-3, "float16": 0.1, "bfloat16": 0.5}
QUANTIZED_TOLERANCE = 1.5


class MismatchError(AssertionError):
    pass


class Checker:
    """Runs rows on a device, and compares every result with the ``reference`` model's."""

    def __init__(self, device: Device, spec: Spec, reference: Any) -> None:
        self.device = device
        is_quantized = device.capabilities.has_8_bit_weights or device.capabilities.has_8_bit_cache
        self.tolerance = QUANTIZED_TOLERANCE if is_quantized else TOLERANCES[spec.dtype]
        self.worst = 0.0  # The largest error so far, in standard deviations.
        self.compared = 0  # How many positions have been compared.
        self.held: dict[int, list[int]] = {}  # The tokens that each slot's cache should hold.
        self.reference = reference
        self.adapters: dict[int, dict[str, Factors]] = {}  # By row of the device's table.
        self._random = random.Random(0)
        self._pool = BlockPool(spec, self._random)
        self.spec = replace(spec, slots=self._pool.slots)

    @property
    def usual(self) -> Outputs:
        """The outputs that a row asks for by default, which are all that the device can return."""
        capabilities = self.device.capabilities
        if not capabilities.returns_logits:
            return Outputs.TOKEN
        return Outputs.TOKEN_AND_LOGITS if capabilities.max_top_k else Outputs.LOGITS

    def row(
        self, slot: int, count: int, start: int | None = None, outputs: Outputs | None = None
    ) -> Row:
        """Makes a Row of ``count`` random tokens, at ``start`` or else where the slot ends."""
        before = self.held.get(slot, [])[:start]
        vocabulary = self.reference.config.vocab_size
        tokens = [self._random.randrange(vocabulary) for _ in range(count)]
        outputs = self.usual if outputs is None else outputs
        row = Row(slot, len(before), tokens, outputs)
        if not before:
            row.encoder_states = encoder_states.made_up(self.spec.model, tokens[0])
        return self._pool.placed(row)

    def share(self, source: Row, blocks: int, slot: int) -> None:
        """Gives the slot the first ``blocks`` of a Row that starts at 0, as a prefix hit does."""
        self.held[slot] = source.tokens[: blocks * self.spec.block_size]
        self._pool.share(source, blocks, slot)

    def chunk(self, slot: int, count: int, outputs: Outputs | None = None) -> Row:
        """Makes a Row that continues a slot's prompt, with the prefix that a paged cache needs."""
        row = self.row(slot, count, outputs=outputs)
        row.prefix = list(self.held[slot]) if self.spec.paging else ()
        return row

    def run(self, *rows: Row) -> list[Result]:
        """Runs the rows as one step, and checks their results."""
        step = list(map(self._last_chunk, rows))
        return self.check(step, self.device.submit(step)())

    def check(self, rows: list[Row], results: list[Result]) -> list[Result]:
        """Records the rows' tokens as cached, and raises MismatchError if a result is wrong."""
        for row, result in zip(rows, results, strict=True):
            self.held[row.slot] = self.held.get(row.slot, [])[: row.start] + row.tokens
            if row.outputs != Outputs.NOTHING:
                self._compare(row, result)
        return results

    def _last_chunk(self, row: Row) -> Row:
        """Runs a long Row's earlier chunks, if a window's blocks are too few for all of it."""
        chunk = self._pool.longest_row(row)
        while len(row.tokens) > chunk:
            outputs = row.outputs if row.outputs.every_position else Outputs.NOTHING
            self.run(head := replace(row, tokens=row.tokens[:chunk], outputs=outputs))
            row = replace(
                row, start=head.end, tokens=row.tokens[chunk:], prefix=self.held[row.slot]
            )
        return row

    def _compare(self, row: Row, result: Result) -> None:
        wants_all = row.outputs.every_position
        count = len(row.tokens) if wants_all else 1
        if row.mode is Mode.DRAFT_AND_VERIFY:
            count = len(result.tokens)
            self.held[row.slot] += result.tokens[:-1]
        adapter = None if row.adapter is None else self.adapters[row.adapter]
        expected = self.expected(self.held[row.slot], count, adapter)
        spread = expected.std(-1)
        errors = []
        top_k, outputs = row.sampling.top_k, row.outputs
        if isinstance(row.sampling, ExactSampling):
            top_k = (top_k or expected.shape[-1]) if row.sampling.temperature else 1
            # The cases for the exact sampler judge its tokens by the device's own logits.
            outputs = Outputs.TOKEN if result.logits is None else Outputs.LOGITS
        for logits, reported in zip(expected, result.logprobs, strict=False):
            exact = torch.from_numpy(logits).log_softmax(-1)[reported.tokens].numpy()
            errors.append(np.abs(exact - reported.values).max() / spread)
        if outputs.logits:
            if result.logits is None or result.logits.shape != expected.shape:
                raise MismatchError(f"{_describe(row)} has no logits of shape {expected.shape}")
            errors.append(np.abs(result.logits - expected).max(-1) / spread)
        if outputs.tokens:
            if len(result.tokens) != count or not count:
                raise MismatchError(f"{_describe(row)} gave {len(result.tokens)} tokens")
            floor = np.sort(expected)[:, -top_k]
            errors.append((floor - expected[range(count), result.tokens]) / spread)
        self.judge(row, float(np.max(errors)), count)

    def judge(self, row: Row, error: float, count: int = 1) -> None:
        """Records the error of ``count`` positions, and raises if it exceeds the tolerance."""
        self.compared += count
        self.worst = max(self.worst, error)
        if not error <= self.tolerance:
            raise MismatchError(f"{_describe(row)} is off by {error:.3g} standard deviations")

    def expected(
        self, tokens: list[int], count: int = 1, adapter: dict[str, Factors] | None = None
    ) -> Logits:
        """Returns the reference's logits for the last ``count`` positions."""
        with torch.no_grad(), merging.applied(self.reference, adapter or {}):
            ids = torch.tensor([tokens])
            heard = encoder_states.as_inputs(self.spec.model, tokens[:1], self.reference)
            output = self.reference(
                input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **heard
            )
        logits: Logits = output.logits[0, -count:].float().numpy()
        return logits


def _describe(row: Row) -> str:
    adapter = "" if row.adapter is None else f", adapter {row.adapter}"
    return f"Slot {row.slot}, positions {row.start} to {row.end - 1} ({row.outputs}{adapter})"


def edge_lengths(spec: Spec) -> list[int]:
    """Returns the prompt lengths that are likeliest to fail: 1, 2 and those around each bucket."""
    edges = [*geometric_buckets(16, spec.max_len), *(spec.prefill_buckets or ())]
    lengths = {1, 2, *(edge + offset for edge in edges for offset in (-1, 0, 1))}
    return sorted(each for each in lengths if 0 < each <= spec.max_len)
