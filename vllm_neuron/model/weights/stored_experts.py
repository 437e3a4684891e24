"""Regroups experts that are stored otherwise than the decoder's own checkpoint would store them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from vllm_neuron.model.weights.files import Tensors
from vllm_neuron.model.weights.lazy import Joined, Lazy, Rows, Stacked, Transposed

_FIRST_EXPERT = re.compile(r"(.+\.experts\.)0\.gate_proj\.weight")
_KINDS = "gate_proj", "up_proj", "down_proj"


def has_separate(tensors: Mapping[str, Lazy]) -> bool:
    return any(map(_FIRST_EXPERT.fullmatch, tensors))


def stack(tensors: dict[str, Lazy], wanted: Tensors) -> None:
    """Stacks the experts that a quantizer has taken apart, where ``wanted`` has them stacked."""
    for owner in [match[1] for match in map(_FIRST_EXPERT.fullmatch, tensors) if match]:
        gate_up, down = f"{owner}gate_up_proj", f"{owner}down_proj"
        # Experts with biases are gpt-oss's, whose gate and up alternate and are not two halves.
        if gate_up not in wanted or down not in wanted or f"{gate_up}_bias" in wanted:
            continue
        experts = range(len(wanted[down]))
        names = [[f"{owner}{each}.{kind}.weight" for each in experts] for kind in _KINDS]
        if not all(name in tensors for of_kind in names for name in of_kind):
            continue  # The audit names what is missing.
        gates, ups, downs = (Stacked(list(map(tensors.pop, each)), owner[:-1]) for each in names)
        stacked = {gate_up: Joined([gates, ups], 1, gate_up), down: downs}
        # One of the two may be square, but never both, so together they tell the orientation.
        is_by_output = all(each.shape == wanted[name].shape for name, each in stacked.items())
        tensors |= {k: each if is_by_output else Transposed(each) for k, each in stacked.items()}


def separate(tensors: dict[str, Lazy], hidden_size: int) -> None:
    """Gives each expert of Qwen3-VL its own three matrices, as the plain Qwen3 stores them."""
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        owner = name.removesuffix("gate_up_proj")
        gate_up, down = tensors[name], tensors.get(f"{owner}down_proj")
        if down is None or len(gate_up.shape) != 3 or gate_up.shape[:1] != down.shape[:1]:
            continue  # The audit refuses these.
        del tensors[name], tensors[f"{owner}down_proj"]
        # transformers 4 saves them as [input, output], and 5 may save them either way.
        is_by_input = gate_up.shape[1] == hidden_size == down.shape[-1]
        for expert in range(gate_up.shape[0]):
            both, last = (each.at(expert) for each in (gate_up, down))
            if is_by_input:
                both, last = Transposed(both), Transposed(last)
            half = both.shape[0] // 2
            matrices = Rows(both, 0, half), Rows(both, half, both.shape[0]), last
            for kind, matrix in zip(_KINDS, matrices, strict=True):
                tensors[f"{owner}{expert}.{kind}.weight"] = matrix
