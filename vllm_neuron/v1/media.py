"""Takes a request's media and prompt embeddings from V1's types."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np

from vllm_neuron.core.encoder import Encoder, Job
from vllm_neuron.core.media import Item, Media
from vllm_neuron.engine.media.arrays import arrays_of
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


class HostJobs:
    """Holds what the host encodes for each request, from its arrival until it has finished."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._jobs: dict[str, list[Job | None]] = {}

    def unfinished(self, request: Any) -> list[Future[Any]]:
        """Takes the scheduler's Request, and starts on any of its media that are new."""
        jobs = self._jobs.setdefault(request.request_id, [])
        new = request.mm_features[len(jobs) :]  # A streamed prompt grows.
        jobs += [self._encoder.start(each.identifier, arrays_of(each)) for each in new]
        return [job.future for job in jobs if job and not job.future.done()]

    def forget(self, request_ids: Iterable[str]) -> None:
        for each in request_ids:
            self._jobs.pop(each, None)


def _item(feature: Any) -> Item:
    """patches/v1.py has made the identifier a digest of the arrays."""
    place = feature.mm_position
    is_embed = np.ones(place.length) if place.is_embed is None else place.is_embed.numpy()
    return Item(
        place.offset + np.flatnonzero(is_embed), None, feature.identifier, arrays_of(feature)
    )
