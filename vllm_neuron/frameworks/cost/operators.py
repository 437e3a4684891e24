"""Counts what PyTorch's operators read and multiply, while they run on tensors without values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_neuron.model.without_weights import on_meta

_aten = torch.ops.aten
_GATHERS = _aten.index_select, _aten.embedding, _aten.index, _aten.gather
_WRITES = {_aten.index_copy: 3, _aten.index_put: 2}  # With the place of the new values.
_FIRST_FACTOR = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.baddbmm: 1}
# One instruction multiplies at most 128 x 128 values by 128 x 512.
_TILE, _LONG_SIDE = 128, 512


class OperatorCounter(TorchDispatchMode):
    """Adds to ``counts``, by the names of Work's fields.

    Activations are taken to stay on the chip, so only the weights and the cache count as read.
    """

    def __init__(self, weights: Iterable[Tensor], cache: Iterable[Tensor]) -> None:
        super().__init__()
        self.counts = Counter[str]()
        self.largest_bytes = 0  # Of any tensor that an operator makes.
        # These hold on to their tensors, so that no other gets the same address.
        self._weights = {_address(each): each for each in weights}
        self._cache = {_address(each): each for each in cache}
        self._stored = list(self._weights)
        self.forget_reads()

    def forget_reads(self) -> None:
        """A weight counts as read once, unless this is called before it is used again."""
        self._unread = set(self._stored)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = on_meta(func, args, kwargs or {}), func.overloadpacket
        if func.is_view or operator is _aten._unsafe_view or not isinstance(result, Tensor):
            return result
        addresses = [_address(each) for each in args if isinstance(each, Tensor)]
        first = addresses[0] if addresses else None
        if first in self._cache and operator in _WRITES:  # The device writes in place.
            self._cache[_address(result)] = result
            self.counts["gathered_cache_bytes"] += args[_WRITES[operator]].nbytes
            return result
        self.largest_bytes = max(self.largest_bytes, result.nbytes)
        if first in self._cache and operator in _GATHERS:
            self.counts["gathered_cache_bytes"] += result.nbytes
        elif first in self._weights and operator in _GATHERS:
            self.counts["gathered_weight_bytes"] += result.nbytes
            if operator is not _aten.embedding:
                self._weights[_address(result)] = result
        else:
            for address in self._unread.intersection(addresses):
                self._unread.remove(address)
                self.counts["streamed_bytes"] += self._weights[address].nbytes
            if operator in _FIRST_FACTOR:
                self._count_product(*args[_FIRST_FACTOR[operator] :][:2])
            elif operator is _aten.convolution:
                self.counts["weight_flops"] += 2 * result.numel() * args[1][0].numel()
            elif addresses and all(each in self._weights for each in addresses):
                self._weights[_address(result)] = result  # Such as 8-bit codes times their scales.
        return result

    def _count_product(self, left: Tensor, right: Tensor) -> None:
        (rows, inner), columns = left.shape[-2:], right.shape[-1]
        has_weight = _address(left) in self._weights or _address(right) in self._weights
        kind = "float32" if left.itemsize == 4 else "weight" if has_weight else "attention"
        self.counts[f"{kind}_flops"] += 2 * left.numel() * columns
        ways = (rows, columns), (columns, rows)
        tiles = min(-(-one // _TILE) * -(-other // _LONG_SIDE) for one, other in ways)
        self.counts["instructions"] += left.shape[:-2].numel() * -(-inner // _TILE) * tiles


def _address(tensor: Tensor) -> int:
    """Identifies a tensor's storage, which its views share."""
    return int(tensor.untyped_storage()._cdata)
