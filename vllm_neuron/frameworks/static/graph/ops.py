"""Replaces the operators that go wrong on the way to a device, and finds those with no graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_neuron.sampling import ranking
from vllm_neuron.sampling.graph_ops import one_hot, split, take, take_rows

# For a few picks from a short dimension, comparing each with every place is quicker than indexing.
_FEW_PICKS, _SHORT_DIMENSION = 32, 1024
_TOPK = torch._C._VariableFunctions.topk


class KnownOperators(TorchFunctionMode):
    """A context that replaces what the compiler lacks, torch-xla gets wrong or the chip is slow at.

    It also raises if the model reads a tensor's values with ``tolist`` or ``numpy``.
    """

    def __init__(self) -> None:
        super().__init__()
        self._repeated: list[Tensor] = []  # Indices that are the same along their last dimension.

    def __enter__(self) -> KnownOperators:
        # torch-neuronx puts a function of its own in this name, which we would never see called.
        self._topk, torch.topk = torch.topk, _TOPK
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        torch.topk = self._topk

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy):
            raise RuntimeError(f"it reads a tensor with {func.__name__}")
        if func in _GATHERS:
            return self._gather(*args, **kwargs or {})
        result = _REPLACED.get(func, func)(*args, **kwargs or {})
        if func in (Tensor.repeat, Tensor.expand) and _is_column_of_indices(args[0]):
            self._repeated.append(result)
        return result

    def _gather(self, input: Tensor, dim: int, index: Tensor) -> Tensor:
        """``gather`` moves single values, even where its index spells out whole rows."""
        if _is_short(input, dim, index):
            return take(input, index).to(input.dtype)
        takes_rows = input.dim() == 3 and dim in (1, -2) and input.shape[::2] == index.shape[::2]
        if takes_rows and any(index is each for each in self._repeated):
            return take_rows(input, index[..., 0])
        return input.gather(dim, index)


class WithoutValues(TorchDispatchMode):
    """A context that raises on any operation whose shape or Python result depends on the data.

    A trace would silently freeze whatever the example input happened to give.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        needs_values = (
            torch.Tag.data_dependent_output in func.tags
            or torch.Tag.dynamic_output_shape in func.tags
        )
        # Indexing depends on the data only if the index is a boolean mask.
        if func is torch.ops.aten.index.Tensor:
            needs_values = any(each is not None and each.dtype == torch.bool for each in args[1])
        if needs_values:
            raise RuntimeError(f"it calls {func}")
        return func(*args, **kwargs or {})


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = ranking.largest((input if largest else -input).movedim(dim, -1), k)
    values = values if largest else -values
    return torch.return_types.topk((values.movedim(-1, dim), indices.long().movedim(-1, dim)))


def _split(tensor: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, ...]:
    """The size or the sizes come first, under one of three names."""
    dim = named.pop("dim", arguments[1] if len(arguments) > 1 else 0)
    sizes, *_ = *arguments, *named.values()
    return tensor.split(sizes, dim) if isinstance(sizes, int) else split(tensor, sizes, dim)


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    """torch-xla hands this operator's value to the graph in float64, which the compiler refuses."""
    filling = value.to(input) if isinstance(value, Tensor) else torch.full_like(input, value)
    return torch.where(mask, filling, input)


def _compared(compare: Callable[..., Tensor], input: Tensor, other: Any) -> Tensor:
    """torch-xla compares with a Python float in float64, too."""
    if isinstance(other, float):
        other = torch.full_like(input, other, dtype=torch.result_type(input, other))
    return compare(input, other)


def _is_short(input: Tensor, dim: int, index: Tensor) -> bool:
    """Whether ``index`` picks a few values from a short last dimension, in every row."""
    is_last = dim in (-1, input.dim() - 1) and input.shape[:-1] == index.shape[:-1]
    return is_last and _are_few(index, input.shape[-1])


def _are_few(index: Tensor, length: int) -> bool:
    return index.shape[-1] <= _FEW_PICKS and length <= _SHORT_DIMENSION


def _is_column_of_indices(tensor: Tensor) -> bool:
    return tensor.dtype == torch.long and tensor.shape[-1:] == (1,)


def _indexed(table: Tensor, index: Any) -> Tensor:
    """A router may look up a scale for each expert that it has picked."""
    is_look_up = isinstance(index, Tensor) and index.dtype == torch.long and index.dim() > 0
    if is_look_up and table.dim() == 1 and _are_few(index, len(table)):
        return take(table, torch.where(index < 0, index + len(table), index)).to(table.dtype)
    return table[index]


def _scatter(input: Tensor, dim: int, index: Tensor, *arguments: Any, **named: Any) -> Tensor:
    """A router marks or weighs its picks in this way."""
    source, *reduction = *arguments, *named.values()
    is_tensor = isinstance(source, Tensor)
    is_plain = not is_tensor or (source.shape == index.shape and source.is_floating_point())
    if reduction or not (is_plain and _is_short(input, dim, index)):
        return input.scatter(dim, index, *arguments, **named)
    marks = one_hot(index, input.shape[-1])
    if is_tensor:
        source = torch.where(marks, source[..., None], -torch.inf).amax(-2)
    return _masked_fill(input, marks.any(-2), source)


def _in_place(operator: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(operator(input, *args, **kwargs))


class _Complex:
    """Complex numbers as two real tensors, with as much arithmetic as RoPE needs."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag, self.device = real, imag, real.device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.view_as_real:
            return NotImplemented
        return torch.stack([args[0].real, args[0].imag], -1)

    def __mul__(self, other: _Complex | float) -> _Complex:
        if not isinstance(other, _Complex):
            return _Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        return _Complex(real, self.real * other.imag + self.imag * other.real)

    def to(self, device: torch.device) -> _Complex:
        return _Complex(self.real.to(device), self.imag.to(device))

    def __getitem__(self, index: Any) -> _Complex:
        return _Complex(self.real[index], self.imag[index])

    def unsqueeze(self, dim: int) -> _Complex:
        return _Complex(self.real.unsqueeze(dim), self.imag.unsqueeze(dim))


def _spellings(*names: str) -> list[Any]:
    return [getattr(at, name) for name in names for at in (torch, Tensor) if hasattr(at, name)]


_GATHERS = _spellings("gather")
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_REPLACED: dict[Any, Any] = {
    _TOPK: _topk,
    Tensor.topk: _topk,
    **dict.fromkeys(_spellings("split", "split_with_sizes"), _split),
    **dict.fromkeys(_spellings("masked_fill"), _masked_fill),
    Tensor.__getitem__: _indexed,
    **dict.fromkeys(_spellings("scatter"), _scatter),
    Tensor.masked_fill_: partial(_in_place, _masked_fill),
    Tensor.scatter_: partial(_in_place, _scatter),
    **{
        each: partial(_compared, each)
        for name in _COMPARISONS
        for each in (getattr(torch, name), getattr(Tensor, name), getattr(Tensor, f"__{name}__"))
    },
    torch.polar: lambda length, angle: _Complex(length * angle.cos(), length * angle.sin()),
    torch.view_as_complex: lambda pairs: _Complex(*pairs.unbind(-1)),
}
