"""Pixtral's tower, as Mistral 3 has it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_neuron.towers.attention import rope_frequencies
from vllm_neuron.towers.base import Cost, Fields, Inputs, Settings, Size
from vllm_neuron.towers.patch_lists import PatchTower, attended_with_rope, embedded


class Pixtral(PatchTower):
    # vLLM has already cropped each image to its image_sizes.
    fields: ClassVar[Fields] = {"image": ("pixel_values",)}

    def __init__(self, config: Any) -> None:
        tower, merge = config.vision_config, config.spatial_merge_size
        super().__init__(config, merge, math.ceil(tower.image_size / tower.patch_size / merge) ** 2)

    def costs(self, own: Settings, given: Settings, sizes: Sequence[Size]) -> list[Cost]:
        """The processor pads every image of a prompt to the greatest height and width of any."""
        settings, side, grids = self._settings(own, given), self._patch * self._merge, []
        for height, width in sizes:
            ratio, size = 1.0, settings["size"]
            if settings.get("do_resize", True):
                edge = size.get("longest_edge")
                ratio = max(height / (edge or size["height"]), width / (edge or size["width"]), 1)
            grids.append([math.ceil(math.floor(each / ratio) / side) for each in (height, width)])
        padded = math.prod(max(each) * side for each in zip(*grids, strict=True))
        return [Cost(rows * columns, padded) for rows, columns in grids]

    def _grid(self, inputs: Inputs) -> tuple[int, int]:
        *_, height, width = inputs["pixel_values"].shape
        return height // self._patch, width // self._patch

    def _listed(self, inputs: Inputs) -> Tensor:
        height, width = self._grid(inputs)
        pixels: Tensor = inputs["pixel_values"].reshape(3, height, self._patch, width, self._patch)
        return pixels.permute(1, 3, 0, 2, 4).flatten(2)[self._places(height, width).unbind(1)]

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        shape = 3, *(each * self._patch for each in self._grid(inputs))
        return super().fits(inputs, tokens) and tuple(inputs["pixel_values"].shape) == shape

    def forward(self, model: Any, patches: Tensor, places: Tensor, size: Tensor) -> Tensor:
        tower, projector = model.vision_tower, model.multi_modal_projector
        config, states = (
            self.config.vision_config,
            tower.ln_pre(embedded(patches, tower.patch_conv)),
        )
        heads = config.num_attention_heads
        base = (getattr(config, "rope_parameters", None) or vars(config))["rope_theta"]
        # Rows and columns take the frequencies in turn.
        frequencies = rope_frequencies(base, states.shape[1] // heads, places).reshape(-1, 2).T
        angles, groups = (places[:, :, None] * frequencies).flatten(1), places[:, 0].clamp(max=0)
        by_layer = [states]
        for layer in tower.transformer.layers:
            own, normed = layer.attention, layer.attention_norm(states)
            parts = own.q_proj(normed), own.k_proj(normed), own.v_proj(normed)
            states = states + own.o_proj(attended_with_rope(parts, heads, angles, groups))
            by_layer.append(states := states + layer.feed_forward(layer.ffn_norm(states)))
        chosen = self.config.vision_feature_layer
        chosen = [chosen] if isinstance(chosen, int) else chosen
        states = torch.cat([by_layer[at] for at in chosen], 1)
        by_token = projector.norm(states).unflatten(0, (-1, self._merge**2)).transpose(1, 2)
        merged = projector.patch_merger.merging_layer(by_token.flatten(1))
        vectors: Tensor = projector.linear_2(projector.act(projector.linear_1(merged)))
        return vectors

    def samples(self, max_len: int) -> list[Inputs]:
        return [{"pixel_values": self._sample_picture(max_len)}]
