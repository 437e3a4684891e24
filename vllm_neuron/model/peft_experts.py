"""The two layouts in which PEFT saves an adapter for routed experts, and the one that we use.

Under transformers 4 most experts are modules, and each of their projections has its own factors.
transformers 5 stacks them, and PEFT then saves one pair of matrices for a whole stack. We turn both
into factors with a first dimension for the experts, whatever the model's own layout is.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_neuron.errors import AdapterError
from vllm_neuron.model.peft_files import Pair

ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's names.


class Stack(NamedTuple):
    """One projection of all the experts of a layer."""

    experts: int
    widths: tuple[int, int]  # Of its inputs and its outputs.
    roles: tuple[str, ...]  # The projections of one expert that it joins.
    is_transposed: bool = False  # Whether the model holds it as [experts, inputs, outputs].
    is_concatenated: bool = True  # Otherwise the outputs of the gate and of up_proj alternate.


def stacks_of(model: Any) -> Iterator[tuple[str, Stack]]:
    """Yields each Stack, under the name that it has once the model's experts are stacked."""
    for owner, block in model.named_modules():
        if isinstance(block, torch.nn.ModuleList) and owner.endswith(".experts"):
            layers: Any = {ROLES.get(name, name): each for name, each in block[0].named_children()}
            if "down_proj" not in layers:
                continue
            count, (width, inner) = len(block), layers["down_proj"].weight.shape
            has_gate, layout = "gate_proj" in layers, (False, True)
        elif isinstance(down := getattr(block, "down_proj", None), Tensor) and down.dim() == 3:
            # The classes that do not state their layout are Llama 4's, and gpt-oss's with biases.
            is_transposed = getattr(block, "is_transposed", True)
            is_concatenated = getattr(
                block, "is_concatenated", not hasattr(block, "down_proj_bias")
            )
            count, width, inner = (down.mT if is_transposed else down).shape
            has_gate, layout = hasattr(block, "gate_up_proj"), (is_transposed, is_concatenated)
        else:
            continue
        roles = ("gate_proj", "up_proj") if has_gate else ("up_proj",)
        first = Stack(count, (width, len(roles) * inner), roles, *layout)
        yield f"{owner}.{'gate_up_proj' if has_gate else 'up_proj'}", first
        yield f"{owner}.down_proj", Stack(count, (inner, width), ("down_proj",), *layout)


def stacked(stack: Stack, factors: Mapping[tuple[int, str], Any]) -> tuple[Tensor, Tensor]:
    """Joins the factors of single experts, which are given by the expert's index and their role.

    The gate and up_proj each get a range of ranks of their own, so the result has twice the rank.
    """
    (inputs, outputs), roles = stack.widths, len(stack.roles)
    rank = max(len(down) for down, _ in factors.values())
    downs = torch.zeros(stack.experts, roles, rank, inputs)
    ups = torch.zeros(stack.experts, roles, outputs // roles, roles, rank)
    for (expert, role), (down, up) in factors.items():
        at = stack.roles.index(role)
        downs[expert, at, : len(down)], ups[expert, at, :, at, : len(down)] = down, up
    ups = ups if stack.is_concatenated else ups.transpose(1, 2)
    return downs.flatten(1, 2), ups.reshape(stack.experts, outputs, -1)


def unflattened(stack: Stack, pair: Pair, is_turned: bool) -> tuple[Tensor, Tensor]:
    """Takes PEFT's two matrices for a whole stack apart. A's rows go by expert, B's by rank."""
    down = pair["A"].unflatten(0, (stack.experts, -1))
    up = pair["B"].unflatten(1, (-1, stack.experts)).permute(2, 0, 1)
    return (up.mT, down.mT) if is_turned else (down, up)


def are_turned(pairs: list[tuple[Stack, Pair]], config: Mapping[str, Any]) -> bool:
    """Whether A faces the experts' outputs, and B their inputs. PEFT has saved them both ways.

    An adapter's stacks are all turned alike, so any that is not square tells.
    """
    for stack, pair in pairs:
        if stack.widths[0] != stack.widths[1]:
            return bool(pair["A"].shape[1] != stack.widths[0])
    version = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version")))[:3]))
    if not pairs[0][0].is_transposed:
        return version < (0, 19, 1)
    if version < (0, 19):
        return False
    raise AdapterError(  # The answer depends on the release of transformers, which is not saved.
        "it adapts only a square projection of the experts, so its files do not show which side "
        "of it each factor faces. Merge it into the model with PEFT's merge_and_unload."
    )
