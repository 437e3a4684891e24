"""What the towers that take tiles of one size have in common. Their buckets count tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.device.buckets import fit
from vllm_neuron.towers.base import Fields, GraphInputs, Inputs, Tower, picture

# Tiles share a call only if each has at most this many patches, since attention grows fast.
_FEW_PATCHES, _SHARED_TILES = 1024, 4


class TileTower(Tower):
    """A subclass sets ``fewest_tokens`` to the tokens of one tile."""

    fields: ClassVar[Fields] = {"image": ("pixel_values",)}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._side, self._patch = config.vision_config.image_size, config.vision_config.patch_size
        self._patches = (self._side // self._patch) ** 2
        self._batches = [1, _SHARED_TILES] if self._patches <= _FEW_PATCHES else [1]

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        shape = tuple(inputs["pixel_values"].shape)
        together = math.prod(shape[:-3]) * self.bidirectional_tokens
        return together in (0, tokens) and shape[-3:] == (3, self._side, self._side)

    def buckets(self, max_len: int, most_patches: int) -> list[int]:
        return self._batches

    def blank(self, bucket: int) -> GraphInputs:
        return {
            "pixels": torch.zeros(bucket, 3, self._side, self._side),
            "positions": torch.zeros(bucket, self._patches, dtype=torch.int32),
        }

    def calls(
        self, model: Any, inputs: Inputs, buckets: Sequence[int]
    ) -> Iterator[tuple[GraphInputs, int]]:
        pixels = inputs["pixel_values"].reshape(-1, 3, self._side, self._side)
        positions, most = self._positions(model, pixels, inputs), self._batches[-1]
        for tiles, places in zip(pixels.split(most), positions.split(most), strict=True):
            count = len(tiles)
            call = self.blank(fit(buckets, count) if buckets else count)
            call["pixels"][:count], call["positions"][:count] = tiles, places
            yield call, count

    def _positions(self, model: Any, pixels: Tensor, inputs: Inputs) -> Tensor:
        """Returns each patch's position, or -1 for padding. Most families have no use for it."""
        return torch.zeros(len(pixels), self._patches)

    def forward(self, model: Any, pixels: Tensor, positions: Tensor) -> Tensor:
        features = model.get_image_features(pixel_values=pixels.to(model.dtype))
        features = getattr(features, "pooler_output", features)  # As transformers 5 wraps them.
        return torch.stack(list(features))

    def attention_shape(self, bucket: int) -> tuple[int, int]:
        return bucket, self._patches

    def samples(self, max_len: int) -> list[Inputs]:
        tile = picture(self._side)  # Several tiles may take another graph than one does.
        return [{"pixel_values": tile}, {"pixel_values": np.stack([-tile, tile])}]

    def random_call(self, bucket: int, chance: np.random.Generator) -> GraphInputs:
        positions = chance.integers(0, 4, (bucket, self._patches), np.int32)
        pixels = chance.standard_normal((bucket, 3, self._side, self._side), np.float32)
        return {"pixels": torch.tensor(pixels), "positions": torch.tensor(positions)}


def area(size: Any) -> int:
    """Returns the pixels of a size, in any of the forms that a processor's settings give it."""
    if isinstance(size, int):
        return size**2
    return int(math.prod(size.get(name) or size["shortest_edge"] for name in ("height", "width")))
