"""What each layer of a model keeps between calls, and how far back it attends."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import draft_heads, miniature
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.locality import Locality


class LayerCache(NamedTuple):
    """What one module caches. A recurrent layer has one of these for each of its states."""

    kind: Literal["attention", "latent", "recurrent", "hidden", "cross"]
    module: str
    # For each token, the (heads, size) of its key and of its value, or of its latent and its
    # rotated key. For a recurrent layer, the shape of each sequence's state. The kind
    # "hidden" is the target's hidden state for a draft head, and has that state's width. For
    # "cross", the (heads, positions, size) of the keys and of the values of an encoder's vectors.
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    locality: Locality = Locality()
    shares_with: int | None = None  # The index of an earlier one whose keys and values it reads.
    copies: int = 1  # How many neighbouring cores compute the same keys and values.

    @property
    def is_of_draft_head(self) -> bool:
        return self.module.partition(".")[0] == draft_heads.NAME

    @property
    def is_by_sequence(self) -> bool:
        """Whether it has one size for every sequence, and so lies in slots and not in blocks."""
        return self.kind in ("recurrent", "cross")

    @property
    def bytes_per_token(self) -> int:
        return 0 if self.is_by_sequence or self.shares_with is not None else self._bytes

    @property
    def bytes_per_sequence(self) -> int:
        return self._bytes if self.is_by_sequence else 0

    @property
    def _bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * self.dtype.itemsize


def configured_locality(checkpoint: Checkpoint, max_len: int) -> Locality:
    """Returns the window or the chunks that config.json names, if a sequence can outgrow them.

    Some classes ignore those keys, so they count only if the model's own masks follow them.
    """
    config = load_config(checkpoint)
    sizes = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
    named = Locality(*(each if type(each) is int and each < max_len else 0 for each in sizes))
    if not named.size:
        return named
    try:
        return max(miniature.of(checkpoint, max_len).true_localities)
    except UnsupportedError:  # A library may run a model whose masks we cannot learn.
        return named
