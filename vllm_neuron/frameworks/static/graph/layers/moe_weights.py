"""Gives every mixture of experts that we know the stacked form that experts.py computes.

transformers 5 has that form already, but for Llama 4. transformers 4 keeps a list of modules.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.layers import moe
from vllm_neuron.model.peft_experts import ROLES

# The model types whose experts we can trace under transformers 4.
TYPES_UNDER_TRANSFORMERS_4 = "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "llama4_text"
# These blocks of transformers 4 route by softmax and top-k.
_LISTED = re.compile(r"(Mixtral|Qwen2Moe|Qwen3Moe|Olmoe)SparseMoeBlock")
_LISTED_WEIGHT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")

Named = tuple[list[str], Tensor]


class Stacked(torch.nn.Module):
    """Takes the place of a list of gated MLPs."""

    has_gate = is_concatenated = True
    has_bias = is_transposed = False

    def __init__(self, listed: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = len(listed), listed[0].act_fn
        down = (listed[0].w2 if hasattr(listed[0], "w2") else listed[0].down_proj).weight
        shapes = {"gate_up_proj": (2 * down.shape[1], len(down)), "down_proj": down.shape}
        for name, shape in shapes.items():
            stack = down.new_empty(len(listed), *shape)
            self.register_parameter(name, torch.nn.Parameter(stack, requires_grad=False))
        for name, weight in () if down.is_meta else listed.named_parameters():
            index, leaf, _ = name.split(".")
            _place(self.state_dict(), int(index), leaf, weight.data)

    def _apply_gate(self, states: Tensor) -> Tensor:
        return _gated(self, states)


def make_static(model: Any, method: moe.Method) -> None:
    """Changes the model in place, so that experts.py computes its experts by that method."""
    for module in list(model.modules()):
        name = type(module).__name__
        if _LISTED.fullmatch(name) and isinstance(module.experts, torch.nn.ModuleList):
            module.experts = Stacked(module.experts)
            module.forward = MethodType(_softmax_block, module)
        elif name == "Llama4TextMoe":
            layout = {"has_gate": True, "is_concatenated": True, "is_transposed": True}
            vars(module.experts).update(layout, has_bias=False)
            module.experts._apply_gate = MethodType(_gated, module.experts)
            module.forward = MethodType(_llama4_block, module)
        elif moe.is_stacked(module):
            module.num_experts = len(module.down_proj)
            module.forward = MethodType(moe.forward, module)
    for stacked in filter(moe.is_stacked, model.modules()):
        stacked.method = method


def static_copy(shared: Any, dtype: torch.dtype, method: moe.Method) -> Any:
    """Returns a copy of a meta model with its lists of experts stacked, or None if it has none.

    Making their thousands of modules a second time would take seconds.
    """
    blocks = (each for each in shared.modules() if _LISTED.fullmatch(type(each).__name__))
    lists = [each.experts for each in blocks if isinstance(each.experts, torch.nn.ModuleList)]
    if not lists:
        return None
    model = copy.deepcopy(shared, {id(each): each for each in lists})
    make_static(model, method)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def unknown_experts(model: Any) -> str | None:
    """Returns the class of a block whose experts ``make_static`` has left as they were."""
    for block in model.modules():
        listed = getattr(block, "experts", None)
        if isinstance(listed, torch.nn.Module) and not moe.is_stacked(listed):
            return type(block).__name__
        if type(block).__name__.endswith("ParallelExperts"):
            return type(block).__name__
    return None


def restacked(model: Any, tensors: Iterable[Named]) -> Iterator[Named]:
    """Passes a checkpoint's tensors on, but collects those of each list that ``model`` stacks."""
    owners = {name: each for name, each in model.named_modules() if isinstance(each, Stacked)}
    stacks: dict[str, dict[str, Tensor]] = {}
    arrived: Counter[str] = Counter()
    for names, tensor in tensors:
        found = _LISTED_WEIGHT.fullmatch(names[0])
        if not found or (owner := found[1]) not in owners:
            yield names, tensor
            continue
        if owner not in stacks:
            wanted = owners[owner].named_parameters()
            stacks[owner] = {name: torch.empty_like(each, device="cpu") for name, each in wanted}
        _place(stacks[owner], int(found[2]), found[3], tensor)
        arrived[owner] += 1
        if arrived[owner] == 3 * owners[owner].num_experts:
            yield from (([f"{owner}.{name}"], each) for name, each in stacks.pop(owner).items())


def _place(stacks: dict[str, Tensor], index: int, leaf: str, weight: Tensor) -> None:
    gate, up = stacks["gate_up_proj"][index].chunk(2)
    places = {"gate_proj": gate, "up_proj": up, "down_proj": stacks["down_proj"][index]}
    places[ROLES.get(leaf, leaf)].copy_(weight)


def _gated(module: Any, states: Tensor) -> Tensor:
    gate, up = states.chunk(2, -1)
    product: Tensor = module.act_fn(gate) * up
    return product


def _softmax_block(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden.flatten(0, -2)
    logits = block.gate(tokens)
    weights, indices = logits.softmax(-1, dtype=torch.float32).topk(block.top_k)
    if getattr(block, "norm_topk_prob", True):
        weights = weights / weights.sum(-1, keepdim=True)
    output = moe.forward(block.experts, tokens, indices, weights)
    if hasattr(block, "shared_expert"):
        output = output + block.shared_expert(tokens) * block.shared_expert_gate(tokens).sigmoid()
    return output.view(hidden.shape), logits


def _llama4_block(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 weighs a token before it enters an expert, where other models do so afterwards."""
    tokens = hidden.flatten(0, -2)
    logits = torch.nn.functional.linear(tokens, block.router.weight)
    scores, indices = logits.topk(block.top_k)
    scales = scores.float().sigmoid().to(tokens.dtype)
    routed = moe.mixed(block.experts, tokens, indices, torch.ones_like(scores), scales)
    return block.shared_expert(tokens) + routed, logits
