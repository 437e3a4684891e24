"""Products with a weight that may be held in 8 bits, or be one core's share of its inputs.

An 8-bit weight ``name`` is held as the int8 ``name_codes`` and a ``name_scale`` for each output.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor


def patch(layer: Any) -> None:
    """Gives a linear layer our forward method. Any other module is left alone."""
    if type(layer) is torch.nn.Linear:
        vars(layer)["forward"] = MethodType(_forward, layer)


def weight_of(module: Any, name: str, rows: Tensor | None = None) -> Tensor:
    """Returns a weight in floats, or only those ``rows`` of its first dimension."""

    def get(suffix: str) -> Tensor:
        tensor: Tensor = getattr(module, name + suffix)
        return tensor if rows is None else tensor.index_select(0, rows)

    if hasattr(module, name):
        return get("")
    scale = get("_scale")
    return get("_codes").to(scale.dtype) * scale


def summed(module: Any, part: Tensor) -> Tensor:
    """Adds up the cores' results, if the module is split by its inputs.

    The sum has the type of its parts. In float32 the links would carry twice the bytes, and no work
    overlaps with them.
    """
    cores = getattr(module, "cores", None)
    return cores.sum(part) if cores else part


def _forward(layer: Any, states: Tensor) -> Tensor:
    # In float16, a product with the bare codes could overflow.
    if hasattr(layer, "weight") or states.dtype == torch.float16:
        output = states @ weight_of(layer, "weight").to(states.dtype).T
    else:
        output = states @ layer.weight_codes.to(states.dtype).T * layer.weight_scale.T
    output = summed(layer, output)
    return output if layer.bias is None else output + layer.bias
