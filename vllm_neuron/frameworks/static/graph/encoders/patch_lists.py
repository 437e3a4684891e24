"""The towers that take any number of patches: those of Qwen-VL and of Mistral 3 (Pixtral).

Their own code derives shapes from an image's size. So the host works out each patch's row and
column, and a graph runs the tower's layers on a padded list. The patches that merge into one token
are neighbours in that list.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_neuron.device.buckets import fit, geometric_buckets

_FEWEST_TOKENS = 128
_QUERIES_AT_ONCE = 1024  # This bounds the memory of the attention scores.
_QWEN_ROPE_BASE = 10_000.0


class PatchTower(torch.nn.Module):
    """What both families share. ``model`` is Hugging Face's base model, without its decoder."""

    def __init__(self, model: Any, dtype: torch.dtype, merge: int, most_tokens: int) -> None:
        super().__init__()
        self.model, self._dtype, self._merge = model, dtype, merge
        self._config = model.config.vision_config
        self._buckets = geometric_buckets(min(_FEWEST_TOKENS, most_tokens), most_tokens)

    @property
    def projection(self) -> Any:
        """The convolution that embeds a patch. Its stride is its size, so it is a linear layer."""
        raise NotImplementedError

    def examples(self) -> dict[str, tuple[Tensor, ...]]:
        return {f"vision_{tokens}": self._blank(tokens) for tokens in self._buckets}

    def calls(
        self, image: Mapping[str, Tensor], is_padded: bool
    ) -> Iterator[tuple[tuple[Tensor, ...], int]]:
        """Yields the inputs of the one call, with how many of its output's rows are real."""
        patches, height, width = self._patches(image)
        tokens = len(patches) // self._merge**2
        inputs = self._blank(fit(self._buckets, tokens) if is_padded else tokens)
        inputs[0][: len(patches)] = patches
        inputs[1][: len(patches)] = self._places(height, width)
        inputs[2][:] = torch.tensor([height, width])
        yield inputs, tokens

    def _patches(self, image: Mapping[str, Tensor]) -> tuple[Tensor, int, int]:
        """Returns the flattened patches, and the image's height and width in patches."""
        raise NotImplementedError

    def _places(self, height: int, width: int) -> Tensor:
        grid = torch.stack(torch.meshgrid(*map(torch.arange, (height, width)), indexing="ij"), -1)
        by_token = grid.reshape(height // self._merge, self._merge, -1, self._merge, 2)
        return by_token.transpose(1, 2).reshape(-1, 2)

    def _blank(self, tokens: int) -> tuple[Tensor, ...]:
        """Returns the patches, their rows and columns (-1 for padding), and the grid's size."""
        count = tokens * self._merge**2
        patches = torch.zeros(count, self.projection.weight[0].numel())
        return patches, torch.full((count, 2), -1.0), torch.ones(2)

    def _embedded(self, patches: Tensor) -> Tensor:
        weight = self.projection.weight.flatten(1)
        return functional.linear(patches.to(self._dtype), weight, self.projection.bias)


class QwenTower(PatchTower):
    @property
    def projection(self) -> Any:
        return self.model.visual.patch_embed.proj

    def forward(self, patches: Tensor, places: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        """Returns [tokens, width], with the vectors for the decoder's first layers side by side."""
        tower, heads, states = self.model.visual, self._config.num_heads, self._embedded(patches)
        if hasattr(tower, "pos_embed"):
            states = states + _interpolated(tower.pos_embed, places, size).to(states.dtype)
        frequencies = _frequencies(_QWEN_ROPE_BASE, states.shape[1] // heads // 2, places)
        angles = (places[:, :, None] * frequencies).flatten(1)
        whole = windows = places[:, 0].clamp(max=0)
        if window := getattr(tower, "window_size", 0):
            side = window // self._merge // self._config.patch_size * self._merge
            row, column = (places / side).floor().unbind(1)
            windows = row * len(places) + column
        deep, is_full = [], getattr(tower, "fullatt_block_indexes", ()).__contains__
        for index, block in enumerate(tower.blocks):
            parts = block.attn.qkv(block.norm1(states)).chunk(3, 1)
            groups = whole if is_full(index) else windows
            states = states + block.attn.proj(_attended(parts, heads, angles, groups))
            states = states + block.mlp(block.norm2(states))
            if index in getattr(tower, "deepstack_visual_indexes", ()):
                merger = tower.deepstack_merger_list[tower.deepstack_visual_indexes.index(index)]
                deep.append(merger(states))
        return (torch.cat([tower.merger(states), *deep], 1).float(),)

    def _patches(self, image: Mapping[str, Tensor]) -> tuple[Tensor, int, int]:
        _, height, width = map(int, image["image_grid_thw"].flatten())
        return image["pixel_values"], height, width


class PixtralTower(PatchTower):
    @property
    def projection(self) -> Any:
        return self.model.vision_tower.patch_conv

    def forward(self, patches: Tensor, places: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        tower, projector = self.model.vision_tower, self.model.multi_modal_projector
        heads, states = self._config.num_attention_heads, tower.ln_pre(self._embedded(patches))
        base = (getattr(self._config, "rope_parameters", None) or vars(self._config))["rope_theta"]
        # Rows and columns take the frequencies in turn.
        frequencies = _frequencies(base, states.shape[1] // heads, places).reshape(-1, 2).T
        angles, groups = (places[:, :, None] * frequencies).flatten(1), places[:, 0].clamp(max=0)
        by_layer = [states]
        for layer in tower.transformer.layers:
            attention, normed = layer.attention, layer.attention_norm(states)
            parts = [
                each(normed) for each in (attention.q_proj, attention.k_proj, attention.v_proj)
            ]
            states = states + attention.o_proj(_attended(parts, heads, angles, groups))
            by_layer.append(states := states + layer.feed_forward(layer.ffn_norm(states)))
        chosen = self.model.config.vision_feature_layer
        states = torch.cat(
            [by_layer[at] for at in ([chosen] if isinstance(chosen, int) else chosen)], 1
        )
        by_token = projector.norm(states).unflatten(0, (-1, self._merge**2)).transpose(1, 2)
        merged = projector.patch_merger.merging_layer(by_token.flatten(1))
        return (projector.linear_2(projector.act(projector.linear_1(merged))).float(),)

    def _patches(self, image: Mapping[str, Tensor]) -> tuple[Tensor, int, int]:
        pixels, side = image["pixel_values"], self._config.patch_size
        height, width = (each // side for each in pixels.shape[-2:])
        grid = pixels.reshape(3, height, side, width, side).permute(1, 3, 0, 2, 4).flatten(2)
        return grid[self._places(height, width).unbind(1)], height, width


def _frequencies(base: float, size: int, beside: Tensor) -> Tensor:
    frequencies: Tensor = base ** -(torch.arange(0, size, 2, device=beside.device).float() / size)
    return frequencies


def _attended(parts: Any, heads: int, angles: Tensor, groups: Tensor) -> Tensor:
    """Attention with RoPE among the patches that have the same value in ``groups``."""
    query, key, value = (each.unflatten(1, (heads, -1)).transpose(0, 1) for each in parts)
    cos, sin = angles.cos(), angles.sin()

    def rotated(states: Tensor) -> Tensor:
        first, second = states.float().chunk(2, -1)
        turned = first * cos - second * sin, second * cos + first * sin
        return torch.cat(turned, -1).to(states.dtype)

    query, key, mixed = rotated(query), rotated(key), []
    for queries, own in zip(
        query.split(_QUERIES_AT_ONCE, 1), groups.split(_QUERIES_AT_ONCE), strict=True
    ):
        scores = (queries @ key.mT).float() * query.shape[2] ** -0.5
        weights = torch.where(own[:, None] == groups, scores, -torch.inf).softmax(-1)
        mixed.append(weights.to(value.dtype) @ value)
    return torch.cat(mixed, 1).transpose(0, 1).flatten(1)


def _interpolated(table: Any, places: Tensor, size: Tensor) -> Tensor:
    """Stretches a square table of learned positions over the image, bilinearly."""
    last = round(table.num_embeddings**0.5) - 1
    points = places.clamp(min=0) * last / (size - 1).clamp(min=1)
    lower = points.floor()
    corners = (lower, 1 - (points - lower)), ((lower + 1).clamp(max=last), points - lower)
    terms = [
        table((rows[:, 0] * (last + 1) + columns[:, 1]).long()) * down[:, :1] * across[:, 1:]
        for rows, down in corners
        for columns, across in corners
    ]
    total: Tensor = sum(terms[1:], terms[0])
    return total
