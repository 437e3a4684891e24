"""Splits the layers that a model's own ``tp_plan`` names."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch

from vllm_neuron.model.architecture import ModelDims, has_attention_registry

_KEY_OR_VALUE = "k_proj", "v_proj"
_NUMBER = re.compile(r"\b\d+\b")
_ATTENTION = re.compile(r"attn|attention")


@dataclass(frozen=True)
class Split:
    """How one layer's weight is divided among the cores."""

    # A "column" layer is split by its outputs, and feeds a "row" layer, which is split by its
    # inputs. A "gathered" layer is split by its outputs, which are then gathered so that each core
    # has them all. An "embedding" is split along its width, and gathered likewise.
    kind: str
    pieces: int  # There are fewer pieces than cores if several cores need the same key/value head.

    @property
    def dim(self) -> int:
        return 1 if self.kind in ("row", "embedding") else 0


def has_plan(model: Any) -> bool:
    return bool(getattr(model.config, "base_model_tp_plan", None))


def styles(model: Any) -> dict[str, dict[str, str]]:
    """Returns the style of each linear layer in the plan, by its block's name and then its own."""
    declared = getattr(model.config, "base_model_tp_plan", None) or {}

    @functools.cache
    def style_of(pattern: str) -> str | None:
        found = [style for each, style in declared.items() if f".{pattern}".endswith(f".{each}")]
        return found[-1] if found else None

    blocks: dict[str, dict[str, str]] = defaultdict(dict)
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and (style := style_of(_NUMBER.sub("*", name))):
            block, _, layer = name.rpartition(".")
            blocks[block][layer] = style
    return blocks


def plan(model: Any, shape: ModelDims, tp: int, skipped: Container[str] = ()) -> dict[str, Split]:
    """Returns each layer's Split by module name, except in the ``skipped`` blocks."""
    if tp == 1:
        return {}
    head, embedding, splits = model.get_output_embeddings(), model.get_input_embeddings(), {}
    for name, module in model.named_modules():
        if module is head and type(module) is torch.nn.Linear:
            splits[name] = Split("gathered", tp)
        elif module is embedding:
            splits[name] = Split("embedding", tp)
    blocks = {name: layers for name, layers in styles(model).items() if name not in skipped}
    # Older attention code has its number of heads built in, so it cannot run on a share of them.
    counts_its_heads = not has_attention_registry(model)
    for block, layers in blocks.items():
        paired = _paired(model.get_submodule(block), layers, tp)
        if _ATTENTION.search(block):
            paired = {} if counts_its_heads else paired
            paired = _by_heads(model.get_submodule(block), paired, shape, tp, head is not None)
        splits |= {f"{block}.{layer}": paired.get(layer, Split("gathered", tp)) for layer in layers}
    return splits


def is_head_norm(name: str, parameter: torch.Tensor, head_size: int) -> bool:
    """Whether an attention block's parameter treats all heads alike. Others may mix the heads."""
    return "." in name and parameter.shape == (head_size,)


def _paired(block: Any, styles: dict[str, str], tp: int) -> dict[str, Split]:
    """Returns column and row Splits for the layers of an attention or MLP block.

    The result is empty unless each core can run its own share of the block from end to end, and the
    caller then gathers every layer. That includes styles which split a whole input by rows, because
    one trace cannot take another slice on each core.
    """
    kinds = {"colwise": "column", "rowwise": "row"}
    if set(styles.values()) != set(kinds):
        return {}
    splits = {layer: Split(kinds[style], tp) for layer, style in styles.items()}
    widths = (getattr(block, layer).weight.shape[each.dim] for layer, each in splits.items())
    return {} if any(width % tp for width in widths) else splits


def _by_heads(
    block: Any, splits: dict[str, Split], shape: ModelDims, tp: int, regroups: bool
) -> dict[str, Split]:
    """Adjusts an attention block's Splits to fall between heads, or returns none if they cannot.

    With more cores than key/value heads, those heads are replicated. That changes how many query
    heads share one, which only our attention function allows for. ``regroups`` says that it is
    used.
    """
    others = (each for each in block.named_parameters() if each[0].partition(".")[0] not in splits)
    if shape.heads % tp or not all(
        is_head_norm(name, each, shape.head_dim) for name, each in others
    ):
        return {}
    if shape.kv_heads % tp == 0:
        return splits
    if tp % shape.kv_heads or not regroups or not set(_KEY_OR_VALUE) <= set(splits):
        return {}
    return splits | dict.fromkeys(_KEY_OR_VALUE, Split("column", shape.kv_heads))
