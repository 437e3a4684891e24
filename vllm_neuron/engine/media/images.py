"""Measures a prompt's images from their sizes alone."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

import torch

from vllm_neuron.compat import media
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.engine.media.measured import Measured, Undecoded, reading
from vllm_neuron.towers.base import Settings, Size, Tower
from vllm_neuron.towers.registry import tower_for

_PIXELS_VARIABLE = "VLLM_MAX_IMAGE_PIXELS"  # vLLM 0.35 has it too, but only for decoding.
_DEFAULT_PIXELS = 89_478_485  # Above this, Pillow suspects a decompression bomb.
_REMEDY = "Send fewer images, or have them scaled down with mm_processor_kwargs."


def undecoded(decode: Callable[[bytes], Any], data: bytes) -> Undecoded:
    with reading(name := "An image"), media.open_image(io.BytesIO(data)) as header:
        return Undecoded(name, header.height, header.width, lambda: decode(data))


def require_count(model_config: Any, count: int) -> None:
    """Refuses more images than could fit at any size. This needs none of them to be fetched."""
    each, length = tower_for(model_config.hf_config).fewest_tokens, model_config.max_model_len
    if count > (most := (length - 1) // each):
        raise BadRequest(
            f"At most {most} image(s) fit in one prompt, because each takes at least {each} "
            f"token(s) and the length is limited to {length} (max_model_len). Send fewer."
        )


def measured(tower: Tower, info: Any, settings: Settings, given: Any) -> Measured:
    is_several = isinstance(given, list | tuple) or getattr(given, "ndim", None) == 4
    # vLLM takes another tensor for embeddings, and refuses it.
    images = given if is_several else [] if isinstance(given, torch.Tensor) else [given]
    sizes = [size for each in images if (size := size_of(each))]
    require_count(info.ctx.model_config, len(sizes))
    costs = tower.costs(info.get_hf_processor().image_processor.to_dict(), settings, sizes)
    found = Measured(f"{len(sizes)} image(s)", sum(each.tokens for each in costs), _REMEDY)
    limit = int(os.environ.get(_PIXELS_VARIABLE) or _DEFAULT_PIXELS)
    pixels = [max(h * w, cost.pixels) for (h, w), cost in zip(sizes, costs, strict=True)]
    if limit <= 0 or (max(pixels, default=0) <= limit and sum(pixels) <= 2 * limit):
        return found
    return found._replace(
        excess=f"Decoded or scaled, the prompt's images have {sum(pixels):,} pixels, and the "
        f"largest has {max(pixels):,}. The limit is {limit:,} for one image ({_PIXELS_VARIABLE}), "
        "and twice that for a prompt. Send smaller images."
    )


def size_of(image: Any) -> Size | None:
    """Returns None for what is not a picture. That is left for vLLM to refuse."""
    if hasattr(image, "height"):
        return image.height, image.width
    if getattr(image, "ndim", None) != 3:
        return None
    shape = image.shape
    # Like transformers, this prefers to find the channels first.
    return (shape[1], shape[2]) if shape[0] in (1, 3) or shape[2] > 4 else (shape[0], shape[1])
