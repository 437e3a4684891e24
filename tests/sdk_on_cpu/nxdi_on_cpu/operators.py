"""Device operators, on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nxdi_on_cpu.ranks import this_rank

# Hints to the compiler, which leave their operands as they are.
MARKERS = ("AwsNeuronModuleMarkerStartForward", "AwsNeuronModuleMarkerEndForward")


def rms_norm(x: Tensor, weight: Tensor, eps: float, dim: int) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + eps) * weight


class _Hlo:
    """The few HLO builder calls that NxDI writes by hand, evaluated at once."""

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self.sizes = tuple(value.shape)
        self.dtype = self.scribe = self.u32 = self

    def __getitem__(self, sizes: Sequence[int]) -> _Hlo:
        return _Hlo(self.value.new_empty(tuple(sizes)))

    def Constant(self, constant_value: float) -> _Hlo:
        return _Hlo(torch.tensor(constant_value))

    def Rng(self, low: _Hlo, high: _Hlo, distribution: int) -> _Hlo:
        bounds = float(low.value), float(high.value)
        return _Hlo(self.value.uniform_(*bounds, generator=this_rank.rng))

    def tuple(self, *_: _Hlo) -> _Hlo:
        return self

    def CustomCall(self, *operands: _Hlo, custom_call_target: str) -> Any:
        if custom_call_target not in MARKERS:
            raise NotImplementedError(f"{custom_call_target} needs the Neuron SDK")
        values = [operand.value.clone() for operand in operands]
        return SimpleNamespace(value=values[0] if len(values) == 1 else tuple(values))

    def DynamicUpdateSlice(self, base: _Hlo, update: _Hlo, *starts: _Hlo) -> _Hlo:
        result = window = base.value.clone()
        for dim, (start, size) in enumerate(zip(starts, update.sizes, strict=True)):
            # XLA moves an out-of-range window back inside the operand.
            offset = min(max(int(start.value), 0), base.sizes[dim] - size)
            window = window.narrow(dim, offset, size)
        window.copy_(update.value)
        return _Hlo(result)


def hlo_call(build: Callable[..., _Hlo]) -> Callable[..., Tensor]:
    return lambda *tensors: build(*map(_Hlo, tensors)).value


PRODUCTS = frozenset({"mm", "bmm", "addmm", "matmul", "__matmul__", "linear"})


def product(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Sums in float32 and rounds once, as the chip does. Many CPUs are very slow in bfloat16."""
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if any(each.dtype != torch.bfloat16 for each in operands):
        return func(*args, **kwargs)

    def wide(each: Any) -> Any:
        return each.float() if isinstance(each, Tensor) else each

    return func(*map(wide, args), **{key: wide(each) for key, each in kwargs.items()}).bfloat16()


class XlaTypes(TorchFunctionMode):
    """XLA takes int32 indices and conditions where CPU operators want int64 and bool.

    It also gathers and scatters 8-bit floats, which a CPU moves only as bytes. And the chip's
    E4M3 ends at 240, where PyTorch's goes on to 448.
    """

    _INDEXED = frozenset({"gather", "scatter", "scatter_", "index_fill_"})
    _CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16"})

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.where and args:
            args = (args[0].bool(), *args[1:])
        elif name in self._INDEXED and "index" in kwargs:
            kwargs = {**kwargs, "index": kwargs["index"].long()}
        elif name in self._INDEXED:
            args = (*args[:2], args[2].long(), *args[3:])
        if name in self._INDEXED:
            return _as_bytes(func, args, kwargs)
        if name in PRODUCTS:
            return product(func, *args, **kwargs)
        made = func(*args, **kwargs)
        is_e4m3 = name in self._CASTS and args[0].dtype == torch.float8_e4m3fn
        if is_e4m3 and isinstance(made, Tensor) and made.dtype.itemsize > 1:
            return made.masked_fill(made.abs() > 240, torch.nan)
        return made


def _as_bytes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Calls an operator that only moves elements, on the bytes of any 8-bit floats."""
    dtype = (args[0] if args else kwargs["input"]).dtype
    if dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        return func(*args, **kwargs)

    def view(each: Any) -> Any:
        return each.view(torch.uint8) if getattr(each, "dtype", None) == dtype else each

    return func(*map(view, args), **{key: view(each) for key, each in kwargs.items()}).view(dtype)
