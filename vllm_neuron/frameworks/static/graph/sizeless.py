"""Keeps what is slow to work out about a part, and is the same at each size that sizing tries."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.attention import choice
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model

_T = TypeVar("_T")
_LEFT_OUT = "model", "max_len", "slots", "paging"
_MOST = 1024
_kept: dict[Hashable, Any] = {}


def remembered(part: GraphSpec, key: Hashable, compute: Callable[[], _T]) -> _T:
    """Calls ``compute`` once for all parts that differ only in their length, slots and paging.

    ``key`` names the result, and has whatever else it depends on. Callers only read the result.
    """
    settings = repr([value for name, value in vars(part).items() if name not in _LEFT_OUT])
    whole_key = key, prepared_meta_model(part), choice.has_older_attention(part), settings
    if whole_key not in _kept:
        if len(_kept) >= _MOST:
            _kept.clear()
        _kept[whole_key] = compute()
    result: _T = _kept[whole_key]
    return result
