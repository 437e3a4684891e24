"""The parts of a prompt that are vectors and not tokens: media, and embeddings that a user gave.

The host keeps the vectors, so they outlast preemption and a lost device.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_neuron.core.encoder import Encoder
from vllm_neuron.device.interface import (
    FIRST_SEEN,
    IS_EMBEDDED,
    LAST_SEEN,
    ROTARY,
    Embedded,
    text_positions,
)
from vllm_neuron.errors import MediaError
from vllm_neuron.sampling.types import Logits
from vllm_neuron.towers.base import Inputs, Tower


@dataclass(eq=False)
class Item:
    """One image, video or clip of audio, or one prompt's embeddings."""

    positions: NDArray[np.intp]  # The positions whose tokens its vectors replace, in order.
    vectors: Logits | None = None  # Media have none until they are encoded.
    key: str | None = None  # It identifies their inputs.
    inputs: Inputs | None = None  # The arrays that the model's processor made of it.

    def between(self, start: int, end: int) -> slice:
        """Returns which of its vectors lie at positions ``start`` to ``end``."""
        return slice(*map(int, np.searchsorted(self.positions, (start, end))))

    def encoded(self, encoder: Encoder) -> Logits:
        if self.vectors is None:
            assert self.key and self.inputs
            vectors = encoder.vectors(self.key, self.inputs)
            if len(vectors) != len(self.positions):
                raise MediaError(
                    f"The tower made {len(vectors)} tokens of an input for which the prompt has "
                    f"{len(self.positions)} places. Use the processor's own settings."
                )
            self.vectors = vectors
        return self.vectors


class Media:
    """A sequence's Items, and where each of its prompt's tokens lies for attention and RoPE."""

    def __init__(self, items: list[Item], prompt_len: int, tower: Tower) -> None:
        # The item that the decoder reads by cross-attention. It has no place in the prompt.
        self.attended = items[0] if tower.is_attended else None
        self._items = items = [] if self.attended else items
        self._mm_positions = text_positions(0, prompt_len)
        self._shift = 0  # How far RoPE's positions lag behind after the prompt's images.
        for item in sorted(items, key=lambda each: each.positions[0]):
            self._mm_positions[item.positions, IS_EMBEDDED] = 1
            if not item.inputs:
                continue
            for run in tower.bidirectional_runs(item.positions):
                self._mm_positions[run, FIRST_SEEN] = run[0]
                self._mm_positions[run, LAST_SEEN] = run[-1]
            rest = item.positions
            for rotary in tower.rotary_runs(item.inputs):
                self._lay_out(rest[: len(rotary)], rotary)
                rest = rest[len(rotary) :]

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
        items = [self.attended] if self.attended else [i for i, _ in self._within(start, end)]
        return all(item.vectors is not None for item in items)

    def embedded(self, start: int, end: int, encoder: Encoder) -> Embedded:
        """Returns what the Row for these positions needs, and encodes any item among them."""
        if start >= len(self._mm_positions):
            return Embedded(self._shift)
        parts = [item.encoded(encoder)[part] for item, part in self._within(start, end)]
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
