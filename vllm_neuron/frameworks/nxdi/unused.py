"""Finds the stored tensors that NxDI's model has no place for, which NxD would silently drop.

The audit before compiling compares a checkpoint with Hugging Face's model. This module compares it
with NxDI's model, and so also covers a class that the user has registered.

NxDI converts a checkpoint in two steps, first with the class's converter and then with each layer's
hook, and both leave old names behind. So a leftover name does not prove that its tensor is unused.
Instead, we track which tensors are computed from each stored one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from neuronx_distributed.trace import trace
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

# Maps a tensor's current name to the names of the stored tensors that it was computed from.
Origins = dict[str, set[str]]

# These methods take a tensor's values out of torch, where we cannot track them. Such a tensor
# counts as used.
_EXPORTS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__"}


class Lineage(TorchFunctionMode):
    """A context in which the result of each torch operation inherits the origins of its inputs."""

    def __init__(self, tensors: Mapping[str, Any], origins: Origins) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()
        self._exported: set[str] = set()
        for name, tensor in tensors.items():
            self._inherit(tensor, origins.get(name, set()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = set().union(*map(self._of, tree_leaves((args, kwargs))))
        name = getattr(func, "__name__", "")
        if name in _EXPORTS:
            self._exported |= sources
        elif name in ("__setitem__", "__set__") or (name.endswith("_") and name[0] != "_"):
            # The operation wrote into its first argument, which may be a view of a larger tensor.
            self._inherit(args[0], sources)
            self._inherit(getattr(args[0], "_base", None), sources)
        for each in tree_leaves(result):
            self._inherit(each, sources)
        return result

    def origins(self, tensors: Mapping[str, Any]) -> Origins:
        return {name: self._of(tensor) - self._exported for name, tensor in tensors.items()}

    def _of(self, value: Any) -> set[str]:
        return self._origins.get(value, set()) if isinstance(value, torch.Tensor) else set()

    def _inherit(self, value: Any, sources: set[str]) -> None:
        if sources and isinstance(value, torch.Tensor):
            self._origins.setdefault(value, set()).update(sources)


class Watched(dict[str, Any]):
    """A converted checkpoint that remembers the origins of its tensors.

    ``report`` is called with the name of each stored tensor that ends up in no parameter.
    """

    def __init__(
        self, tensors: Mapping[str, Any], origins: Origins, report: Callable[[str], None]
    ) -> None:
        super().__init__(tensors)
        self.origins, self.report = origins, report


def _run_hooks(module: Any, checkpoint: dict[str, Any], prefix: str) -> None:
    """Replaces NxD's ``invoke_preshard_hook``, and reports unused tensors after the hooks.

    NxD calls that function for each module, starting with the whole model, whose prefix is empty.
    Afterwards it drops every name that the model lacks.
    """
    if prefix or not isinstance(checkpoint, Watched):
        _invoke_preshard_hook(module, checkpoint, prefix)
        return
    with Lineage(checkpoint, checkpoint.origins) as lineage:
        _invoke_preshard_hook(module, checkpoint, prefix)
    checkpoint.origins = origins = lineage.origins(checkpoint)
    # A layer with adapters has "base_layer" in its names, which the checkpoint gets only after the
    # hooks have run.
    parameters = {*module.state_dict()}
    parameters |= {name.replace(".base_layer.", ".") for name in parameters}
    placed = set().union(*(origins[name] for name in parameters & origins.keys()))
    for origin in sorted(set().union(*origins.values()) - placed):
        checkpoint.report(origin)


_invoke_preshard_hook, trace.invoke_preshard_hook = trace.invoke_preshard_hook, _run_hooks
