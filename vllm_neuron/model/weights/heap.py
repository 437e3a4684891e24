"""Keeps the gaps that loading leaves in the heap from counting as the process's memory.

Lasting weights alternate with the short-lived pieces that they are computed from. glibc seldom
reuses the gap that an aligned piece leaves, and the gaps can grow as large as the weights.
"""

from __future__ import annotations

import ctypes

from torch import Tensor

_LEAST_BYTES = 8 << 20
# A trim visits every gap, so it waits until the weights have grown by this share.
_SHARE = 0.05


class Trimmer:
    """Counts the tensors that are loaded, and now and then returns the heap's free pages."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
        self._loaded, self._next = 0, _LEAST_BYTES

    def after(self, tensor: Tensor) -> Tensor:
        self._loaded += tensor.nbytes
        if self._trim and self._loaded >= self._next:
            self._trim(0)
            self._next = self._loaded + max(_LEAST_BYTES, int(_SHARE * self._loaded))
        return tensor
