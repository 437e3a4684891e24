"""Lays out what the layers cache in buffers of blocks.

vLLM has a block table for each cache group, and all groups draw their blocks from one pool. A block
therefore holds the layers of whichever group has it, and layers of different groups share buffers.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_neuron.model.layers import LayerCache
from vllm_neuron.model.locality import Locality

_FULL = Locality()
_MOST_WINDOW_GROUPS = 12  # Each costs vLLM's scheduler some time in every step.
_PAGE, _LONGEST_PAGE = 128, 512  # A core multiplies 128 positions at once.
STATE_POSITIONS = "state_positions"  # The buffer of the position that each stored state is at.


class Placement(NamedTuple):
    """Where a layer's keys, or its values, lie in each block of a buffer."""

    buffer: str
    shape: tuple[int, ...]  # The positions, heads and size that a core holds of a block.
    parts: int = 1  # A block of the buffer has room for this many of that shape,
    part: int = 0  # of which this is the one.


class PlacedLayer(NamedTuple):
    cache: LayerCache
    group: int  # The index of its block table.
    # Whether it reads a table of its window's blocks, and not one of the whole sequence's.
    is_local: bool
    placements: tuple[Placement, ...]
    # This many neighbouring cores divide each block's positions, in order of their ranks.
    sharers: int


