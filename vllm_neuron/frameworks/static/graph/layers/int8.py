"""Holds a model's large weights as int8, with a scale for each output. linear.py uses them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.layers import linear, moe
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan

# Routers and gates are small, and rounding them would change which way a token goes. Latent
# attention reads kv_b_proj's weight itself.
_KEPT_IN_FLOAT = re.compile(r".*\.(router(\..*)?|gate|\w+_gate|in_proj_(a|b|ba)|kv_b_proj)")
_LARGEST_CODE = 127
_ELEMENTS_AT_ONCE = 1 << 22


def input_dims(model: Any) -> dict[str, int]:
    """Returns the weights to quantize, each with the dimension of its inputs."""
    dims, head = {}, model.get_output_embeddings()
    for name, module in model.named_modules():
        if moe.is_stacked(module):
            for leaf in moe.first_projection(module), "down_proj":
                dims[f"{name}.{leaf}"] = 1 if module.is_transposed else 2
        elif type(module) is torch.nn.Linear and module is not head:
            dims |= {} if _KEPT_IN_FLOAT.fullmatch(name) else {f"{name}.weight": 1}
    return dims


def quantize(weight: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns the codes, and scales that have a length of 1 in ``dim``."""
    codes, scales = _unset(weight, dim)
    rows = max(_ELEMENTS_AT_ONCE // weight[0].numel(), 1)  # This bounds the float32 copies.
    for part, code, scale in zip(
        *(each.split(rows) for each in (weight, codes, scales)), strict=True
    ):
        largest = part.abs().amax(dim, keepdim=True).float()
        scale.copy_((largest / _LARGEST_CODE).clamp(min=torch.finfo(scale.dtype).tiny))
        code.copy_((part.float() / scale.float()).round_().clamp_(-_LARGEST_CODE, _LARGEST_CODE))
    return codes, scales


def convert(model: Any, keeps_values: bool) -> None:
    """Replaces the model's weights. Tracing needs only their shapes, and not their values."""
    for name, dim in input_dims(model).items():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        tensors = (quantize if keeps_values else _unset)(getattr(module, leaf).data, dim)
        delattr(module, leaf)
        for suffix, tensor in zip(("_codes", "_scale"), tensors, strict=True):
            module.register_parameter(leaf + suffix, torch.nn.Parameter(tensor, False))
        linear.patch(module)


def shards(plan: Plan, name: str, weight: Tensor, dim: int) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields the names that take the weight's place, with each core's tensor."""
    codes, scales = quantize(weight, dim)
    is_by_inputs = name in plan.sharded_dims and plan.sharded_dims[name].dim == dim
    yield f"{name}_codes", plan.shards(name, codes)
    yield f"{name}_scale", [scales] * plan.tp if is_by_inputs else plan.shards(name, scales)


def _unset(weight: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    codes = torch.empty(weight.shape, dtype=torch.int8)
    return codes, weight.new_empty(weight.narrow(dim, 0, 1).shape)
