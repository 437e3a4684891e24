"""The buffers that hold what a model's layers cache, as layout.py lays them out.

Keys and values lie in buffers of [blocks, positions, heads, head size]. A recurrent state's buffer
has rows for the slots and the snapshots. The last block and the last row are spares for padding.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention import fp8
from vllm_neuron.frameworks.static.graph.attention.layout import CacheLayout, Placement
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs
from vllm_neuron.sampling.graph_ops import one_hot, split, with_slots_written


class KVCache(torch.nn.Module):
    """A traced write assigns a new tensor to the buffer, which NxD then keeps on the device.

    On the host it writes in place, which is several times faster.
    """

    def __init__(
        self, layout: CacheLayout, blocks: int, states: int, cores: Collectives | None = None
    ) -> None:
        super().__init__()
        self.layout, self.cores, self.is_traced = layout, cores or Collectives(1), False
        self._scratch = blocks - 1
        for count, buffers in (blocks, layout.blocks), (states, layout.states):
            for name, (shape, dtype) in buffers.items():
                self.register_buffer(name, zeros((count, *shape), dtype))
        self.scales: Tensor | None
        self.register_parameter("scales", None)
        if any(dtype.itemsize == 1 for _, dtype in layout.blocks.values()):
            # They are a weight, so that a build serves any checkpoint's.
            self.scales = torch.nn.Parameter(torch.ones(len(layout.layers), 2), requires_grad=False)

    def store(self, index: int, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
        """Stores a layer's new keys and values, each of [B, heads, T, size]."""
        layer = self.layout.layers[index]
        if layer.cache.shares_with is not None:
            return
        blocks, offsets = slot_mapping[layer.group].flatten(0, 1).unbind(1)
        own = layer.placements[0].shape[0]
        if layer.sharers > 1:  # A core writes the others' tokens where padding goes.
            offsets = offsets - self.cores.place_among(layer.sharers) * own
            is_own = (offsets >= 0) & (offsets < own)
            blocks = torch.where(is_own, blocks, self._scratch)
            offsets = torch.where(is_own, offsets, own - 1)
        for side, (placement, new) in enumerate(zip(layer.placements, (key, value), strict=True)):
            buffer, rows = self.get_buffer(placement.buffer), new.transpose(1, 2).flatten(0, 1)
            slots = (_in_buffer(blocks, placement) * own + offsets).long()
            by_slot = buffer.view(-1, *placement.shape[1:])
            if self.scales is None:
                copy = by_slot.index_copy if self.is_traced else by_slot.index_copy_
                written = copy(0, slots, rows)
            else:  # PyTorch has no index_copy for 8-bit floats.
                put = by_slot.index_put if self.is_traced else by_slot.index_put_
                written = put((slots,), fp8.narrowed(rows, self.scales[index, side], buffer.dtype))
            if self.is_traced:
                setattr(self, placement.buffer, written.view(buffer.shape))

    def gather(
        self, index: int, table: Tensor, dtype: torch.dtype, is_whole: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Returns the keys and the values in a table's blocks, as [rows, heads, positions, size].

        Unless ``is_whole`` is set, it has only the positions of each block that this core holds.
        """
        layer, held = self.layout.layers[index], []
        for side, placement in enumerate(layer.placements):
            blocks = self.get_buffer(placement.buffer).view(-1, *placement.shape)
            read = blocks.index_select(0, _in_buffer(table.flatten(), placement))
            held.append(
                read if self.scales is None else fp8.widened(read, self.scales[index, side], dtype)
            )
        if is_whole and layer.sharers > 1:
            both = self.cores.gather_among(torch.cat(held, 3), 1, layer.sharers)
            held = list(split(both, [each.shape[3] for each in held]))
        key, value = (each.reshape(len(table), -1, *each.shape[2:]) for each in held)
        return key.transpose(1, 2), value.transpose(1, 2)

    def exchange_hidden(self, index: int, hidden: Tensor, inputs: DecoderInputs) -> Tensor:
        """Stores hidden states [B, T, width], and returns [B, 1, width] from before each row.

        Each core holds a share of the width. A row may follow one that the same call stores.
        """
        assert inputs.previous_slots is not None
        ((name, (block_size, share), *_),) = self.layout.layers[index].placements
        buffer, rows, cores = self.get_buffer(name), hidden.flatten(0, 1), self.cores
        if is_split := share < hidden.shape[2]:
            padded = torch.nn.functional.pad(rows, (0, share * cores.count - hidden.shape[2]))
            is_own = one_hot(cores.rank()[0], cores.count)[:, None]
            rows = torch.where(is_own, padded.unflatten(1, (-1, share)), 0).sum(1)
        written, read = (
            (each[..., 0] * block_size + each[..., 1]).flatten().long()
            for each in (inputs.slot_mapping[0], inputs.previous_slots)
        )
        by_slot = buffer.view(-1, share)
        by_slot = (by_slot.index_copy if self.is_traced else by_slot.index_copy_)(0, written, rows)
        if self.is_traced:
            setattr(self, name, by_slot.view(buffer.shape))
        before = by_slot.index_select(0, read)[:, None]
        return cores.join(before)[..., : hidden.shape[2]] if is_split else before

    def state_buffers(self, index: int, shape: tuple[int, ...], dtype: torch.dtype) -> list[str]:
        """``shape`` and ``dtype`` are the state's, which layer_caches.py learns from this call."""
        return [each.buffer for each in self.layout.layers[index].placements]

    def read_cross(self, index: int, shape: tuple[int, ...], rows: Tensor) -> list[Tensor]:
        """Returns a cross-attention's keys and values. layer_caches.py learns their ``shape``."""
        names = [each.buffer for each in self.layout.layers[index].placements]
        for name in names if self.is_traced else ():
            # NxD would take a buffer that a graph only reads for a constant. So the graph writes
            # two small pieces of the spare row.
            buffer = self.get_buffer(name)
            pieces = buffer.view(-1, shape[-1])
            last = len(pieces) - 1 - torch.arange(2, device=rows.device)
            written = pieces.index_copy(0, last, pieces.new_zeros(2, shape[-1]))
            setattr(self, name, written.view(buffer.shape))
        return [self.read_state(name, rows) for name in names]

    def read_state(self, name: str, rows: Tensor) -> Tensor:
        return self.get_buffer(name).index_select(0, rows)

    def write_state(self, name: str, rows: Tensor, states: Tensor) -> None:
        buffer = self.get_buffer(name)
        if self.is_traced:
            setattr(self, name, with_slots_written(buffer, rows, states))
        else:
            buffer.index_copy_(0, rows, states)

    def clear(self) -> None:
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, zeros(tuple(buffer.shape), buffer.dtype))


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates zeros through NumPy, whose zeros take no memory until they are written."""
    as_bytes = np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(as_bytes).view(dtype)


def _in_buffer(blocks: Tensor, placement: Placement) -> Tensor:
    return blocks if placement.parts == 1 else blocks * placement.parts + placement.part
