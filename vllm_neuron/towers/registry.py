"""Finds a checkpoint's tower."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import transformers

from vllm_neuron.device.spec import GraphSpec, Spec
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights import formats
from vllm_neuron.towers.base import Settings, Tower
from vllm_neuron.towers.gemma3 import Gemma3
from vllm_neuron.towers.gemma4 import Gemma4
from vllm_neuron.towers.idefics3 import Idefics3
from vllm_neuron.towers.llama4 import Llama4
from vllm_neuron.towers.llava import Llava
from vllm_neuron.towers.pixtral import Pixtral
from vllm_neuron.towers.qwen3_asr import Qwen3ASR
from vllm_neuron.towers.qwen_vl import QwenVL
from vllm_neuron.towers.whisper import Whisper

# By the whole model's model_type.
TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "llama4": Llama4,
    "llava": Llava,
    "mistral3": Pixtral,
    "qwen3_asr": Qwen3ASR,
    "whisper": Whisper,
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), QwenVL),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QwenVL),
}


def why_no_tower(checkpoint: Checkpoint) -> str | None:
    """Says why we cannot run a tower of the checkpoint's, or returns None if we can."""
    whole = checkpoint.whole_config or {}
    if not whole:
        return "the model has no tower for them"
    name = whole["model_type"]
    if name not in TOWERS:
        return f"we lack the tower of {name}"
    if name not in transformers.CONFIG_MAPPING:
        return f"the tower of {name} needs vLLM 0.35, with transformers 5"
    if TOWERS[name].kind == "vision" and whole.get("vision_config") is None:
        return "the model has no vision tower"
    return TOWERS[name].why_unsupported(whole)


def modalities_of(checkpoint: Checkpoint) -> list[str]:
    """Returns the kinds of input that the checkpoint's tower takes, such as "image"."""
    tower = TOWERS.get((checkpoint.whole_config or {}).get("model_type", ""), Tower)
    return list(tower.fields)


def for_processor(checkpoint: Checkpoint, given: Settings) -> Checkpoint:
    """Returns the Checkpoint whose tower suits a server's ``mm_processor_kwargs``."""
    whole = checkpoint.whole_config or {}
    changes = TOWERS[whole["model_type"]].config_changes(given)
    return replace(checkpoint, whole_config=whole | changes)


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
    return tower_of(spec.model) if spec.takes_media else Tower()
