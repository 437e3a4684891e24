"""What goes wrong on the way through torch-xla and torch-neuronx, and not on a CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from nxdi_on_cpu.ranks import this_rank

SDK_TOP_K = "aten.topk.default"  # In a Recording it can only be the SDK's own operator.
# torch-xla makes a sort of each of these.
_SORTING = "aten::sort", "aten::topk", "aten::kthvalue"


def refuse_wrong_split(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuses the splits by a list of sizes that torch-xla gets wrong under the SDK's variables.

    It takes each piece to be one run of the tensor's elements, whatever the tensor's strides were.
    """
    if func is not torch.ops.aten.split_with_sizes.default:
        return
    tensor, sizes, dim, *_ = *args, kwargs.get("dim", 0)
    if math.prod(tensor.shape[:dim]) > 1 and max(sizes) < tensor.shape[dim]:
        raise RuntimeError(
            f"torch-xla gives wrong values for a split of {list(tensor.shape)} into "
            f"{list(sizes)} along dimension {dim}"
        )


def refuse_sort(func: Any) -> None:
    if func._schema.name in _SORTING:
        raise RuntimeError(f"{func} becomes a sort, which the compiler lacks")


@contextmanager
def untied(module: torch.nn.Module) -> Iterator[None]:
    """The tracer's ``Module.to`` gives each module new tensors, so tied ones come apart."""
    tables = [table for each in module.modules() for table in (each._parameters, each._buffers)]
    originals = [dict(table) for table in tables]
    for table in tables:
        for name, tensor in table.items():
            if isinstance(tensor, torch.nn.Parameter):
                table[name] = torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
            elif tensor is not None:
                table[name] = tensor.detach()
    try:
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


def wrap_topk() -> None:
    """Puts a wrapper in ``torch.topk``, as importing torch-neuronx does.

    In a trace, a sorted call on the last dimension goes to the SDK's operator, unseen by any mode.
    """
    original = torch.topk

    @functools.wraps(original)
    def topk(
        input: Tensor,
        k: int,
        dim: int | None = None,
        largest: bool = True,
        sorted: bool = True,
        out: Any = None,
    ) -> Any:
        recorder, dim = getattr(this_rank, "recorder", None), -1 if dim is None else dim
        if not (recorder and largest and sorted and out is None and dim in (-1, input.dim() - 1)):
            return original(input, k, dim=dim, largest=largest, sorted=sorted, out=out)
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            made = tuple(original(input, k))
        return recorder.note(SDK_TOP_K, (input, k), {}, made)

    torch.topk = topk
