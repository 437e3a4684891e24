"""What the towers that take any number of patches have in common. Their buckets count tokens.

Their own code derives shapes from an image's size. So the host works out each patch's row and
column, and a graph runs the tower's layers on a padded list. The patches that merge into one token
are neighbours in that list.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vllm_neuron.device.buckets import fit, geometric_buckets
from vllm_neuron.towers.base import GraphInputs, Inputs, Tower, picture

_SMALLEST_BUCKET = 128
_QUERIES_AT_ONCE = 1024  # This bounds the memory of the attention scores.
_SAMPLE_TOKENS_A_SIDE = 8  # The check runs a sample on the host, whose time grows with it.


class PatchTower(Tower):
    def __init__(self, config: Any, merge: int, most_tokens: int, frames: int = 1) -> None:
        """One token stands for a square of patches with the side ``merge``."""
        super().__init__(config)
        self._merge, self._most_tokens = merge, most_tokens
        self._patch = config.vision_config.patch_size
        self._patch_values = frames * 3 * self._patch**2

    def _grid(self, inputs: Inputs) -> tuple[int, int]:
        """Returns the image's height and width in patches."""
        raise NotImplementedError

    def _listed(self, inputs: Inputs) -> Tensor:
        """Returns the flattened patches, in the order of ``_places``."""
        raise NotImplementedError

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        height, width = self._grid(inputs)
        is_even = not (height % self._merge or width % self._merge)
        return is_even and tokens == height * width // self._merge**2 <= self._most_tokens

    def buckets(self, max_len: int) -> list[int]:
        most = min(max_len, self._most_tokens)
        return geometric_buckets(min(_SMALLEST_BUCKET, most), most)

    def blank(self, bucket: int) -> GraphInputs:
        count = bucket * self._merge**2
        return {
            "patches": torch.zeros(count, self._patch_values),
            "places": torch.full((count, 2), -1.0),  # Each patch's row and column, or -1.
            "size": torch.ones(2),  # The grid's.
        }

    def calls(
        self, model: Any, inputs: Inputs, buckets: Sequence[int]
    ) -> Iterator[tuple[GraphInputs, int]]:
        patches, grid = self._listed(inputs), self._grid(inputs)
        tokens = len(patches) // self._merge**2
        call = self.blank(fit(buckets, tokens) if buckets else tokens)
        call["patches"][: len(patches)] = patches
        call["places"][: len(patches)] = self._places(*grid)
        call["size"][:] = torch.tensor(grid)
        yield call, tokens

    def _places(self, height: int, width: int) -> Tensor:
        grid = torch.stack(torch.meshgrid(*map(torch.arange, (height, width)), indexing="ij"), -1)
        by_token = grid.reshape(height // self._merge, self._merge, -1, self._merge, 2)
        return by_token.transpose(1, 2).reshape(-1, 2)

    def attention_shape(self, bucket: int) -> tuple[int, int]:
        return 1, bucket * self._merge**2

    def _sample_picture(self, max_len: int) -> Any:
        tokens = min(_SAMPLE_TOKENS_A_SIDE, math.isqrt(min(max_len, self._most_tokens)))
        return picture(tokens * self._merge * self._patch)

    def random_call(self, bucket: int, chance: np.random.Generator) -> GraphInputs:
        call, real = self.blank(bucket), bucket * self._merge**2 * 3 // 4
        call["places"][:real] = torch.tensor(chance.integers(0, 4, (real, 2)))
        call["patches"][:] = torch.tensor(chance.normal(size=call["patches"].shape))
        call["size"][:] = 4
        return call


def embedded(patches: Tensor, convolution: Any) -> Tensor:
    """The convolution's stride is its size, so it is a linear layer."""
    weight = convolution.weight.flatten(1)
    return functional.linear(patches.to(weight.dtype), weight, convolution.bias)


def rope_frequencies(base: float, size: int, beside: Tensor) -> Tensor:
    frequencies: Tensor = base ** -(torch.arange(0, size, 2, device=beside.device).float() / size)
    return frequencies


def attended(parts: Any, heads: int, angles: Tensor, groups: Tensor) -> Tensor:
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
