"""Gives a Hugging Face model an adapter, so that it can be the reference for our tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from vllm_neuron.model.peft import Factors
from vllm_neuron.model.peft_experts import ROLES


def changes(model: Any, adapter: Mapping[str, Factors]) -> Iterator[tuple[Any, str, Factors]]:
    """Yields each changed weight's module and name, with factors whose product has its shape."""
    for name, (down, up) in adapter.items():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner if down.dim() == 3 else name)
        if isinstance(module, torch.nn.ModuleList):
            roles = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for expert, own_down, own_up in zip(module, down, up, strict=True):
                layers = {ROLES.get(key, key): each for key, each in expert.named_children()}
                for role, part in zip(roles, own_up.chunk(len(roles)), strict=True):
                    yield layers[role], "weight", Factors(own_down, part)
            continue
        if down.dim() == 3:
            is_transposed = getattr(module, "is_transposed", True)
        else:
            leaf, is_transposed = "weight", isinstance(module, Conv1D | torch.nn.Embedding)
        yield module, leaf, Factors(up.mT, down.mT) if is_transposed else Factors(down, up)


def merge(model: Any, adapter: Mapping[str, Factors]) -> None:
    """Changes the model for good. A head that was tied gets a weight of its own."""
    for module, leaf, factors in changes(model, adapter):
        _merge(leaf, factors, module)


@contextmanager
def applied(model: Any, adapter: Mapping[str, Factors]) -> Iterator[None]:
    """Applies the adapter for a while. The model may be too large for a second copy."""
    with ExitStack() as hooks:
        for module, leaf, factors in changes(model, adapter):
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_hook(partial(_add, factors)))
                continue
            restore = partial(_restore, leaf, getattr(module, leaf))
            hooks.enter_context(module.register_forward_pre_hook(partial(_merge, leaf, factors)))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def _merge(leaf: str, factors: Factors, module: Any, *_: Any) -> None:
    weight = getattr(module, leaf)
    merged = (weight + factors.up @ factors.down).to(weight.dtype)
    setattr(module, leaf, torch.nn.Parameter(merged, requires_grad=False))


def _restore(leaf: str, weight: Tensor, module: Any, *_: Any) -> None:
    setattr(module, leaf, weight)


def _add(factors: Factors, _: Any, inputs: Any, output: Tensor) -> Tensor:
    change: Tensor = inputs[0].float() @ factors.down.T @ factors.up.T
    return output + change.to(output.dtype)
