"""Reads the two files of a PEFT adapter, and refuses what is not plain LoRA for any model."""

from __future__ import annotations

import json
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from vllm_neuron.errors import AdapterError

Pair = dict[str, Tensor]  # One layer's stored factors, by "A" and "B".

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_APPLIED_PARAMETER = re.compile(r"(.*\.)?((gate_up|up|down)_proj|(gate|router)\.weight)")
# With any other setting turned on, an adapter may do more than turn W into W + scale * B @ A. The
# settings of an initialisation have no effect unless init_lora_weights names it.
_APPLIED_OR_HARMLESS = """
    r lora_alpha rank_pattern alpha_pattern use_rslora fan_in_fan_out
    target_modules target_parameters exclude_modules layers_to_transform layers_pattern
    ensure_weight_tying
    peft_type peft_version task_type auto_mapping base_model_name_or_path revision
    inference_mode lora_dropout merge_weights runtime_config megatron_config megatron_core
    qalora_group_size loftq_config eva_config corda_config astra_config lora_ga_config
    unsloth_training_method
""".split()
# These settings are harmless only with these values, in lower case. Every other initialisation of
# PEFT 0.22 changes the base weights, which the adapter does not carry.
_HARMLESS_VALUES = {
    "bias": ("none",),
    "init_lora_weights": ("true", "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise AdapterError(
            f"adapter_config.json is missing or unreadable ({error}). "
            "Give the folder that PEFT's save_pretrained wrote."
        ) from error
    if not isinstance(config, dict) or config.get("peft_type", "LORA") != "LORA":
        raise AdapterError("its peft_type is not LORA. Merge it into the model instead.")
    used = [
        f"{key}={value}" if key in _HARMLESS_VALUES else key
        for key, value in config.items()
        if (value or value == {})  # PEFT turns a variant on for any dictionary of its settings.
        and key not in _APPLIED_OR_HARMLESS
        and str(value).lower() not in _HARMLESS_VALUES.get(key, ())
    ]
    parameters = config.get("target_parameters") or []
    used += [
        f"target_parameters={each}"
        for each in (parameters if isinstance(parameters, list) else [[parameters]])
        if not _APPLIED_PARAMETER.fullmatch(str(each))
    ]
    if used:
        raise AdapterError(
            f"it uses {', '.join(used)}, which this backend does not apply. "
            "Merge it into the model with PEFT's merge_and_unload, or delete a key that PEFT "
            "ignores."
        )
    return config


def read_tensors(folder: Path) -> tuple[dict[str, Pair], dict[str, Tensor]]:
    """Returns the factors by their layer's name, and all other tensors by their own."""
    file = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if file is None:
        raise AdapterError(f"it has no {' or '.join(WEIGHT_FILES)}.")
    try:
        if file.suffix == ".bin":
            tensors = dict(torch.load(file, map_location="cpu", weights_only=True))
        else:
            tensors = safetensors.torch.load(file.read_bytes())
    except (
        safetensors.SafetensorError, OSError, RuntimeError, EOFError, TypeError, ValueError,
        pickle.UnpicklingError,
    ) as error:  # fmt: skip
        raise AdapterError(f"{file.name} is truncated or damaged ({error}).") from error
    pairs: dict[str, Pair] = {}
    others = {}
    for key, tensor in tensors.items():
        name = key.removeprefix("base_model.model.")
        if not (match := _FACTOR.fullmatch(name)):
            others[name] = tensor
            continue
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            remedy = "Save the adapter with float weights."
            raise AdapterError(f"{key} is stored as {tensor.dtype}. {remedy}")
        if (side := match[2] or match[3]) in pairs.setdefault(match[1], {}):
            raise AdapterError(f"it holds {key} under two names. Save it again with PEFT.")
        pairs[match[1]][side] = tensor
    if not pairs:
        raise AdapterError(f"{file.name} holds no LoRA factors.")
    for name, pair in pairs.items():
        if len(pair) < 2 or any(each.dim() != 2 or not len(each) for each in pair.values()):
            raise AdapterError(f"{name} lacks one of its two factors.")
    return pairs, others


def targets_parameter(config: dict[str, Any], name: str) -> bool:
    """Whether the adapter was made for this tensor, and not for a module."""
    return any(f".{name}".endswith(f".{each}") for each in config.get("target_parameters") or ())


def setting(name: str, config: dict[str, Any], key: str, patterns: str) -> float:
    """Returns one layer's value of ``key``, which an entry of ``config[patterns]`` may override."""
    try:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return float(value)
        return float(config[key])
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise AdapterError(f"adapter_config.json has no valid {key}.") from error
