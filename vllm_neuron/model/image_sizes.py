"""What each family's processor will make of an image, worked out from the image's size alone.

vLLM and transformers have such counters too, but several of them ignore a request's
``mm_processor_kwargs``, and none says how many pixels are made on the way.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_neuron.model.vision import QWEN

Size = tuple[int, int]  # The height and the width, in pixels.
Settings = Mapping[str, Any]
_LONGEST_IDEFICS_SIDE = 4096


@dataclass(frozen=True)
class Cost:
    tokens: int  # Those that stand for the image's vectors, without any marks around them.
    pixels: int  # At the processor's largest step.


def fewest_tokens(config: Any) -> int:
    """Returns the tokens of one tile, or 1 if the tower takes patches. No image has fewer."""
    kind, tower = config.model_type, config.vision_config
    if kind in (*QWEN, "mistral3"):
        return 1
    if kind == "gemma3":
        return int(config.mm_tokens_per_image)
    patches: int = (tower.image_size // tower.patch_size) ** 2
    if kind == "llava":
        has_class_token = tower.model_type == "clip_vision_model"
        drops_first = config.vision_feature_select_strategy == "default"
        return patches + int(has_class_token) - int(drops_first)
    return patches // int(config.scale_factor) ** 2


def costs(config: Any, own: Settings, given: Settings, sizes: Sequence[Size]) -> list[Cost]:
    """Returns the cost of each image of a prompt.

    ``config`` is the whole model's, ``own`` holds the image processor's settings, and ``given`` is
    ``mm_processor_kwargs``.
    """
    layers = own, given, given.get("images_kwargs") or {}
    settings = {name: value for each in layers for name, value in each.items() if value is not None}
    if config.model_type == "mistral3":
        return _pixtral(config, settings, sizes)
    if config.model_type in QWEN:
        settings["size"] = {**own["size"], **settings["size"]}  # Either bound may be given alone.
    family = {"llava": _llava, "gemma3": _gemma, **dict.fromkeys(QWEN, _qwen)}
    return [family.get(config.model_type, _idefics)(config, settings, *each) for each in sizes]


def _llava(config: Any, settings: Settings, height: int, width: int) -> Cost:
    """CLIP's processor scales the shorter side before it crops, so a thin image grows long."""
    size = settings["size"]
    if shorter := size if isinstance(size, int) else size.get("shortest_edge"):
        pixels = shorter**2 * max(height, width) // min(height, width)
    else:
        pixels = _area(size)
    others = (_area(settings.get(name, 0)) for name in ("crop_size", "pad_size"))
    return Cost(fewest_tokens(config), max(pixels, *others))


def _gemma(config: Any, settings: Settings, height: int, width: int) -> Cost:
    """With pan and scan, a long image is followed by crops of itself."""
    tiles, (shorter, longer) = 1, sorted((height, width))
    ratio = longer / shorter
    if settings.get("do_pan_and_scan") and ratio >= settings.get(
        "pan_and_scan_min_ratio_to_activate", 1.2
    ):
        least = settings.get("pan_and_scan_min_crop_size", 256)
        crops = max(2, min(longer // least, math.floor(ratio + 0.5)))
        crops = min(crops, settings.get("pan_and_scan_max_num_crops", 4))
        if min(shorter, math.ceil(longer / crops)) >= least:
            tiles += crops
    return Cost(tiles * fewest_tokens(config), tiles * _area(settings["size"]))


def _idefics(config: Any, settings: Settings, height: int, width: int) -> Cost:
    """The image is scaled, up as well as down, and cut into tiles. One more tile shows it whole."""
    size, side = settings["size"], settings["max_image_size"]["longest_edge"]
    shorter, longer = sorted((height, width))
    if settings.get("do_resize", True) and (edge := size.get("longest_edge")):
        shorter = int(edge / (longer / shorter))
        shorter, longer = max(shorter + shorter % 2, 1), edge
        if longer > _LONGEST_IDEFICS_SIDE:
            shorter = max(int(_LONGEST_IDEFICS_SIDE / (longer / shorter)), 1)
            longer = _LONGEST_IDEFICS_SIDE
    elif settings.get("do_resize", True):
        shorter, longer = sorted((size["height"], size["width"]))
    tiles = 1
    if settings.get("do_image_splitting", True) and longer > side:
        along = math.ceil(longer / side)
        tiles += along * math.ceil(int(along * side / (longer / shorter)) / side)
    return Cost(tiles * fewest_tokens(config), max(tiles * side**2, shorter * longer))


def _qwen(config: Any, settings: Settings, height: int, width: int) -> Cost:
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    side = settings["patch_size"] * settings["merge_size"]
    if settings.get("do_resize", True):
        least = settings.get("min_pixels", settings["size"].get("shortest_edge"))
        most = settings.get("max_pixels", settings["size"].get("longest_edge"))
        height, width = smart_resize(height, width, side, least, most)
    return Cost(height * width // side**2, height * width)


def _pixtral(config: Any, settings: Settings, sizes: Sequence[Size]) -> list[Cost]:
    """The processor pads every image of a prompt to the greatest height and width among them."""
    side = config.vision_config.patch_size * config.spatial_merge_size
    size, grids = settings["size"], []
    for height, width in sizes:
        ratio = 1.0
        if settings.get("do_resize", True):
            edge = size.get("longest_edge")
            ratio = max(height / (edge or size["height"]), width / (edge or size["width"]), 1)
        grids.append([math.ceil(math.floor(each / ratio) / side) for each in (height, width)])
    padded = math.prod(max(each) * side for each in zip(*grids, strict=True))
    return [Cost(rows * columns, padded) for rows, columns in grids]


def _area(size: Any) -> int:
    if isinstance(size, int):
        return size**2
    return int(math.prod(size.get(name) or size["shortest_edge"] for name in ("height", "width")))
