"""What a multimodal checkpoint's config.json says of how it takes images."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights import formats

# These cut an image into tiles of one size.
TILED = "llava", "gemma3", "idefics3", "smolvlm"
# These take a list of patches that is as long as the image needs.
QWEN = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"
LISTED = *QWEN, "mistral3"
_MOST_QWEN_TOKENS = 16384  # Its processors shrink any larger image.
QWEN_FRAMES = 2  # A patch holds the picture twice, as it would two frames of a video.
_LLAVA_TOWERS = "clip_vision_model", "siglip_vision_model"


def why_no_images(checkpoint: Checkpoint) -> str | None:
    """Says why we cannot run the checkpoint's vision tower, or returns None if we can."""
    whole = checkpoint.whole_config or {}
    if whole.get("vision_config") is None:
        return "the model has no vision tower"
    model_type, tower = whole["model_type"], whole["vision_config"].get("model_type")
    if model_type not in (*TILED, *LISTED):
        return f"we lack the vision tower of {model_type}"
    if model_type == "llava" and tower not in (None, *_LLAVA_TOWERS):
        return f"we lack LLaVA with the vision tower {tower}"
    return None


def whole_config(checkpoint: Checkpoint) -> Any:
    """Returns the ``PretrainedConfig`` of the whole model, as if it were stored in floats."""
    values = checkpoint.whole_config or {}
    values = {key: value for key, value in values.items() if key not in formats.CONFIG_KEYS}
    return load_config(replace(checkpoint, config=values, whole_config=None))


@dataclass(frozen=True)
class Vision:
    """How the decoder treats the vectors that stand for an image. By default they are like text."""

    # If the tokens of an image attend to each other in both directions, how many there are.
    bidirectional_tokens: int = 0
    # If RoPE has three axes (time, row and column), the axis of each of its frequencies.
    rotary_axes: tuple[int, ...] = ()
    merge: int = 1  # One token stands for a square of patches with this side.
    # After each of this many first layers, the decoder adds further vectors from the tower.
    deep_layers: int = 0
    tile_side: int = 0  # In pixels, if the tower takes tiles.
    patch_side: int = 0  # In pixels, if it takes a list of patches.
    most_tokens: int = 0  # The longest such list that its graphs take, in tokens.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Vision:
        config = whole_config(checkpoint)
        tower = config.vision_config
        if config.model_type in TILED:
            mutual = config.mm_tokens_per_image if config.model_type == "gemma3" else 0
            return cls(bidirectional_tokens=mutual, tile_side=tower.image_size)
        if config.model_type not in QWEN:
            merge = config.spatial_merge_size
            side = -(-tower.image_size // tower.patch_size // merge)
            return cls(merge=merge, patch_side=tower.patch_size, most_tokens=side**2)
        return cls(
            rotary_axes=_rotary_axes(config),
            merge=tower.spatial_merge_size,
            deep_layers=len(getattr(tower, "deepstack_visual_indexes", ())),
            patch_side=tower.patch_size,
            most_tokens=_MOST_QWEN_TOKENS,
        )

    def fits(self, image: Mapping[str, Any], places: int) -> bool:
        """Whether the tower can take what a processor made, for a prompt with that many places."""
        shape = tuple(image["pixel_values"].shape)
        if self.tile_side:
            tiles = math.prod(shape[:-3])
            is_whole = not self.bidirectional_tokens or places == tiles * self.bidirectional_tokens
            return is_whole and shape[-3:] == (3, self.tile_side, self.tile_side)
        if self.rotary_axes:
            _, height, width = map(int, image["image_grid_thw"].flatten())
            expected: tuple[int, ...] = height * width, QWEN_FRAMES * 3 * self.patch_side**2
        else:
            height, width = (each // self.patch_side for each in shape[-2:])
            expected = 3, height * self.patch_side, width * self.patch_side
        is_even = not (height % self.merge or width % self.merge)
        tokens = height * width // self.merge**2
        return shape == expected and is_even and places == tokens <= self.most_tokens


def _rotary_axes(config: Any) -> tuple[int, ...]:
    """Qwen2-VL gives each axis a range of the frequencies. In Qwen3-VL the axes take turns."""
    is_interleaved = config.model_type.startswith("qwen3")
    rope = config.get_text_config().rope_scaling or {}
    counts = rope.get("mrope_section") or ([24, 20, 20] if is_interleaved else [16, 24, 24])
    if not is_interleaved:
        return tuple(axis for axis, count in enumerate(counts) for _ in range(count))
    return tuple(at % 3 if at < 3 * counts[at % 3] else 0 for at in range(sum(counts)))
