"""Takes a request's images and prompt embeddings from V1's types."""

from __future__ import annotations

from typing import Any

import numpy as np

from vllm_neuron.core.media import Item, Media
from vllm_neuron.engine import pixels
from vllm_neuron.towers.base import Tower


def prompt_of(request: Any) -> list[int]:
    """A prompt that is all embeddings has no ids, so zeros stand for them."""
    return list(request.prompt_token_ids or [0] * len(request.prompt_embeds))


def media_of(request: Any, tower: Tower) -> Media | None:
    items = list(map(_item, request.mm_features or ()))
    if request.prompt_embeds is not None:
        is_token = getattr(request, "prompt_is_token_ids", None) or [0] * len(request.prompt_embeds)
        if len(positions := np.flatnonzero(np.logical_not(is_token))):
            items.append(Item(positions, request.prompt_embeds.detach().float().numpy()[positions]))
    return Media(items, len(prompt_of(request)), tower) if items else None


def _item(feature: Any) -> Item:
    place, inputs = feature.mm_position, pixels.arrays_of(feature)
    is_embed = np.ones(place.length) if place.is_embed is None else place.is_embed.numpy()
    return Item(place.offset + np.flatnonzero(is_embed), None, pixels.digest_of(inputs), inputs)
