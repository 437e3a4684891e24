"""The towers that take tiles of one size: those of LLaVA, Gemma 3, Idefics 3 and SmolVLM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.buckets import fit
from vllm_neuron.frameworks.static.graph.ops import KnownOperators

# Tiles share a call only if each has at most this many patches, since attention grows fast.
_FEW_PATCHES, _SHARED_TILES = 1024, 4


class TileTower(torch.nn.Module):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        """``model`` is Hugging Face's base model, without its decoder."""
        super().__init__()
        self.model, self._dtype = model, dtype
        tower = model.config.vision_config
        self._side, self._patch = tower.image_size, tower.patch_size
        self._patches = (self._side // self._patch) ** 2
        self._batches = [1, _SHARED_TILES] if self._patches <= _FEW_PATCHES else [1]
        self._takes_masks = hasattr(model, "connector")  # Idefics 3 may pad a tile.

    def forward(self, pixels: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """Takes [tiles, 3, side, side], and each patch's position, which is -1 for padding."""
        with KnownOperators():
            return (self._features(pixels.to(self._dtype), positions).float(),)

    def _features(self, pixels: Tensor, positions: Tensor) -> Tensor:
        if self._takes_masks:
            tower, places = self.model.vision_model, positions.clamp(min=0).long()
            states = tower.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
            states = states + tower.embeddings.position_embedding(places)
            mask = torch.where(positions[:, None, None] < 0, -torch.inf, 0.0).to(self._dtype)
            mask = mask.expand(-1, -1, self._patches, -1)
            states = tower.encoder(inputs_embeds=states, attention_mask=mask)[0]
            features = self.model.connector(tower.post_layernorm(states))
        else:
            features = self.model.get_image_features(pixel_values=pixels)
            features = getattr(features, "pooler_output", features)  # As transformers 5 wraps them.
        return torch.stack(list(features))

    def examples(self) -> dict[str, tuple[Tensor, ...]]:
        return {f"vision_{batch}": self._blank(batch) for batch in self._batches}

    def calls(
        self, image: Mapping[str, Tensor], is_padded: bool
    ) -> Iterator[tuple[tuple[Tensor, ...], int]]:
        """Yields the inputs of each call, with how many of its output's rows are real."""
        pixels = image["pixel_values"].reshape(-1, 3, self._side, self._side)
        positions = self._positions(pixels, image.get("pixel_attention_mask"))
        for parts in zip(
            *(each.split(self._batches[-1]) for each in (pixels, positions)), strict=True
        ):
            count = len(parts[0])
            inputs = self._blank(fit(self._batches, count) if is_padded else count)
            for blank, part in zip(inputs, parts, strict=True):
                blank[:count] = part
            yield inputs, count

    def _blank(self, batch: int) -> tuple[Tensor, ...]:
        pixels = torch.zeros(batch, 3, self._side, self._side)
        return pixels, torch.zeros(batch, self._patches, dtype=torch.int32)

    def _positions(self, pixels: Tensor, pixel_mask: Tensor | None) -> Tensor:
        """Has the model's own code work out the positions, which it stretches in a padded tile."""
        count, side = len(pixels), self._side // self._patch
        if not self._takes_masks:
            return torch.zeros(count, self._patches)
        mask = torch.ones(count, side, side, dtype=torch.bool)
        if pixel_mask is not None:
            by_patch = pixel_mask.reshape(count, side, self._patch, side, self._patch)
            mask = by_patch.sum((2, 4)) > 0
        embeddings = self.model.vision_model.embeddings
        only_positions = SimpleNamespace(
            **vars(embeddings),
            patch_embedding=lambda _: torch.zeros(count, 1, side, side),
            position_embedding=lambda places: places[..., None].float(),
        )
        places = type(embeddings).forward(only_positions, pixels, mask)[..., 0]
        return torch.where(mask.flatten(1), places, -1)
