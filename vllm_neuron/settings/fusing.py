"""Decides whether a draft model is also fused with its target."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron.device import memory
from vllm_neuron.device.interface import UnsupportedError
from vllm_neuron.device.spec import STATIC, Spec
from vllm_neuron.settings import cache

logger = logging.getLogger(__name__)


def decide(spec: Spec, given: Mapping[str, Any]) -> Spec:
    asked = given["override_neuron_config"].get("enable_fused_speculation")
    if not spec.speculation or spec.speculation.method == "eagle" or asked is False:
        return spec
    fused = replace(spec, speculation=replace(spec.speculation, fused=True))
    obstacle = _obstacle(fused, cache.budget(spec, given))
    if obstacle and asked:
        raise UnsupportedError(
            f"enable_fused_speculation cannot be honoured: {obstacle}. Remove it."
        )
    if obstacle and spec.speculation.draft:
        logger.info("The draft and the target run in turn, not fused: %s.", obstacle)
    return spec if obstacle else fused


def _obstacle(spec: Spec, budget: int) -> str | None:
    if not (spec.speculation and spec.speculation.draft) or spec.framework == STATIC:
        return "that needs a draft model on NxDI or transformers-neuronx"
    if spec.sampling == "host":
        return "a fused graph samples on the device"
    if spec.lora:
        return "a fused graph applies no LoRA adapters"
    if spec.quantization or spec.overrides.get("quantized"):
        return "the draft is not quantized, and the target is"
    if spec.model.config["model_type"] != spec.draft.config["model_type"]:
        return "the two have different architectures"
    if memory.Footprint.of(spec).total(spec.slots * spec.max_len) > budget:
        return "a fused graph's own copy of both models would not fit"
    return None
