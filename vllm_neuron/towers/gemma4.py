"""Gemma 4, whose processor scales every image to a budget of tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.towers.attention import attended, by_head, rotated
from vllm_neuron.towers.base import Cost, Fields, Inputs, Settings
from vllm_neuron.towers.patch_lists import PatchTower

_BUDGET = "max_soft_tokens"


class Gemma4(PatchTower):
    # vLLM has renamed the processor's image_position_ids.
    fields: ClassVar[Fields] = {"image": ("pixel_values", "pixel_position_ids")}
    other_modules = "language_model", "audio_tower", "embed_audio"
    size_advice = f"Start the server with the largest {_BUDGET} in --mm-processor-kwargs."

    def __init__(self, config: Any) -> None:
        tower, text = config.vision_config, config.get_text_config()
        most = getattr(config, "vision_soft_tokens_per_image", 280)
        super().__init__(config, tower.pooling_kernel_size, most)
        self.bidirectional_tokens = most * (text.use_bidirectional_attention == "vision")
        # The embeddings of each layer are looked up by the token, even in an image.
        self.placeholder_id = text.pad_token_id or 0

    @classmethod
    def config_changes(cls, given: Settings) -> dict[str, Any]:
        budget = (given.get("images_kwargs") or {}).get(_BUDGET) or given.get(_BUDGET)
        return {"vision_soft_tokens_per_image": budget} if budget else {}

    @classmethod
    def why_unsupported(cls, config: Mapping[str, Any]) -> str | None:
        tower = config["vision_config"]
        if tower.get("num_key_value_heads") != tower.get("num_attention_heads"):
            return "we lack Gemma 4's tower with heads that share their keys"
        return None

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        from transformers.models.gemma4.image_processing_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        patches = settings[_BUDGET] * self._merge**2
        if settings.get("do_resize", True):
            sizes = height, width, self._patch, patches, self._merge
            height, width = get_aspect_ratio_preserving_size(*sizes)
        return Cost(height * width // (self._patch * self._merge) ** 2, patches * self._patch**2)

    def _grid(self, inputs: Inputs) -> tuple[int, int]:
        """The processor lists the patches row by row, and then pads the list."""
        column, row = np.asarray(inputs["pixel_position_ids"]).max(0)
        return int(row) + 1, int(column) + 1

    def _listed(self, inputs: Inputs) -> Tensor:
        height, width = self._grid(inputs)
        rows, columns = self._places(height, width).unbind(1)
        patches: Tensor = inputs["pixel_values"][rows * width + columns]
        return patches

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        count, values = inputs["pixel_values"].shape
        has_all = count >= tokens * self._merge**2 and values == self._patch_values
        return has_all and super().fits(inputs, tokens)

    def is_bidirectional(self, is_sliding: bool) -> bool:
        return bool(self.bidirectional_tokens and is_sliding)

    def forward(self, model: Any, patches: Tensor, places: Tensor, size: Tensor) -> Tensor:
        tower, heads = model.vision_tower, self.config.vision_config.num_attention_heads
        row, column = places.unbind(1)
        across_and_down = torch.stack([column, row], 1).long()
        states = tower.patch_embedder(patches, across_and_down, row < 0)
        frequencies = tower.encoder.rotary_emb.inv_freq.float()

        def turned(heads: Tensor) -> Tensor:
            """The first half of a head turns with the column, and the second with the row."""
            halves = zip(heads.chunk(2, -1), (column, row), strict=True)
            return torch.cat([rotated(half, at[:, None] * frequencies) for half, at in halves], -1)

        for layer in tower.encoder.layers:
            own, normed = layer.self_attn, layer.input_layernorm(states)
            query = turned(own.q_norm(by_head(own.q_proj(normed), heads)))
            key = turned(own.k_norm(by_head(own.k_proj(normed), heads)))
            value = own.v_norm(by_head(own.v_proj(normed), heads))
            mixed = own.o_proj(attended(query, key, value, row.clamp(max=0), own.scaling))
            states = states + layer.post_attention_layernorm(mixed)
            mixed = layer.mlp(layer.pre_feedforward_layernorm(states))
            states = states + layer.post_feedforward_layernorm(mixed)
        # The pooled values would overflow float16 until they are standardized.
        pooled = states.float().unflatten(0, (-1, self._merge**2)).mean(1) * states.shape[1] ** 0.5
        if self.config.vision_config.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        vectors: Tensor = model.embed_vision(pooled.to(states.dtype))
        return vectors

    def samples(self, max_len: int) -> list[Inputs]:
        picture = (self._sample_picture(max_len) + 1) / 2
        side = picture.shape[-1] // self._patch
        patches = picture.reshape(3, side, self._patch, side, self._patch).transpose(1, 3, 2, 4, 0)
        places = np.stack(np.divmod(np.arange(side**2), side)[::-1], 1)
        return [{"pixel_values": patches.reshape(side**2, -1), "pixel_position_ids": places}]
