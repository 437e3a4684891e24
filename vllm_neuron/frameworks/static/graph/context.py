"""What the layers of a model share during one forward call.

In the shapes below, B is the batch size, T the number of new tokens in a row, L the number of
cached positions that a row attends to, and D the head size.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from vllm_neuron.device.interface import LAST_SEEN
from vllm_neuron.model.locality import Locality


class Cache(Protocol):
    """Its buffers are numbered in the order in which a call first uses them."""

    def store(self, index: int, new: Tensor, slot_mapping: Tensor) -> None:
        """Stores ``new`` [B, heads, T, D] in buffer ``index``, at ``slot_mapping``."""

    def held(self, index: int, block_table: Tensor) -> Tensor:
        """Returns the contents of the blocks that ``block_table`` lists, as [B, heads, L, D]."""

    def read(self, index: int, slots: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns those slots' recurrent states, each of that shape, from buffer ``index``."""

    def write(self, index: int, slots: Tensor, states: Tensor) -> None: ...


@dataclass
class ForwardContext:
    """The inputs and the working state of one forward call.

    Layers find it in the context variable ``current``, because not every model passes extra
    arguments down to them.
    """

    cache: Cache
    positions: Tensor  # [B, T]
    slot_mapping: Tensor  # [B, T]: each token's place in the cache, as block * block size + offset
    block_table: Tensor  # [B, blocks]: the blocks that each row attends to
    logits_indices: Tensor  # [B, 1 or T]: the positions whose logits are wanted
    adapters: Tensor  # [B]: each row's index in the table of LoRA adapters
    is_traced: bool = False
    # [B, 2]: each row's slot and its number of real tokens. None means slot 0 and no padding.
    rows: Tensor | None = None
    embeddings: Tensor | None = None  # [B, T, features]: vectors in place of some tokens.
    mm_positions: Tensor | None = None  # [B, T, 6], as in interface.Embedded.
    has_bidirectional_tokens: bool = False  # Whether an image's tokens attend to each other.
    tile: int | None = None  # If this is set, long spans are attended to in tiles of this length.
    buffers_used: int = 0
    tapped: dict[str, Tensor] = field(default_factory=dict)
    masks: dict[tuple[int, Locality], Tensor] = field(default_factory=dict)
    # Each layer's new keys and values, with the first of their two buffers.
    _cached: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)

    @property
    def counts(self) -> Tensor:
        """The number of real tokens in each row."""
        if self.rows is None:
            return torch.full_like(self.adapters, self.positions.shape[1])
        return self.rows[:, 1]

    def exchange(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Caches a layer's new keys and values, and returns all that it attends to.

        A layer that is given an earlier layer's keys and values shares that layer's cache.
        """
        for earlier_key, earlier_value, index in self._cached:
            if earlier_key is key and earlier_value is value:
                return self.cache.held(index, self.block_table), self.cache.held(
                    index + 1, self.block_table
                )
        self._cached.append((key, value, index := self.buffers_used))
        for each in key, value:
            self.cache.store(self._next_buffer(), each, self.slot_mapping)
        return self.cache.held(index, self.block_table), self.cache.held(
            index + 1, self.block_table
        )

    def read_state(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, Tensor]:
        """Returns the next buffer's index, and each row's state. A new sequence gets zeros."""
        index = self._next_buffer()
        stored = self.cache.read(index, self._slots(), shape, dtype)
        is_resumed = self.positions[:, 0].reshape(-1, *[1] * len(shape)) > 0
        return index, torch.where(is_resumed, stored, 0.0)  # A product would keep a stale NaN.

    def write_state(self, index: int, states: Tensor) -> None:
        self.cache.write(index, self._slots(), states)

    def mask(self, length: int, locality: Locality, dtype: torch.dtype) -> Tensor:
        """Returns the mask [B, 1, T, L] that is added to the attention scores."""
        if (length, locality) not in self.masks:
            queries = self.positions[:, None, :, None]
            keys = torch.arange(length, device=queries.device, dtype=queries.dtype)
            last = queries
            if self.has_bidirectional_tokens and self.mm_positions is not None:
                last = self.mm_positions[:, None, :, LAST_SEEN, None]
            visible = locality.visible(queries, keys, last)
            # In float16, another request's large key could outweigh any finite mask.
            self.masks[length, locality] = torch.where(visible, 0.0, -torch.inf).to(dtype)
        return self.masks[length, locality]

    def _next_buffer(self) -> int:
        self.buffers_used += 1
        return self.buffers_used - 1

    def _slots(self) -> Tensor:
        return (torch.zeros_like(self.adapters) if self.rows is None else self.rows[:, 0]).long()


current: ContextVar[ForwardContext] = ContextVar("vllm_neuron_call")
