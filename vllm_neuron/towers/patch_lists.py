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

from vllm_neuron.device.buckets import fit, round_up
from vllm_neuron.towers.attention import attended, by_head, rotated
from vllm_neuron.towers.base import GraphInputs, Inputs, Tower, picture

_LANES = 128
# A graph of up to this many patches takes little longer than reading the weights does.
_FEW_PATCHES = 512
_SAMPLE_TOKENS_A_SIDE = 8  # The check runs a sample on the host, whose time grows with it.


class PatchTower(Tower):
    def __init__(self, config: Any, merge: int, most_tokens: int, frames: int = 1) -> None:
        """One token stands for a square of patches with the side ``merge``."""
        super().__init__(config)
        self._merge, self.most_tokens = merge, most_tokens
        self._patch = config.vision_config.patch_size
        self._patch_values = frames * 3 * self._patch**2

    def _grid(self, inputs: Inputs) -> tuple[int, int]:
        """Returns the image's height and width in patches."""
        raise NotImplementedError

    def _frames(self, inputs: Inputs) -> int:
        """Returns how many such grids there are. Each attends only to itself."""
        return 1

    def _listed(self, inputs: Inputs) -> Tensor:
        """Returns the flattened patches in the order of ``_places``, frame after frame."""
        raise NotImplementedError

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        height, width = self._grid(inputs)
        is_even = not (height % self._merge or width % self._merge)
        each = self.smallest_bucket(inputs)
        return is_even and tokens == self._frames(inputs) * each and each <= self.most_tokens

    def buckets(self, max_len: int, most_patches: int) -> list[int]:
        """Each graph does at least half the work of the next, so padding never wastes more.

        Attention's share of the work grows with the patches. At the rates that were measured on
        Trn1, it equals the weights' share when there are about as many as the tower is wide.
        """
        per_token, width = self._merge**2, self.width_and_heads[0]
        sizes = [min(max_len, self.most_tokens, most_patches // per_token)]
        while (patches := sizes[0] * per_token) > _FEW_PATCHES:
            half_work = patches * (width + patches) / 2
            fewer = math.ceil((math.sqrt(width**2 + 4 * half_work) - width) / 2 / per_token)
            sizes.insert(0, round_up(fewer, _LANES // per_token))
        return sizes

    def smallest_bucket(self, inputs: Inputs) -> int:
        return int(math.prod(self._grid(inputs)) // self._merge**2)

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
        grid, tokens = self._grid(inputs), self.smallest_bucket(inputs)
        for patches in self._listed(inputs).split(math.prod(grid)):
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
        tokens = min(_SAMPLE_TOKENS_A_SIDE, math.isqrt(min(max_len, self.most_tokens)))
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


def attended_with_rope(parts: Any, heads: int, angles: Tensor, groups: Tensor) -> Tensor:
    """``parts`` are the queries, the keys and the values, each as [patches, heads x size]."""
    query, key, value = (by_head(each, heads) for each in parts)
    return attended(rotated(query, angles), rotated(key, angles), value, groups)
