"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5, which take images and video.

Their decoders give a token a time, a row and a column. Two frames of a video make one grid of
patches, which the tower runs as it would an image.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.towers.attention import rope_frequencies
from vllm_neuron.towers.base import Cost, Fields, Inputs, Positions, Settings, Size
from vllm_neuron.towers.patch_lists import PatchTower, attended_with_rope, embedded

_MOST_TOKENS = 16384  # Its processors shrink any larger image.
_FRAMES = 2  # A patch holds the picture twice, as it would two frames of a video.
_ROPE_BASE = 10_000.0
# How many of RoPE's frequencies each axis has if the config does not say, by the model's type.
_SECTIONS = {"qwen3_5": [11, 11, 10], "qwen3": [24, 20, 20], "": [16, 24, 24]}
# These settings of a video's processor change its number of tokens.
_VIDEO_SETTINGS = "do_resize do_sample_frames cap_pixels_per_frame max_video_tokens fps num_frames"


class QwenVL(PatchTower):
    fields: ClassVar[Fields] = {
        "image": ("pixel_values", "image_grid_thw"),
        "video": ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts"),
    }
    has_rotary_axes = True

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.vision_config.spatial_merge_size, _MOST_TOKENS, _FRAMES)
        self.deep_layers = len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        self._is_third = config.model_type.startswith("qwen3")

    def _settings(self, own: Settings, given: Settings, scope: str = "images_kwargs") -> Settings:
        settings = super()._settings(own, given, scope)  # A bound of the size may be given alone.
        return {**settings, "size": {**own["size"], **settings["size"]}}

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        side = settings["patch_size"] * settings["merge_size"]
        if settings.get("do_resize", True):
            least = settings.get("min_pixels", settings["size"].get("shortest_edge"))
            most = settings.get("max_pixels", settings["size"].get("longest_edge"))
            height, width = smart_resize(height, width, side, least, most)
        return Cost(height * width // side**2, height * width)

    def video_tokens(
        self, processor: Any, given: Settings, frames: int, size: Size, metadata: Settings
    ) -> int:
        """Runs the processor on frames without values, since it may pick among them again."""
        own = {"size": dict(processor.size), "do_sample_frames": False}
        settings = self._settings(own | dict(metadata, fps=None), given, "videos_kwargs")
        options = {name: settings[name] for name in _VIDEO_SETTINGS.split() if name in settings}
        options["size"] = {
            edge: settings.get(name, settings["size"][edge])
            for edge, name in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels"))
        }
        if "num_frames" in options:
            options["fps"] = None
        if options["do_sample_frames"]:
            options["video_metadata"] = [{"total_num_frames": frames, "fps": metadata.get("fps")}]
        made = processor(
            [torch.empty(frames, 3, *size, device="meta")],
            **options,
            **dict.fromkeys(("do_convert_rgb", "do_rescale", "do_normalize"), False),
            input_data_format="channels_first",
        )
        return int(made["video_grid_thw"].prod()) // self._merge**2

    def _grid(self, inputs: Inputs) -> tuple[int, int]:
        return _sizes(inputs)[1:]

    def _frames(self, inputs: Inputs) -> int:
        return _sizes(inputs)[0]

    def _listed(self, inputs: Inputs) -> Tensor:
        patches: Tensor = inputs.get("pixel_values_videos", inputs.get("pixel_values"))
        return patches

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        shape = tokens * self._merge**2, self._patch_values
        return super().fits(inputs, tokens) and tuple(self._listed(inputs).shape) == shape

    def rotary_axes(self, frequencies: int) -> list[int]:
        """Qwen2-VL gives each axis a range of the frequencies. From Qwen3-VL on they take turns."""
        usual = next(filter(self.config.model_type.startswith, _SECTIONS))
        rope = self.config.get_text_config().rope_scaling or {}
        counts = rope.get("mrope_section") or _SECTIONS[usual]
        if not self._is_third:
            return [axis for axis, count in enumerate(counts) for _ in range(count)]
        return [at % 3 if at < 3 * counts[at % 3] else 0 for at in range(frequencies)]

    def rotary_runs(self, inputs: Inputs) -> Sequence[Positions]:
        """From Qwen3-VL on, text between a video's frames says their time, and RoPE does not."""
        frames, *grid = _sizes(inputs)
        rows, columns = (each // self._merge for each in grid)
        if self._is_third:
            return [np.indices((1, rows, columns)).reshape(3, -1).T] * frames
        places = np.indices((frames, rows, columns)).reshape(3, -1).T
        if self.config.model_type == "qwen2_5_vl":  # It counts in time, and not in frames.
            seconds = np.float32(inputs.get("second_per_grid_ts", 1))
            step = seconds * np.float32(self.config.vision_config.tokens_per_second)
            places[:, 0] = places[:, 0].astype(np.float32) * step
        return [places]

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
            states = states + block.attn.proj(attended_with_rope(parts, heads, angles, groups))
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


def _sizes(inputs: Inputs) -> tuple[int, int, int]:
    """Returns the pairs of frames, and the height and the width in patches."""
    frames, height, width = inputs.get("video_grid_thw", inputs.get("image_grid_thw")).flatten()
    return int(frames), int(height), int(width)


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
