"""Marks vLLM's defaults, so that a user who passes the same value is known to have chosen it.

Most engine arguments need no mark, since their default is None or means the same to us.
"""

from __future__ import annotations

from typing import Any

# Left out, the first is taken from a stored build, and the second has a default of our own.
NAMES = "tensor_parallel_size", "gpu_memory_utilization"


class _DefaultInt(int):
    pass


class _DefaultFloat(float):
    pass


def marked(default: Any) -> Any:
    """Returns a number that equals ``default``, and that keeps its mark when it is pickled."""
    if isinstance(default, int):
        return _DefaultInt(default)
    return _DefaultFloat(default) if isinstance(default, float) else default


def is_marked(value: Any) -> bool:
    return isinstance(value, _DefaultInt | _DefaultFloat)


def unmarked(value: Any) -> Any:
    return value.real if is_marked(value) else value