@dataclass(frozen=True)
class CacheLayout:
    layers: list[PlacedLayer]
    # The shape and type of one block of each buffer of keys or values, and of one slot of a state.
    blocks: dict[str, tuple[tuple[int, ...], torch.dtype]]
    states: dict[str, tuple[tuple[int, ...], torch.dtype]]
    block_size: int
    groups: Sequence[Locality]
    pending_tokens: int  # How many tokens can be stored beside a recurrent state.

    @classmethod
    def of(
        cls,
        caches: Sequence[LayerCache],
        block_size: int,
        groups: Sequence[Locality] = (_FULL,),
        reads_windows: bool = False,
        divides: bool = False,
        pending_tokens: int = 1,
    ) -> CacheLayout:
        layers: list[PlacedLayer] = []
        seen = Counter[Locality]()
        for index, cache in enumerate(caches):
            if cache.shares_with is not None:
                layers.append(layers[cache.shares_with]._replace(cache=cache))
            elif cache.kind == "recurrent":
                layers.append(placed_state(cache, index, pending_tokens))
            elif cache.kind == "cross":
                sides = enumerate(cache.shapes)
                placed = tuple(Placement(f"cross{index}_{at}", each) for at, each in sides)
                layers.append(PlacedLayer(cache, 0, False, placed, 1))
            elif cache.kind == "hidden":
                states_of_block = Placement("hidden_states", (block_size, *cache.shapes[0]))
                layers.append(PlacedLayer(cache, 0, False, (states_of_block,), 1))
            else:
                own = [at for at, each in enumerate(groups) if each == cache.locality]
                own = own or [groups.index(_FULL)]
                group, sharers = own[seen[cache.locality] % len(own)], 1
                seen[cache.locality] += 1
                if divides:
                    sharers = _sharers(cache.copies, block_size)
                shapes = ((block_size // sharers, *each) for each in cache.shapes)
                placed = tuple(Placement(f"kv{index}_{at}", each) for at, each in enumerate(shapes))
                is_local = bool(reads_windows and cache.locality.size)
                layers.append(PlacedLayer(cache, group, is_local, placed, sharers))
        moved = _shared_buffers(layers)
        layers = [
            each._replace(placements=tuple(moved.get(one.buffer, one) for one in each.placements))
            for each in layers
        ]
        blocks: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        states = blocks.copy()
        for layer in layers:
            for one in layer.placements:
                if layer.cache.is_by_sequence:
                    states[one.buffer] = one.shape, layer.cache.dtype
                elif one.parts == 1:
                    blocks[one.buffer] = one.shape, layer.cache.dtype
            if layer.cache.kind == "recurrent":
                states[STATE_POSITIONS] = (1,), torch.int32
        return cls(layers, blocks, states, block_size, groups, pending_tokens)

    @functools.cached_property
    def attending(self) -> list[PlacedLayer]:
        return [each for each in self.layers if each.cache.kind in ("attention", "latent")]

    @functools.cached_property
    def local_groups(self) -> list[int]:
        """The groups that get a table of a window's blocks, in the order of those tables."""
        return sorted({each.group for each in self.layers if each.is_local})

    @functools.cached_property
    def page_size(self) -> int:
        """The positions in a page of the paged backend, which is a whole number of blocks."""
        sharers = min((each.sharers for each in self.attending), default=1)
        return max(min(_PAGE * sharers, _LONGEST_PAGE) // self.block_size, 1) * self.block_size

    @property
    def bytes_per_block(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.blocks.values())

    @functools.cached_property
    def bytes_per_slot(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.states.values())

    @functools.cached_property
    def bytes_per_token(self) -> int:
        """What a core reads of each position in the layers that attend to a whole sequence."""
        whole = (
            each for each in self.attending if not (each.is_local or each.cache.is_of_draft_head)
        )
        return sum(each.cache.bytes_per_token // each.sharers for each in whole)


def placed_state(cache: LayerCache, index: int, pending: int) -> PlacedLayer:
    """Gives a recurrent state its buffers, with room for ``pending`` tokens.

    A convolution's state is its last inputs, which the pending ones follow. A scan's has a second
    buffer, for each pending token's key, what it writes, and its decay.
    """
    (shape,) = cache.shapes
    shapes: list[tuple[int, ...]] = [(shape[0] + pending, shape[1])]
    if len(shape) == 3:
        shapes = [shape, (shape[0], pending, shape[1] + shape[2] + 1)]
    placements = tuple(Placement(f"state{index}_{at}", each) for at, each in enumerate(shapes))
    return PlacedLayer(cache, 0, False, placements, 1)


def cache_groups(caches: Sequence[LayerCache]) -> tuple[Locality, ...]:
    """Returns the locality of each cache group, with the layers that attend to everything first.

    A block is as large as its largest group needs, and most blocks go to that first group. So the
    layers with a window are spread over groups that are no larger than it.
    """
    sizes = Counter[Locality]()
    for cache in caches:
        sizes[cache.locality] += cache.bytes_per_token
    groups: list[Locality] = []
    for locality, size in sorted((+sizes).items()):
        count = -(-size // (sizes[_FULL] or size))
        layers = sum(each.locality == locality and each.bytes_per_token > 0 for each in caches)
        groups += [locality] * min(count, layers, _MOST_WINDOW_GROUPS)
    return tuple(groups) or (_FULL,)


def _sharers(copies: int, block_size: int) -> int:
    """Each gets two positions at least, since padding must not read the one that it writes."""
    counts = range(1, min(copies, block_size // 2) + 1)
    return max((each for each in counts if copies % each == block_size % each == 0), default=1)


def _shared_buffers(layers: Sequence[PlacedLayer]) -> dict[str, Placement]:
    """Moves keys and values into the buffers of other groups, the largest first.

    A draft head shares none, so that its values can never reach the target's layers.
    """
    wanted = {
        one.buffer: (one, layer.group, layer.cache.dtype)
        for layer in layers
        if not (layer.cache.is_by_sequence or layer.cache.is_of_draft_head)
        for one in layer.placements
    }
    moved: dict[str, Placement] = {}
    # For each buffer, its values in a block, and how many of those each group has taken.
    buffers: dict[str, tuple[int, torch.dtype, Counter[int]]] = {}
    for one, group, dtype in sorted(wanted.values(), key=lambda each: -math.prod(each[0].shape)):
        size = math.prod(one.shape)
        buffers_with_room = (
            name
            for name, (whole, kind, taken) in buffers.items()
            if kind == dtype and taken[group] < whole and whole % size == taken[group] % size == 0
        )
        name = next(buffers_with_room, one.buffer)
        whole, _, taken = buffers.setdefault(name, (size, dtype, Counter()))
        moved[one.buffer] = Placement(name, one.shape, whole // size, taken[group] // size)
        taken[group] += size
    return moved
