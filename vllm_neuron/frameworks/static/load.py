"""Loads a Hugging Face model as static graphs, and proves them against the model itself."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from vllm_neuron.device.interface import Device, UnsupportedError
from vllm_neuron.device.keys import require_known
from vllm_neuron.device.model import load_config
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.static.attention import IMPLEMENTATION
from vllm_neuron.frameworks.static.device import Layout, StaticDevice
from vllm_neuron.frameworks.static.graph import BlockCache, StaticModel

_PROBE = 8


def load(spec: Spec) -> Device:
    require_known(spec.overrides, (), "override_neuron_config")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        spec.model.path,
        config=load_config(spec.model),
        torch_dtype=getattr(torch, spec.dtype),
        trust_remote_code=spec.model.trust_remote_code,
        attn_implementation="eager",
    ).eval()
    ids = torch.arange(1, _PROBE + 1)[None]
    with torch.no_grad():
        expected = model(input_ids=ids, use_cache=False).logits[0, -1].float()
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PretrainedConfig):
            module.config._attn_implementation = IMPLEMENTATION
    static = StaticModel(model, BlockCache(1, _PROBE))
    _prove(static, ids, expected)
    layout = Layout(spec)
    static.cache = BlockCache(layout.scratch + 1, layout.block)
    return StaticDevice(static, layout, spec)


def _prove(static: Any, ids: torch.Tensor, expected: torch.Tensor) -> None:
    """A prefill and a decode must give the model's own logits: it may keep state that we miss."""
    positions, zero = torch.arange(_PROBE)[None], torch.zeros(1, dtype=torch.long)
    with torch.no_grad():
        for part in slice(0, -1), slice(-1, None):
            logits = static(
                ids[:, part], positions[:, part], positions[:, part], zero[None], zero, zero
            )
    tolerance = 1e-3 if static.model.dtype == torch.float32 else 0.1
    error = (logits[0, 0] - expected).norm() / (expected - expected.mean()).norm()
    if not static.cache.buffers or not error < tolerance:
        raise UnsupportedError(
            f"{type(static.model).__name__} cannot run as static graphs: it keeps state or "
            "positions outside transformers' attention interface, as state-space layers and "
            "ALiBi do. Serve it with another vLLM backend."
        )
