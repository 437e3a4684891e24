"""How a Hugging Face model is split over cores, from its own ``tp_plan``."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from vllm_neuron.model.architecture import Shape, takes_our_attention

_KEY_OR_VALUE = "k_proj", "v_proj"
_ATTENTION = re.compile(r"attn|attention")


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
    counts_its_heads = not takes_our_attention(model)  # Older attention has the number built in.
    for block, layers in blocks.items():
        paired = _paired(model.get_submodule(block), layers, tp)
        if _ATTENTION.search(block):
            paired = {} if counts_its_heads else paired
            paired = _by_heads(model.get_submodule(block), paired, shape, tp, head is not None)
        splits |= {f"{block}.{layer}": paired.get(layer, Split("gathered", tp)) for layer in layers}
    return splits


def _paired(block: Any, styles: dict[str, str], tp: int) -> dict[str, Split]:
    """Empty unless each core can run its own share of the block from end to end.

    NxD's layer for a row split of a whole input takes rank 0's slice on every core, so styles
    that need it are gathered instead.
    """
    kinds = {"colwise": "column", "rowwise": "row"}
    if set(styles.values()) != set(kinds):
        return {}
    splits = {layer: Split(kinds[style], tp) for layer, style in styles.items()}
    widths = (getattr(block, layer).weight.shape[each.dim] for layer, each in splits.items())
    return {} if any(width % tp for width in widths) else splits


def _by_heads(
    block: Any, splits: dict[str, Split], shape: Shape, tp: int, regroups: bool
) -> dict[str, Split]:
    """Attention splits between heads. Only ours ``regroups`` them, so that keys can be copied."""
    others = (
        each for name, each in block.named_parameters() if name.partition(".")[0] not in splits
    )
    if shape.heads % tp or any(each.shape != (shape.head_dim,) for each in others):
        return {}
    if shape.kv_heads % tp == 0:
        return splits
    if tp % shape.kv_heads or not regroups or not set(_KEY_OR_VALUE) <= set(splits):
        return {}
    return splits | dict.fromkeys(_KEY_OR_VALUE, Split("column", shape.kv_heads))


def key_pieces(splits: dict[str, Split], attention: str | None = None) -> int:
    """Into how many pieces that module's key and value heads go. With no name, any layer's."""
    found = (
        split.pieces
        for name, split in splits.items()
        if split.kind == "column"
        and (name.startswith(f"{attention}.") if attention else _ATTENTION.search(name))
    )
    return min(found, default=1)


def parameters_per_core(model: Any, splits: dict[str, Split]) -> int:
    """With the padding. A tied head is a tensor of its own once the model is split."""
    total = 0
    for name, parameter in model.named_parameters(remove_duplicate=not splits):
        layer, _, leaf = name.rpartition(".")
        split, count = splits.get(layer), parameter.numel()
        if split and (leaf == "weight" or (leaf == "bias" and split.dim == 0)):
            whole = parameter.shape[split.dim]
            count = count // whole * split.width(whole)
        total += count
    return total
