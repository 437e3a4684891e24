"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, whose decoders give a token a time, a row and a column."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_neuron.towers.base import Cost, Fields, Inputs, Settings
from vllm_neuron.towers.patch_lists import PatchTower, attended, embedded, rope_frequencies

_MOST_TOKENS = 16384  # Its processors shrink any larger image.
_FRAMES = 2  # A patch holds the picture twice, as it would two frames of a video.
_ROPE_BASE = 10_000.0


class QwenVL(PatchTower):
    fields: ClassVar[Fields] = {"image": ("pixel_values", "image_grid_thw")}

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.vision_config.spatial_merge_size, _MOST_TOKENS, _FRAMES)
        self.deep_layers = len(getattr(config.vision_config, "deepstack_visual_indexes", ()))

    def _settings(self, own: Settings, given: Settings) -> Settings:
        settings = super()._settings(own, given)  # Either bound of the size may be given alone.
        return {**settings, "size": {**own["size"], **settings["size"]}}

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        side = settings["patch_size"] * settings["merge_size"]
        if settings.get("do_resize", True):
            least = settings.get("min_pixels", settings["size"].get("shortest_edge"))
            most = settings.get("max_pixels", settings["size"].get("longest_edge"))
            height, width = smart_resize(height, width, side, least, most)
        return Cost(height * width // side**2, height * width)

    def _grid(self, inputs: Inputs) -> tuple[int, int]:
        _, height, width = map(int, inputs["image_grid_thw"].flatten())
        return height, width

    def _listed(self, inputs: Inputs) -> Tensor:
        patches: Tensor = inputs["pixel_values"]
        return patches

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        shape = tokens * self._merge**2, self._patch_values
        return super().fits(inputs, tokens) and tuple(inputs["pixel_values"].shape) == shape

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        """Qwen2-VL gives each axis a range of the frequencies. In Qwen3-VL the axes take turns."""
        is_interleaved = self.config.model_type.startswith("qwen3")
        rope = self.config.get_text_config().rope_scaling or {}
        counts = rope.get("mrope_section") or ([24, 20, 20] if is_interleaved else [16, 24, 24])
        if not is_interleaved:
            return tuple(axis for axis, count in enumerate(counts) for _ in range(count))
        return tuple(at % 3 if at < 3 * counts[at % 3] else 0 for at in range(sum(counts)))

    def rotary_positions(self, inputs: Inputs, tokens: int) -> NDArray[np.intp]:
        rows, columns = np.divmod(np.arange(tokens), self._grid(inputs)[1] // self._merge)
        return np.stack([0 * rows, rows, columns], 1)

    def forward(self, model: Any, patches: Tensor, places: Tensor, size: Tensor) -> Tensor:
        tower, heads = model.visual, self.config.vision_config.num_heads
        states = embedded(patches, tower.patch_embed.proj)
        if hasattr(tower, "pos_embed"):
            states = states + _interpolated(tower.pos_embed, places, size).to(states.dtype)
        frequencies = rope_frequencies(_ROPE_BASE, states.shape[1] // heads // 2, places)
        angles = (places[:, :, None] * frequencies).flatten(1)
        whole = windows = places[:, 0].clamp(max=0)
        if window := getattr(tower, "window_size", 0):
            side = window // self._merge // self._patch * self._merge
            row, column = (places / side).floor().unbind(1)
            windows = row * len(places) + column
        deep, is_full = [], getattr(tower, "fullatt_block_indexes", ()).__contains__
        for index, block in enumerate(tower.blocks):
            parts = block.attn.qkv(block.norm1(states)).chunk(3, 1)
            groups = whole if is_full(index) else windows
            states = states + block.attn.proj(attended(parts, heads, angles, groups))
            states = states + block.mlp(block.norm2(states))
            if index in getattr(tower, "deepstack_visual_indexes", ()):
                merger = tower.deepstack_merger_list[tower.deepstack_visual_indexes.index(index)]
                deep.append(merger(states))
        return torch.cat([tower.merger(states), *deep], 1)

    @property
    def width_and_heads(self) -> tuple[int, int]:
        return self.config.vision_config.hidden_size, self.config.vision_config.num_heads

    def samples(self, max_len: int) -> list[Inputs]:
        """The processor lists the patches token by token, each with colours, frames and pixels."""
        picture = self._sample_picture(max_len)
        side = picture.shape[-1] // self._patch
        axis = side // self._merge, self._merge, self._patch
        listed = picture.reshape(3, *axis, *axis).transpose(1, 4, 2, 5, 0, 3, 6)
        patches = listed.reshape(side**2, 3, 1, -1).repeat(_FRAMES, 2).reshape(side**2, -1)
        return [{"pixel_values": patches, "image_grid_thw": np.array([1, side, side])}]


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
