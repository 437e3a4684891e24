"""Stands in for torch-neuronx's tracer: records a module's operators once, and replays them.

So the Python in a model runs only while it is traced, as rank 0, as it does for a device.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from nxdi_on_cpu import operators, ranks, xla_faults

_NEED_VALUES = "aten._local_scalar_dense", "aten.nonzero", "aten.masked_select", "aten.equal"


class Value(int):
    """The number of a tensor in a Recording."""


@dataclass
class Recording:
    inputs: list[tuple[Value, torch.dtype]]
    named: dict[str, tuple[Value, torch.Size, torch.dtype]]  # The weights and states that it reads.
    steps: list[tuple[str, Any, Any, list[Value]]]
    outputs: list[Value]
    new_states: dict[str, Value]

    @functools.cached_property
    def _last_uses(self) -> list[list[Value]]:
        """What each step is the last to need. A real model's values would fill the memory."""
        last = {
            each: index
            for index, step in enumerate(self.steps)
            for each in tree_leaves(step[1:])
            if type(each) is Value
        }
        uses: list[list[Value]] = [[] for _ in self.steps]
        for value in last.keys() - {*self.outputs, *self.new_states.values()}:
            uses[last[value]].append(value)
        return uses

    def replay(
        self, inputs: Sequence[Tensor], weights: dict[str, Tensor], states: dict[str, Tensor]
    ) -> list[Tensor]:
        values = {}
        for (value, dtype), tensor in zip(self.inputs, inputs, strict=True):
            if tensor.dtype != dtype:
                raise TypeError(f"The graph was compiled for {dtype}, not {tensor.dtype}")
            values[value] = tensor.clone()
        for name, (value, shape, dtype) in self.named.items():
            values[value] = tensor = (states if name in self.new_states else weights)[name]
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                raise RuntimeError(f"{name} does not fit the compiled shape or dtype")

        def look_up(each: Any) -> Any:
            if type(each) is Value:
                return values[each]
            return list(map(look_up, each)) if isinstance(each, list | tuple) else each

        for (name, args, kwargs, results), used in zip(self.steps, self._last_uses, strict=True):
            made = _operator(name)(
                *look_up(args), **{key: look_up(each) for key, each in kwargs.items()}
            )
            values.update(
                zip(results, [made] if isinstance(made, Tensor) else made or (), strict=True)
            )
            for value in used:
                del values[value]
        states.update({name: values[value] for name, value in self.new_states.items()})
        outputs = [values[value] for value in self.outputs]
        values.clear()  # look_up refers to itself, so it would hold them until a collection.
        return outputs


@functools.cache
def _operator(name: str) -> Any:
    root = torch.ops if "." in name else ranks
    found = functools.reduce(getattr, name.split("."), root)
    return functools.partial(operators.product, found) if _is_product(name) else found


def _is_product(name: str) -> bool:
    return not operators.PRODUCTS.isdisjoint(name.split("."))


class _Recorder(TorchDispatchMode):
    def __init__(self, protected: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[tuple[str, Any, Any, list[Value]]] = []
        self.read: set[Value] = set()
        self._values: dict[int, Value] = {}
        self._alive: list[Tensor] = []  # So that no id is used twice.
        self._protected = {each.untyped_storage().data_ptr() for each in protected}

    def name(self, tensor: Tensor) -> Value:
        self._alive.append(tensor)
        self._values[id(tensor)] = value = Value(len(self._alive))
        return value

    def find(self, each: Any) -> Any:
        if not isinstance(each, Tensor):
            return each
        if id(each) not in self._values:  # A constant.
            return each.detach().clone()
        self.read.add(self._values[id(each)])
        return self._values[id(each)]

    def note(self, name: str, args: Any, kwargs: Any, made: Any) -> Any:
        with _disable_current_modes():
            args, kwargs = tree_map(self.find, (args, kwargs))
        self.steps.append(
            (
                name,
                args,
                kwargs,
                [self.name(each) for each in tree_leaves(made) if each is not None],
            )
        )
        return made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(func).startswith(_NEED_VALUES):
            raise RuntimeError(f"{func} needs a tensor's values, which a trace does not have")
        if func._schema.is_mutable and args[0].untyped_storage().data_ptr() in self._protected:
            raise RuntimeError(f"{func} changes a weight or a state in place")
        xla_faults.refuse_wrong_split(func, args, kwargs or {})
        xla_faults.refuse_sort(func)
        if _is_product(str(func)):  # A trace needs no values, and these take most of the time.
            made = args[-1].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        else:
            made = func(*args, **kwargs or {})
        return self.note(str(func), args, kwargs or {}, made)


def record(module: Any, inputs: dict[str, Tensor]) -> Recording:
    buffers = dict(module.named_buffers())
    tensors = dict(module.named_parameters()) | buffers
    recorder = _Recorder(list(tensors.values()))
    given = [(recorder.name(each), each.dtype) for each in inputs.values()]
    named = {name: (recorder.name(each), each.shape, each.dtype) for name, each in tensors.items()}
    ranks.this_rank.recorder = recorder
    try:
        with recorder:
            outputs = module(**inputs)
    finally:
        ranks.this_rank.recorder = None
    new_states = {}
    for name, after in dict(module.named_buffers()).items():
        if after is buffers[name] and named[name][0] not in recorder.read:
            continue
        if after is buffers[name] or (after.shape, after.dtype) != named[name][1:]:
            raise RuntimeError(f"{name} is a buffer, and must be assigned anew in the same shape")
        new_states[name] = recorder.find(after)
        owner, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(owner), leaf, buffers[name])
    returned = [recorder.find(each) for each in outputs]
    read = {name: entry for name, entry in named.items() if entry[0] in recorder.read}
    return Recording(given, read, recorder.steps, returned, new_states)
