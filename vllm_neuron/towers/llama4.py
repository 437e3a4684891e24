"""Llama 4, whose own tower rotates with complex numbers, which torch-xla cannot lower."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.image_utils import SizeDict

from vllm_neuron.towers.attention import attended, rotated
from vllm_neuron.towers.base import Cost, Settings
from vllm_neuron.towers.tiles import TileTower


class Llama4(TileTower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.fewest_tokens = round(self._patches * config.vision_config.pixel_shuffle_ratio**2)

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        """The image is fitted to a grid of tiles. If there are several, one more shows it whole."""
        suffix = "_fast" * transformers.__version__.startswith("4.")
        own = importlib.import_module(f"transformers.models.llama4.image_processing_llama4{suffix}")
        tile = SizeDict(height=self._side, width=self._side)
        grids = torch.tensor(own.find_supported_resolutions(settings["max_patches"], tile))
        grid = own.get_best_fit((height, width), grids, settings.get("resize_to_max_canvas", False))
        tiles = int(grid.prod()) // self._side**2
        tiles += tiles > 1
        return Cost(tiles * self.fewest_tokens, tiles * self._side**2)

    def make_model(self, **options: Any) -> Any:
        model = super().make_model(**options)
        tower = model.vision_model
        tower.register_buffer("angles", tower.rotary_embedding.freqs_ci.angle()[:, 0], False)
        del tower.rotary_embedding
        return model

    def forward(self, model: Any, pixels: Tensor, positions: Tensor) -> Tensor:
        """The tiles of a call attend as so many more heads, so the patches come first here."""
        tower, count, across = model.vision_model, len(pixels), self._side // self._patch
        patches = pixels.to(model.dtype).reshape(count, 3, across, self._patch, across, self._patch)
        patches = patches.permute(2, 4, 0, 1, 3, 5).reshape(across**2, count, -1)
        states = tower.patch_embedding.linear(patches)
        states = torch.cat([states, tower.class_embedding.expand(1, count, -1)])
        states = tower.layernorm_pre(states + tower.positional_embedding_vlm[:, None])

        def turned(heads: Tensor) -> Tensor:
            """It pairs neighbouring values. Reordering queries and keys alike changes no score."""
            return rotated(heads.unflatten(2, (-1, 2)).mT.flatten(2), tower.angles)

        for layer in tower.model.layers:
            own, normed = layer.self_attn, layer.input_layernorm(states)
            query, key, value = (
                projection(normed).reshape(len(states), -1, own.head_dim)
                for projection in (own.q_proj, own.k_proj, own.v_proj)
            )
            mixed = attended(turned(query), turned(key), value, groups=None)
            states = states + own.o_proj(mixed.reshape(states.shape))
            states = states + layer.mlp(layer.post_attention_layernorm(states))
        states = tower.layernorm_post(states)[:-1].transpose(0, 1).contiguous()
        vectors: Tensor = model.multi_modal_projector(tower.vision_adapter(states))
        return vectors
