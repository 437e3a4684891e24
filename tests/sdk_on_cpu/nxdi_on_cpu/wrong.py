"""Makes NxDI's graphs go wrong in the way that SDK_ON_CPU_WRONG names. README.md lists them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

PREFILL = "context_encoding_model"
_SLOTS, _SAMPLING = 3, 4  # Positions among a graph's inputs.
_FAULTS = {"tokens", "greedy", "logits", "paged-logits", "nan", "slot", "raises", "numerical"}


def _fault() -> str:
    fault = os.environ.get("SDK_ON_CPU_WRONG", "")
    if fault and fault not in _FAULTS:
        raise ValueError(f"SDK_ON_CPU_WRONG names the unknown fault {fault!r}")
    return fault


def inputs(tag: str, given: Sequence[Tensor]) -> Sequence[Tensor]:
    if _fault() == "raises" and tag != PREFILL:
        raise RuntimeError("Failed to execute the model status=1004 message=Execution failed")
    if _fault() == "numerical" and tag != PREFILL:
        raise RuntimeError("Failed to execute the model status=1003 message=Numerical Error")
    if _fault() == "greedy":  # A top-k, a top-p and a temperature of 1.
        return [*given[:_SAMPLING], torch.ones_like(given[_SAMPLING]), *given[_SAMPLING + 1 :]]
    return given


def outputs(tag: str, config: Any, given: Sequence[Tensor], made: list[Tensor]) -> list[Tensor]:
    if not (fault := _fault()):
        return made
    made, size = [each.clone() for each in made], config.vocab_size
    tokens = None if made[0].is_floating_point() else made[0]
    logits = next((each for each in made if each.is_floating_point()), None)
    if fault == "tokens" and tokens is not None:
        tokens.copy_((tokens + 1) % size)
    if tag == PREFILL:
        return made
    if fault == "nan" and logits is not None:
        logits.fill_(torch.nan)
    is_paged = config.neuron_config.is_block_kv_layout
    if fault in ("logits", "slot") or (fault == "paged-logits" and is_paged):
        rows = given[_SLOTS] != 0 if fault == "slot" else slice(None)
        # Each token takes the logit of the one before it, so the tokens still match the logits.
        if logits is not None:
            logits[rows, ..., :size] = logits[rows, ..., :size].roll(1, -1)
        if tokens is not None:
            tokens[rows] = (tokens[rows] + 1) % size
    return made
