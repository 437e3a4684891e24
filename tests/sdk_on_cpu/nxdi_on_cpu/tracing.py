"""Runs a graph's Python on shapes alone, so that tracing is cheap for a model of any size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nxdi_on_cpu import xla_faults
from nxdi_on_cpu.ranks import this_rank

_META = torch.device("meta")
# PyTorch works out many shapes in slow Python, and layers and builds repeat the same calls.
_known: dict[Any, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}


class ShapesOnly(TorchDispatchMode):
    """An operator with a meta operand gives a meta result. Constants keep their values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, []
        key = func, _described((args, *kwargs.items()), operands)
        if not any(each.is_meta for each in operands):
            return func(*args, **kwargs)
        xla_faults.refuse_wrong_split(func, args, kwargs)
        if func is torch.ops.aten._local_scalar_dense.default:
            return torch.zeros((), dtype=args[0].dtype).item()
        if known := _known.get(key):
            return torch.empty_strided(*known[:2], dtype=known[2], device=_META)
        made = func(*_on_meta(args), **{name: _on_meta(each) for name, each in kwargs.items()})
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if isinstance(made, Tensor) and not func.is_view:
            _known[key] = made.shape, made.stride(), made.dtype
        return made


class LoneRank:
    """The collectives of a trace, in which rank 0 stands for every rank."""

    def __init__(self, size: int) -> None:
        self._size = size

    def share(self, value: Tensor, groups: list[list[int]] | None) -> dict[int, Tensor]:
        group = next(each for each in groups or [range(self._size)] if this_rank.index in each)
        return dict.fromkeys(group, value)


def _described(value: Any, operands: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        operands.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(_described(each, operands) for each in value)
    return type(value), value


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.is_meta else value.to(_META)
    if isinstance(value, list | tuple):
        return [_on_meta(each) for each in value]
    return _META if isinstance(value, torch.device) else value
