"""The cases for a device that embeds or classifies prompts, against Hugging Face's output."""

from __future__ import annotations

import random

import numpy as np
import torch

from vllm_neuron.checks.conformance.checker import Checker, MismatchError, edge_lengths
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.sampling.types import Logits


def embedded_lengths(checker: Checker) -> None:
    """Runs single prompts of one token, of two, around each bucket's size and at the limit."""
    for length in edge_lengths(checker.spec):
        _pool(checker, [length])


def embedded_batches(checker: Checker) -> None:
    """Runs full batches of mixed lengths. No prompt may see its neighbours or the padding."""
    rng = random.Random(1)
    for longest in 16, 80, checker.spec.max_len:
        limit = min(longest, checker.spec.max_len)
        _pool(checker, [rng.randint(1, limit) for _ in range(checker.spec.slots)])


def _pool(checker: Checker, lengths: list[int]) -> None:
    rows = [checker.row(slot, count, 0, Outputs.POOLED) for slot, count in enumerate(lengths)]
    is_classifier = bool(checker.spec.model.classifier)
    if is_classifier and getattr(checker.reference.config, "type_vocab_size", 0) > 1:
        for row in rows[::2]:
            row.second_text = row.end // 3, row.end
    for row, result in zip(rows, checker.device.submit(rows)(), strict=True):
        expected = _logits(checker, row) if is_classifier else _embedding(checker, row)
        if result.pooled is None or result.pooled.shape != expected.shape:
            raise MismatchError(f"Slot {row.slot} has no output of shape {expected.shape}")
        # A few labels have no spread to speak of, so their own size is the measure.
        scale = max(np.abs(expected).max(), 1) if is_classifier else expected.std()
        checker.judge(row, float(np.abs(result.pooled - expected).max() / scale))


@torch.no_grad()
def _embedding(checker: Checker, row: Row) -> Logits:
    states = checker.reference(input_ids=torch.tensor([row.tokens]))[0][0].float().numpy()
    pooled = {"mean": states.mean(0), "cls": states[0], "last": states[-1]}
    embedding: Logits = pooled[str(checker.spec.model.pooling)][None]
    return embedding


@torch.no_grad()
def _logits(checker: Checker, row: Row) -> Logits:
    ids = torch.tensor([row.tokens])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if row.second_text:
        inputs["token_type_ids"] = torch.zeros_like(ids)
        inputs["token_type_ids"][0, slice(*row.second_text)] = 1
    logits: Logits = checker.reference(**inputs).logits.flatten(0, -2).float().numpy()
    return logits


CASES = [embedded_lengths, embedded_batches]
