"""The cases for a device that embeds prompts, against Hugging Face's pooled hidden states."""

from __future__ import annotations

import random

import numpy as np
import torch

from vllm_neuron.device.conformance.checker import Checker, MismatchError, edge_lengths
from vllm_neuron.device.interface import Outputs


def embedded_lengths(checker: Checker) -> None:
    """Embeds single prompts of one token, of two, around each bucket's size and at the limit."""
    for length in edge_lengths(checker.spec):
        _embed(checker, [length])


def embedded_batches(checker: Checker) -> None:
    """Embeds full batches of mixed lengths. No prompt may see its neighbours or the padding."""
    rng = random.Random(1)
    for longest in 16, 80, checker.spec.max_len:
        limit = min(longest, checker.spec.max_len)
        _embed(checker, [rng.randint(1, limit) for _ in range(checker.spec.slots)])


def _embed(checker: Checker, lengths: list[int]) -> None:
    rows = [checker.row(slot, count, 0, Outputs.POOLED) for slot, count in enumerate(lengths)]
    for row, result in zip(rows, checker.device.submit(rows)(), strict=True):
        with torch.no_grad():
            states = checker.reference(input_ids=torch.tensor([row.tokens]))[0][0].float().numpy()
        pooled = {"mean": states.mean(0), "cls": states[0], "last": states[-1]}
        expected = pooled[str(checker.spec.model.pooling)]
        if result.pooled is None or result.pooled.shape != (1, len(expected)):
            raise MismatchError(f"Slot {row.slot} has no embedding of {len(expected)} values")
        checker.judge(row, float(np.abs(result.pooled[0] - expected).max() / expected.std()))


CASES = [embedded_lengths, embedded_batches]
