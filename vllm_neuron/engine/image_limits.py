"""Refuses a prompt whose images are too many or too large, before any of their pixels are made."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from vllm_neuron.compat import media
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.towers.base import Size
from vllm_neuron.towers.registry import tower_for

_PIXELS_VARIABLE = "VLLM_MAX_IMAGE_PIXELS"  # vLLM 0.35 has it too, but only for decoding.
_DEFAULT_PIXELS = 89_478_485  # Above this, Pillow suspects a decompression bomb.
_UNREADABLE = OSError, ValueError, SyntaxError, Image.DecompressionBombError


@dataclass(frozen=True)
class Undecoded:
    """A chat's image of which only the header has been read."""

    height: int
    width: int
    decode: Callable[[], Any]

    @classmethod
    def of(cls, decode: Callable[[bytes], Any], data: bytes) -> Undecoded:
        try:
            with media.open_image(io.BytesIO(data)) as header:
                return cls(header.height, header.width, lambda: decode(data))
        except _UNREADABLE as error:
            raise BadRequest(f"An image cannot be read: {error}") from error


def require_count(model_config: Any, count: int) -> None:
    """Refuses more images than could fit at any size. This needs none of them to be fetched."""
    each, length = tower_for(model_config.hf_config).fewest_tokens, model_config.max_model_len
    if count > (most := (length - 1) // each):
        raise BadRequest(
            f"At most {most} image(s) fit in one prompt, because each takes at least {each} "
            f"token(s) and the length is limited to {length} (max_model_len). Send fewer."
        )


def admitted(processor: Any, given: Any, options: Mapping[str, Any]) -> Any:
    """Returns a prompt's images, decoded, or refuses them.

    ``processor`` is vLLM's, ``given`` is ``multi_modal_data["image"]``, and ``options`` are the
    request's ``mm_processor_kwargs``.
    """
    is_several = isinstance(given, list | tuple) or getattr(given, "ndim", None) == 4
    if isinstance(given, torch.Tensor) and not is_several:
        return given  # vLLM takes this for embeddings, and refuses it.
    images = given if is_several else [given]
    if sizes := [size for each in images if (size := _size_of(each))]:
        _require_room(processor.info, sizes, options)
    if not any(isinstance(each, Undecoded) for each in images):
        return given
    try:
        return [each.decode() if isinstance(each, Undecoded) else each for each in images]
    except _UNREADABLE as error:
        raise BadRequest(f"An image cannot be read: {error}") from error


def _size_of(image: Any) -> Size | None:
    """Returns None for what is not a picture. That is left for vLLM to refuse."""
    if hasattr(image, "height"):
        return image.height, image.width
    if getattr(image, "ndim", None) != 3:
        return None
    shape = image.shape
    # Like transformers, this prefers to find the channels first.
    return (shape[1], shape[2]) if shape[0] in (1, 3) or shape[2] > 4 else (shape[0], shape[1])


def _require_room(info: Any, sizes: Sequence[Size], options: Mapping[str, Any]) -> None:
    config = info.ctx.model_config
    require_count(config, len(sizes))
    own = info.get_hf_processor().image_processor.to_dict()
    try:
        given = config.multimodal_config.merge_mm_processor_kwargs(options)
        costs = tower_for(config.hf_config).costs(own, given, sizes)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise BadRequest(
            f"The processor cannot scale these images: {error!r}. Check their sizes, and any "
            "mm_processor_kwargs."
        ) from error
    if (tokens := sum(each.tokens for each in costs)) >= config.max_model_len:
        raise BadRequest(
            f"The prompt's {len(sizes)} image(s) take {tokens} tokens, and the length is limited "
            f"to {config.max_model_len} (max_model_len). Send fewer images, or have them scaled "
            "down with mm_processor_kwargs."
        )
    limit = int(os.environ.get(_PIXELS_VARIABLE) or _DEFAULT_PIXELS)
    pixels = [max(h * w, cost.pixels) for (h, w), cost in zip(sizes, costs, strict=True)]
    if limit > 0 and (max(pixels) > limit or sum(pixels) > 2 * limit):
        raise BadRequest(
            f"Decoded or scaled, the prompt's images have {sum(pixels):,} pixels, and the largest "
            f"has {max(pixels):,}. The limit is {limit:,} for one image ({_PIXELS_VARIABLE}), and "
            "twice that for a prompt. Send smaller images."
        )
