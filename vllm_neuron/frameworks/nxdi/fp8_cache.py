"""NxDI's 8-bit cache, whose settings changed their meaning in release 0.8.

Before it, ``kv_cache_quant`` chose the cache's type. From it on, that key only lets the compiler
accept E4M3 floats, and ``kv_quant_config`` chooses the type. Only these later releases have scales.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from vllm_neuron.device.spec import E4M3, GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.nxdi import support
from vllm_neuron.machine.hardware import LARGEST_E4M3
from vllm_neuron.model.weights import cache_scales


def settings(spec: GraphSpec) -> dict[str, Any]:
    """Returns the NeuronConfig settings for the 8-bit cache, if the part has one."""
    if not is_on(spec):
        return {}
    if support.release() < (0, 8):
        return {"kv_cache_quant": True}
    # A direct cast would neither scale a value nor limit it to the format's range.
    chosen = {"quant_dtype": _dtype(spec), "direct_cast": False}
    return {"kv_cache_quant": True, "kv_quant_config": chosen}


def _dtype(spec: GraphSpec) -> torch.dtype:
    if name := spec.cache_dtype:
        return cache_scales.DTYPES[name]
    chosen = spec.overrides["kv_quant_config"]
    if chosen in ({}, {"direct_cast": False}):
        return cache_scales.DTYPES[E4M3]
    raise UnsupportedError(
        f"The kv_quant_config override {chosen} is not supported: an 8-bit cache must hold floats, "
        "scaled by layer and limited to their range. Replace it with --kv-cache-dtype fp8."
    )


def check_scales(spec: GraphSpec) -> None:
    """Raises UnsupportedError if the cache needs stored scales that cannot be applied."""
    if is_on(spec) and support.release() < (0, 8):
        cache_scales.require_none(spec.model, "this release of NxDI")
    elif is_on(spec):
        cache_scales.read(spec.model)


def scale_weights(spec: GraphSpec, layers: int) -> dict[str, torch.Tensor]:
    """Returns the scales as the weights of NxDI's cache. One that is not stored is 1."""
    if not is_on(spec) or support.release() < (0, 8):
        return {}
    scales = cache_scales.for_the_chip(spec.model)
    return {
        f"kv_mgr.{side}_scales.{layer}": torch.tensor([scales.get((layer, side), 1.0)])
        for layer in range(layers)
        for side in "kv"
    }


def saturating_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Takes the place of the plain cast with which NxDI writes its cache before release 0.8."""
    return tensor.clamp(-LARGEST_E4M3, LARGEST_E4M3).to(dtype)


def is_on(spec: GraphSpec) -> bool:
    """Whether the flag or NxDI's own keys give this part an 8-bit cache."""
    return bool(spec.cache_dtype) or is_set_by(spec.overrides)


def is_set_by(chosen: Mapping[str, Any]) -> bool:
    """Whether these NeuronConfig settings give an 8-bit cache on the installed release."""
    if support.release() < (0, 8):
        return bool(chosen.get("kv_cache_quant"))
    return chosen.get("kv_quant_config") is not None
