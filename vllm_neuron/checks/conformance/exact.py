"""The conformance cases that hold the exact sampler's tokens to the logits of the same call."""

from __future__ import annotations

import random
from dataclasses import replace

import numpy as np

from vllm_neuron.checks.conformance.checker import Checker, MismatchError
from vllm_neuron.checks.sampler import fault_in, random_mask
from vllm_neuron.device.interface import Mode, Outputs, Result, Row
from vllm_neuron.sampling.types import GREEDY, TRIES, ExactSampling, PenaltyUpdate

_SETTINGS = [
    ExactSampling((), logprobs=2),
    ExactSampling((), 1.0),
    ExactSampling((), 0.7, top_k=3, logprobs=0),
    ExactSampling((), 0.3, top_p=0.5),
    ExactSampling((), 0.8, top_k=20, top_p=0.8, min_p=0.05, logprobs=5),
    ExactSampling((), 1.5, top_p=0.95),
    ExactSampling((), 1.0, top_k=100),
]
_PENALTIES = 1.3, -1.0, -3.0  # They favour repeats, so that a wrong count changes the token.


class _Sequences:
    """Makes Rows for the exact sampler as the core does, and checks their Results."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._random = random.Random(3)
        self._prompts: dict[int, list[int]] = {}
        self._counted: dict[int, int] = {}

    def row(self, slot: int, count: int, start: int | None = None, mode: Mode = Mode.PLAIN) -> Row:
        """Makes a prefill, or a decode whose tokens after the first are drafts."""
        checker = self._checker
        outputs = Outputs(tokens=True, logits=True, every_position=start != 0 and count > 1)
        row = replace(checker.row(slot, count, start, outputs), mode=mode)
        positions = count if outputs.every_position else 1
        if mode is Mode.DRAFT_AND_VERIFY and row.start:
            positions += checker.spec.lookahead
        uniforms = [self._random.random() for _ in range(TRIES * positions)]
        if not row.start:
            self._prompts[slot], self._counted[slot] = row.tokens, count
        update = None
        if slot % 2 == 0:
            settled = checker.held[slot][self._counted[slot] : row.start] if row.start else []
            self._counted[slot] += len(settled)
            prompt = None if row.start else row.tokens
            update = PenaltyUpdate(*_PENALTIES, prompt, settled, counts_input=row.start > 0)
        row.sampling = self._random.choice(_SETTINGS)._replace(uniforms=uniforms, penalties=update)
        return row

    def run(self, rows: list[Row]) -> None:
        self._check(rows, self._checker.run(*rows))

    def run_masked(self, rows: list[Row]) -> None:
        """Keeps the Rows' logits on the device, and then samples them under random masks."""
        checker, masked = self._checker, []
        chance = np.random.default_rng(self._random.getrandbits(32))
        kept = [
            replace(row, outputs=replace(row.outputs, tokens=False, logits=False, kept=True))
            for row in rows
        ]
        for row, first in zip(rows, kept, strict=True):
            assert isinstance(row.sampling, ExactSampling)
            count = len(row.tokens) if row.outputs.every_position else 1
            vocabulary = checker.reference.config.vocab_size
            masks = [random_mask(chance, vocabulary, row.tokens[-1:]) for _ in range(count)]
            first.sampling, row.sampling = GREEDY, row.sampling._replace(masks=masks)
            tokens = row.tokens[-count:]
            masked.append(replace(row, start=row.end - count, tokens=tokens, mode=Mode.SAMPLE))
        pending = checker.device.submit(kept)
        sampled = checker.device.submit(masked[::-1])
        pending()
        self._check(rows, checker.check(rows, sampled()[::-1]))

    def _check(self, rows: list[Row], results: list[Result]) -> None:
        for row, result in zip(rows, results, strict=True):
            assert isinstance(row.sampling, ExactSampling) and result.logits is not None
            prompt, held = self._prompts[row.slot], self._checker.held[row.slot]
            decided = len(result.tokens) if result.undecided_from is None else result.undecided_from
            for index in range(decided):
                one = Result(result.tokens[index:], result.logits[index:], result.logprobs[index:])
                sampling = row.sampling.from_position(index)
                output = held[len(prompt) : len(held) - len(result.tokens) + index + 1]
                if fault := fault_in(one, sampling, prompt, output):
                    raise MismatchError(f"Slot {row.slot}, with {sampling}: {fault}")


def exact_draws(checker: Checker) -> None:
    """Samples with other settings in each row and step. Every second slot has penalties."""
    if not checker.device.capabilities.has_exact_sampler:
        return
    sequences, slots = _Sequences(checker), range(checker.spec.slots)
    sequences.run([sequences.row(slot, 3 + slot % 8, start=0) for slot in slots])
    for turn in range(6):
        sequences.run([sequences.row(slot, 1) for slot in slots[turn == 2 and len(slots) > 1 :]])


def masked_draws(checker: Checker) -> None:
    """Samples under masks after prefills, decodes and verifications, and between plain steps."""
    if not checker.device.capabilities.applies_masks:
        return
    sequences, slots = _Sequences(checker), range(checker.spec.slots)
    sequences.run_masked([sequences.row(slot, 3 + slot % 8, start=0) for slot in slots])
    sequences.run([sequences.row(slot, 1) for slot in slots])
    sequences.run_masked([sequences.row(slots[-1], 1)])
    sequences.run_masked(
        [sequences.row(slot, max(checker.spec.lookahead + 1 - slot, 1)) for slot in slots]
    )


def exact_drafts(checker: Checker) -> None:
    """Samples every position of a verification, and of the fused graph, and rejects some."""
    capabilities, width = checker.device.capabilities, checker.spec.lookahead + 1
    modes = [Mode.DRAFT_AND_VERIFY] * capabilities.fuses_exact_sampler
    if width > 1 and capabilities.has_exact_sampler and capabilities.verifies_drafts:
        modes.append(Mode.PLAIN)
    for mode in modes:
        sequences, slots = _Sequences(checker), range(min(checker.spec.slots, 3))
        sequences.run([sequences.row(slot, 4 + slot, 0, mode) for slot in slots])
        for turn in range(4):
            rows = []
            for slot in slots:
                count = max(width - slot, 1) if mode is Mode.PLAIN else 1
                rejected = int(turn > 0 and count > 1)
                rows.append(sequences.row(slot, count, len(checker.held[slot]) - rejected, mode))
            sequences.run(rows)
