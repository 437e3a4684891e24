"""The shapes that NxDI's attention kernels take. NxDI launches them without checking."""

from __future__ import annotations

from typing import Any

from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.model import Shape, load_config
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.nxdi import support

_WIDEST_HEAD = 128  # A head must fit across the partitions of a core's on-chip memory.
# The sliding-window kernel starts at the small tile, and takes the large one where it fits.
_SMALL_TILE, _LARGE_TILE = 512, 2048


def defaults(spec: Spec) -> dict[str, Any]:
    """Turns the kernels off for a model whose heads they cannot take."""
    is_wide = support.architecture_of(spec) and Shape.of(spec.model).head_dim > _WIDEST_HEAD
    return {"attn_kernel_enabled": False} if is_wide else {}


def tiles_window(spec: Spec, settings: dict[str, Any]) -> bool:
    """Whether prefills go through the sliding-window kernel, which only release 0.8 has."""
    return bool(
        support.release() == (0, 8)
        and support.architecture_of(spec)
        and support.ring(spec)
        and getattr(load_config(spec.model), "sliding_window", None)
        and settings.get("attn_kernel_enabled") is not False
    )


def tiled(length: int) -> int:
    """The shortest prefill bucket of at least ``length`` that a sliding window can have."""
    if length < _SMALL_TILE:
        return length
    return round_up(length, _SMALL_TILE if length < _LARGE_TILE else _LARGE_TILE)
