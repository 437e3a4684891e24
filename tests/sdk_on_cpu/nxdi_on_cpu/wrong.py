"""Makes graphs go wrong in the way that SDK_ON_CPU_WRONG names. README.md lists them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

PREFILL = "context_encoding_model"
MASKS = "masked_sampling_model"  # The product's graphs that only sample.
_SLOTS, _SAMPLING = 3, 4  # Positions among a graph's inputs.
_IS_GREEDY, _PENALTIES = 2, slice(9, 12)  # Columns of the input of the product's exact sampler.
_FAULTS = {
    "exact",
    "masks",
    "masks-raises",
    "tokens",
    "greedy",
    "logits",
    "paged-logits",
    "nan",
    "slot",
    "raises",
    "numerical",
    "offset",
    "tower",
    "tower-nan",
    "tower-raises",
}


def _fault() -> str:
    fault = os.environ.get("SDK_ON_CPU_WRONG", "")
    if fault and fault not in _FAULTS:
        raise ValueError(f"SDK_ON_CPU_WRONG names the unknown fault {fault!r}")
    return fault


def inputs(tag: str, given: Sequence[Tensor]) -> Sequence[Tensor]:
    if _fault() == ("masks-raises" if tag == MASKS else "raises") and tag != PREFILL:
        raise RuntimeError("Failed to execute the model status=1004 message=Execution failed")
    if tag == MASKS:
        ids, settings, masks = given
        return [ids, settings, masks.roll(1, -1) if _fault() == "masks" else masks]
    if _fault() == "numerical" and tag != PREFILL:
        raise RuntimeError("Failed to execute the model status=1003 message=Numerical Error")
    sampling = given[_SAMPLING].clone()
    if _fault() == "greedy" and sampling.shape[1] == 3:  # NxDI's top-k, top-p and temperature.
        sampling.fill_(1)
    elif _fault() == "exact" and sampling.shape[1] > 3:
        sampling[:, _PENALTIES] = torch.tensor([1.0, 0.0, 0.0])
    elif _fault() == "greedy":
        sampling[:, _IS_GREEDY] = 1
    return [*given[:_SAMPLING], sampling, *given[_SAMPLING + 1 :]]


def outputs(tag: str, config: Any, given: Sequence[Tensor], made: list[Tensor]) -> list[Tensor]:
    if not (fault := _fault()):
        return made
    made, size = [each.clone() for each in made], config.vocab_size
    tokens = None if made[0].is_floating_point() else made[0]
    logits = next((each for each in made if each.is_floating_point()), None)
    if fault == "tokens" and tokens is not None:
        tokens.copy_((tokens + 1) % size)
    if tag in (PREFILL, MASKS):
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


def state_index(index: Any) -> Any:
    """With this fault, a slice of a static graph's state always begins where the state does."""
    if _fault() == "offset" and isinstance(index, slice) and index.start and index.stop:
        return slice(index.stop - index.start)
    return index


def tower_outputs(weights: Iterable[str], made: list[Tensor]) -> list[Tensor]:
    """``weights`` are the names of a static graph's weights, which tell a tower from a decoder."""
    fault = _fault()
    if not fault.startswith("tower") or not any(".vis" in name for name in weights):
        return made
    if fault == "tower-raises":
        raise RuntimeError("Failed to execute the model status=1004 message=Execution failed")
    return [each * torch.nan if fault == "tower-nan" else each.roll(1, -2) for each in made]
