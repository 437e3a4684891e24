"""How a Hugging Face model is split over cores, from its own ``tp_plan``."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from vllm_neuron.device.model import Shape

_KEY_OR_VALUE = "k_proj", "v_proj"


@dataclass(frozen=True)
class Split:
    """Of one layer's weight."""

    # "column" and "row" pair up around a block. A "gathered" layer gives each core its whole
    # output, and an "embedding" is gathered along its width.
    kind: str
    pieces: int  # Fewer than the cores, where several need the same key or value head.

    @property
    def dim(self) -> int:
        return 1 if self.kind in ("row", "embedding") else 0

    def width(self, whole: int) -> int:
        return -(-whole // self.pieces)

    def shard(self, tensor: torch.Tensor, dim: int, rank: int, tp: int) -> torch.Tensor:
        """A copy, padded with zeros."""
        width = self.width(tensor.shape[dim])
        start = min(rank * self.pieces // tp * width, tensor.shape[dim])
        own = tensor.narrow(dim, start, min(width, tensor.shape[dim] - start))
        shard = tensor.new_zeros(*tensor.shape[:dim], width, *tensor.shape[dim + 1 :])
        shard.narrow(dim, 0, own.shape[dim]).copy_(own)
        return shard


def has_plan(model: Any) -> bool:
    return bool(getattr(model.config, "base_model_tp_plan", None))


def plan(model: Any, shape: Shape, tp: int) -> dict[str, Split]:
    """By module name. A layer that is not listed is whole on every core."""
    if tp == 1:
        return {}
    blocks: dict[str, dict[str, str]] = defaultdict(dict)
    styles = {
        re.compile(r"(.*\.)?" + re.escape(pattern).replace(r"\*", r"\d+")): style
        for pattern, style in model.config.base_model_tp_plan.items()
    }
    head, embedding, splits = model.get_output_embeddings(), model.get_input_embeddings(), {}
    for name, module in model.named_modules():
        if module is head and type(module) is torch.nn.Linear:
            splits[name] = Split("gathered", tp)
        elif module is embedding:
            splits[name] = Split("embedding", tp)
        elif type(module) is torch.nn.Linear:
            for pattern, style in styles.items():
                if pattern.fullmatch(name):
                    block, _, layer = name.rpartition(".")
                    blocks[block][layer] = style
    for block, layers in blocks.items():
        paired = _paired(model.get_submodule(block), layers, shape, tp, has_cache=head is not None)
        splits |= {f"{block}.{layer}": paired.get(layer, Split("gathered", tp)) for layer in layers}
    return splits


def _paired(
    block: Any, styles: dict[str, str], shape: Shape, tp: int, has_cache: bool
) -> dict[str, Split]:
    """Empty unless each core can run its own share of the block from end to end.

    NxD's layer for a row split of a whole input takes rank 0's slice on every core, so styles
    that need it are gathered instead.
    """
    if set(styles.values()) != {"colwise", "rowwise"}:
        return {}
    splits = {
        layer: Split("row" if style == "rowwise" else "column", tp)
        for layer, style in styles.items()
    }
    if set(_KEY_OR_VALUE) <= set(styles):
        per_head = (
            each.shape != (shape.head_dim,)
            for name, each in block.named_parameters()
            if name.partition(".")[0] not in styles
        )
        if shape.heads % tp or any(per_head):
            return {}
        if shape.kv_heads % tp:
            if tp % shape.kv_heads or not has_cache:  # Only our attention regroups the heads.
                return {}
            splits |= dict.fromkeys(_KEY_OR_VALUE, Split("column", shape.kv_heads))
    elif any("norm" in name for name, _ in block.named_parameters()):
        return {}
    sizes = (
        (getattr(block, layer).weight.shape[each.dim], each.pieces)
        for layer, each in splits.items()
    )
    return {} if any(size % pieces for size, pieces in sizes) else splits


def key_pieces(splits: dict[str, Split], attention: str) -> int:
    """Into how many pieces that module's key and value heads go."""
    split = splits.get(f"{attention}.k_proj")
    return split.pieces if split and split.kind == "column" else 1


def parameters_per_core(model: Any, splits: dict[str, Split]) -> int:
    total = 0
    for name, parameter in model.named_parameters(remove_duplicate=not splits):
        split = splits.get(name.removesuffix(".weight"))
        total += parameter.numel() // (split.pieces if split else 1)
    return total
