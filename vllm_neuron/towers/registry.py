"""Finds a checkpoint's tower."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from vllm_neuron.device.spec import GraphSpec, Spec
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights import formats
from vllm_neuron.towers.base import Tower
from vllm_neuron.towers.gemma3 import Gemma3
from vllm_neuron.towers.idefics3 import Idefics3
from vllm_neuron.towers.llava import Llava
from vllm_neuron.towers.pixtral import Pixtral
from vllm_neuron.towers.qwen_vl import QwenVL

# By the whole model's model_type.
TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3,
    "llava": Llava,
    "mistral3": Pixtral,
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), QwenVL),
}


def why_no_images(checkpoint: Checkpoint) -> str | None:
    """Says why we cannot run the checkpoint's vision tower, or returns None if we can."""
    whole = checkpoint.whole_config or {}
    if whole.get("vision_config") is None:
        return "the model has no vision tower"
    if whole["model_type"] not in TOWERS:
        return f"we lack the vision tower of {whole['model_type']}"
    return TOWERS[whole["model_type"]].why_unsupported(whole)


def fields_of(modality: str) -> list[str]:
    """Returns the processors' fields that some tower reads."""
    return sorted({name for tower in TOWERS.values() for name in tower.fields.get(modality, ())})


def tower_for(config: Any) -> Tower:
    """Returns the adapter for a whole model's ``PretrainedConfig``."""
    return TOWERS[config.model_type](config)


def tower_of(checkpoint: Checkpoint) -> Tower:
    """Returns the adapter, whose config is as if the model were stored in floats."""
    values = checkpoint.whole_config or {}
    values = {key: value for key, value in values.items() if key not in formats.CONFIG_KEYS}
    return tower_for(load_config(replace(checkpoint, config=values, whole_config=None)))


def served_tower(spec: Spec | GraphSpec) -> Tower:
    """Returns the tower whose vectors the decoder takes, or one that takes no media."""
    return tower_of(spec.model) if spec.takes_images else Tower()
