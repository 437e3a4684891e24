"""The shapes and models that NxDI's kernels can take. NxDI launches them without checking."""

from __future__ import annotations

from typing import Any

from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi import support
from vllm_neuron.model.architecture import ModelDims
from vllm_neuron.model.config import load_config

_WIDEST_HEAD = 128  # A head must fit across the partitions of a core's on-chip memory.
# The sliding-window kernel is used from the small tile's length on, and works in large tiles once
# the prefill is as long as one.
_SMALL_TILE, _LARGE_TILE = 512, 2048


def without_unfit_kernels(spec: GraphSpec, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns ``settings`` with the kernels that do not fit the model turned off.

    A kernel that the user has explicitly set is left as it is.
    """
    if not support.architecture_of(spec):
        return settings
    # From release 0.9 on there is only one attention kernel, and on Inf2 and Trn1 it does not
    # support a sliding window.
    lacks_window = support.release() > (0, 8) and support.ring(spec)
    if lacks_window or ModelDims.of(spec.model).head_dim > _WIDEST_HEAD:
        settings = {"attn_kernel_enabled": False} | settings
    if spec.model.config["model_type"] == "llama4_text":
        # Llama 4 scales an expert's input by the router's score. On Inf2 and Trn1, NxD does not
        # pass that setting to the experts' kernel for long prompts, which then scales the output.
        experts = {"use_torch_block_wise": True} | settings.get("blockwise_matmul_config", {})
        settings = settings | {"blockwise_matmul_config": experts}
        # By default, NxDI's Llama 4 also decodes through a fused kernel that needs later chips.
        settings = {"moe_fused_nki_kernel_enabled": False} | settings
    return settings


def tiles_window(spec: GraphSpec, settings: dict[str, Any]) -> bool:
    """Whether prefills go through the sliding-window kernel, which only release 0.8 has."""
    return bool(
        support.release() == (0, 8)
        and support.architecture_of(spec)
        and support.ring(spec)
        and getattr(load_config(spec.model), "sliding_window", None)
        and settings.get("attn_kernel_enabled") is not False
    )


def tiled(length: int) -> int:
    """Rounds a prefill bucket up to a length that the sliding-window kernel accepts."""
    if length < _SMALL_TILE:
        return length
    return round_up(length, _SMALL_TILE if length < _LARGE_TILE else _LARGE_TILE)
