"""Runs a model of the meta device on real inputs, to see the shapes that its code makes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_CPU, _META = torch.device("cpu"), torch.device("meta")
_SELECTS = torch.ops.aten.index, torch.ops.aten.index_select


class WithoutWeights(TorchDispatchMode):
    """Whatever is computed from both a weight and a real tensor is real, and holds zeros.

    So even code that branches on its data can run, which it could not on the meta device alone.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        weights = sum(each.is_meta for each in tensors)
        if not weights:  # The model may move a tensor to its own device.
            return func(*args, **kwargs | ({"device": _CPU} if kwargs.get("device") else {}))
        if func is torch.ops.aten._local_scalar_dense.default:
            return 0
        is_real = weights < len(tensors) or kwargs.get("device") == _CPU
        if func._schema.is_mutable:
            return args[0]
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(_META), (args, kwargs))
        result = func(*args, **kwargs | ({"device": _META} if kwargs.get("device") else {}))
        if not is_real or func.overloadpacket in _SELECTS:  # Some of the weights are weights too.
            return result
        return tree_map_only(Tensor, lambda each: torch.zeros(each.shape, dtype=each.dtype), result)
