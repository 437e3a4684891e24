"""The parts of a prompt that are vectors and not tokens: images, and embeddings that a user gave.

The host keeps the vectors, so they outlast preemption and a lost device.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_neuron.device.interface import (
    FIRST_SEEN,
    IS_EMBEDDED,
    LAST_SEEN,
    ROTARY,
    Device,
    Embedded,
    Row,
    text_positions,
)
from vllm_neuron.errors import MediaError
from vllm_neuron.sampling.types import Logits
from vllm_neuron.towers.base import Inputs, Tower

_KEPT_BYTES = 512 << 20  # The vectors of the latest images are kept up to this size.


@dataclass(eq=False)
class Item:
    """One image, or one prompt's embeddings."""

    positions: NDArray[np.intp]  # The positions whose tokens its vectors replace, in order.
    vectors: Logits | None = None  # An image has none until it is encoded.
    key: str | None = None  # It identifies an image.
    inputs: Inputs | None = None  # The arrays that the model's processor made of it.

    def between(self, start: int, end: int) -> slice:
        """Returns which of its vectors lie at positions ``start`` to ``end``."""
        return slice(*map(int, np.searchsorted(self.positions, (start, end))))


class Media:
    """A sequence's Items, and where each of its prompt's tokens lies for attention and RoPE."""

    def __init__(self, items: list[Item], prompt_len: int, tower: Tower) -> None:
        self._items, self._mm_positions = items, text_positions(0, prompt_len)
        self._shift = 0  # How far RoPE's positions lag behind after the prompt's images.
        for item in sorted(items, key=lambda each: each.positions[0]):
            self._mm_positions[item.positions, IS_EMBEDDED] = 1
            if item.inputs and tower.bidirectional_tokens:
                for run in item.positions.reshape(-1, tower.bidirectional_tokens):
                    self._mm_positions[run, FIRST_SEEN] = run[0]
                    self._mm_positions[run, LAST_SEEN] = run[-1]
            if item.inputs and tower.rotary_axes:
                rotary = tower.rotary_positions(item.inputs, len(item.positions))
                self._lay_out(item.positions, rotary)

    def boundary(self, position: int) -> int:
        """Returns the last position up to this one at which a Row may start or end."""
        is_in_prompt = position < len(self._mm_positions)
        return int(self._mm_positions[position, FIRST_SEEN]) if is_in_prompt else position

    def contents(self, start: int, end: int) -> list[Hashable]:
        """Returns what tells these positions apart from the same tokens in another prompt."""
        return [
            (item.key, part.start)
            if item.key or item.vectors is None
            else (item.positions[part].tobytes(), item.vectors[part].tobytes())
            for item, part in self._within(start, end)
        ]

    def is_encoded(self, start: int, end: int) -> bool:
        return all(item.vectors is not None for item, _ in self._within(start, end))

    def embedded(self, start: int, end: int, encoder: Encoder) -> Embedded:
        """Returns what the Row for these positions needs, and encodes any image among them."""
        if start >= len(self._mm_positions):
            return Embedded(self._shift)
        parts = [encoder.vectors(item)[part] for item, part in self._within(start, end)]
        vectors = np.concatenate(parts) if parts else None
        return Embedded(self._shift, self._mm_positions[start:end], vectors)

    def _within(self, start: int, end: int) -> Iterator[tuple[Item, slice]]:
        for item in self._items:
            if (part := item.between(start, end)).start < part.stop:
                yield item, part

    def _lay_out(self, positions: NDArray[np.intp], rotary: NDArray[np.intp]) -> None:
        """Gives an image's tokens their places for RoPE. It counts as long as its longest axis."""
        first, saved = positions[0] + self._shift, len(positions) - int(rotary.max()) - 1
        self._mm_positions[positions, ROTARY] = first + rotary
        self._mm_positions[positions[-1] + 1 :, ROTARY] -= saved
        self._shift -= saved


class Encoder:
    """Runs the vision tower, unless it has encoded the same image lately."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._latest: OrderedDict[str | None, Logits] = OrderedDict()

    def vectors(self, item: Item) -> Logits:
        if item.vectors is not None:
            return item.vectors
        if (vectors := self._latest.pop(item.key, None)) is None:
            assert item.inputs is not None
            vectors = np.array(self._device.submit([Row.to_encode(item.inputs)])()[0].encoded)
        self._latest[item.key] = vectors
        while sum(each.nbytes for each in self._latest.values()) > _KEPT_BYTES:
            self._latest.popitem(last=False)
        if len(vectors) != len(item.positions):
            raise MediaError(
                f"The vision tower made {len(vectors)} tokens of an image for which the prompt has "
                f"{len(item.positions)} places. Use the processor's own settings."
            )
        item.vectors = vectors
        return vectors
