"""Runs a model of the meta device on real inputs, to see the shapes that its code makes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_CPU, _META = torch.device("cpu"), torch.device("meta")
_SELECTS = torch.ops.aten.index, torch.ops.aten.index_select
_MOST_RESULTS = 50_000
_results: dict[Any, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}


def on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator, or makes a tensor like the one that it gave before for such arguments.

    PyTorch works out most shapes on the meta device in Python, which is slow, and a model's layers
    repeat the same few calls.
    """
    if _returns_an_argument(func):
        return func(*args, **kwargs)
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    # The result of such a call has the same type at every size, and the shape of its arguments.
    is_plain = torch.Tag.pointwise in func.tags and all(each.is_contiguous() for each in tensors)
    key = func, _described([args, list(kwargs.items())], is_plain)
    if known := _results.get(key):
        if is_plain:
            shape = np.broadcast_shapes(*(each.shape for each in tensors))
            return torch.empty(shape, dtype=known[2], device=_META)
        return torch.empty_strided(*known[:2], dtype=known[2], device=_META)
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta and len(_results) < _MOST_RESULTS:
        _results[key] = result.shape, result.stride(), result.dtype
    return result


@functools.cache
def _returns_an_argument(func: Any) -> bool:
    """Whether it writes in place or makes a view, which one operator's schema hides."""
    is_hidden = func is torch.ops.aten._unsafe_view.default
    return is_hidden or any(each.alias_info for each in func._schema.returns)


def _described(value: Any, at_any_size: bool) -> Any:
    if isinstance(value, Tensor):
        sizes = value.dim() == 0 if at_any_size else (value.shape, value.stride())
        return sizes, value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(_described(each, at_any_size) for each in value)
    return type(value), value  # 1, 1.0 and True are equal, but give results of different types.


class WithoutWeights(TorchDispatchMode):
    """Whatever is computed from both a weight and a real tensor is real, and holds zeros.

    So even code that branches on its data can run, which it could not on the meta device alone.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = *args, *kwargs.values()
        leaves = (
            leaf for each in given for leaf in (each if isinstance(each, list | tuple) else [each])
        )
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        weights = sum(each.is_meta for each in tensors)
        if not weights:  # The model may move a tensor to its own device.
            return func(*args, **kwargs | ({"device": _CPU} if kwargs.get("device") else {}))
        if func is torch.ops.aten._local_scalar_dense.default:
            return 0
        is_real = weights < len(tensors) or kwargs.get("device") == _CPU
        if func._schema.is_mutable:
            return args[0]
        if weights < len(tensors):
            args, kwargs = tree_map_only(Tensor, lambda each: each.to(_META), (args, kwargs))
        result = on_meta(func, args, kwargs | ({"device": _META} if kwargs.get("device") else {}))
        if not is_real or func.overloadpacket in _SELECTS:  # Some of the weights are weights too.
            return result
        return tree_map_only(Tensor, lambda each: torch.zeros(each.shape, dtype=each.dtype), result)
