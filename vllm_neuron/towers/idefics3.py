"""Idefics 3 and SmolVLM, which cut an image into many tiles, and may pad a tile."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_neuron.towers.base import Cost, Fields, Inputs, Settings
from vllm_neuron.towers.tiles import TileTower

_LONGEST_SIDE = 4096


class Idefics3(TileTower):
    fields: ClassVar[Fields] = {"image": ("pixel_values", "pixel_attention_mask")}
    other_modules = ("text_model",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.fewest_tokens = self._patches // int(config.scale_factor) ** 2

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        """The image is scaled, up as well as down, and cut up. One more tile shows it whole."""
        size, side = settings["size"], settings["max_image_size"]["longest_edge"]
        shorter, longer = sorted((height, width))
        if settings.get("do_resize", True) and (edge := size.get("longest_edge")):
            shorter = int(edge / (longer / shorter))
            shorter, longer = max(shorter + shorter % 2, 1), edge
            if longer > _LONGEST_SIDE:
                shorter, longer = max(int(_LONGEST_SIDE / (longer / shorter)), 1), _LONGEST_SIDE
        elif settings.get("do_resize", True):
            shorter, longer = sorted((size["height"], size["width"]))
        tiles = 1
        if settings.get("do_image_splitting", True) and longer > side:
            along = math.ceil(longer / side)
            tiles += along * math.ceil(int(along * side / (longer / shorter)) / side)
        return Cost(tiles * self.fewest_tokens, max(tiles * side**2, shorter * longer))

    def _positions(self, model: Any, pixels: Tensor, inputs: Inputs) -> Tensor:
        """Has the model's own code work out the positions, which it stretches in a padded tile."""
        count, side = len(pixels), self._side // self._patch
        mask = torch.ones(count, side, side, dtype=torch.bool)
        if (pixel_mask := inputs.get("pixel_attention_mask")) is not None:
            mask = pixel_mask.reshape(count, side, self._patch, side, self._patch).sum((2, 4)) > 0
        embeddings = model.vision_model.embeddings
        only_positions = SimpleNamespace(
            **vars(embeddings),
            patch_embedding=lambda _: torch.zeros(count, 1, side, side),
            position_embedding=lambda places: places[..., None].float(),
        )
        places = type(embeddings).forward(only_positions, pixels, mask)[..., 0]
        return torch.where(mask.flatten(1), places, -1)

    def forward(self, model: Any, pixels: Tensor, positions: Tensor) -> Tensor:
        tower, places = model.vision_model, positions.clamp(min=0).long()
        states = tower.embeddings.patch_embedding(pixels.to(model.dtype)).flatten(2).transpose(1, 2)
        states = states + tower.embeddings.position_embedding(places)
        mask = torch.where(positions[:, None, None] < 0, -torch.inf, 0.0).to(model.dtype)
        mask = mask.expand(-1, -1, self._patches, -1)
        states = tower.encoder(inputs_embeds=states, attention_mask=mask)[0]
        vectors: Tensor = model.connector(tower.post_layernorm(states))
        return vectors
