"""Reads a PEFT LoRA adapter, and refuses one that would not be applied exactly."""

from __future__ import annotations

import functools
import json
import math
import os
import pickle
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from vllm_neuron.errors import AdapterError
from vllm_neuron.model.architecture import meta_model, projections
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights.conversion import renamer

# Identifies one version of an adapter: its path, and each file's inode, size and times.
Stamp = tuple[str | int, ...]

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_OF_DECODER = re.compile(r"(?:model\.)?(?:language_model|text_model|llm|thinker)\.(.+)")
_OF_ENCODER = re.compile(
    r"(model\.|thinker\.)?"
    r"(vision_\w+|visual|audio_\w+|embed_(vision|audio)|multi_modal_projector|connector)\."
)
# With any other setting turned on, an adapter may do more than turn W into W + scale * B @ A. The
# settings of an initialisation have no effect unless init_lora_weights names it.
_APPLIED_OR_HARMLESS = """
    r lora_alpha rank_pattern alpha_pattern use_rslora fan_in_fan_out
    target_modules exclude_modules layers_to_transform layers_pattern ensure_weight_tying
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


class Factors(NamedTuple):
    """The two low-rank matrices of one layer's adapter, which PEFT calls A and B."""

    down: torch.Tensor  # [rank, input]
    up: torch.Tensor  # [output, rank], already scaled


class Layers(dict[str, tuple[int, int]]):
    """The input and output widths of a model's adaptable layers, by the model's names for them."""

    def __init__(self, model: Any, widths: Mapping[str, tuple[int, int]]) -> None:
        super().__init__(widths)
        self._model = model

    def own_name(self, name: str) -> str | None:
        """Returns the model's name for a layer that an adapter names as a checkpoint may.

        A checkpoint may have names that transformers changes as it loads, may lack the base model's
        prefix, or may keep the decoder within a multimodal model. Returns None for a layer of an
        image or audio encoder, which no text passes through.
        """
        if name in self:
            return name
        if _OF_ENCODER.match(name):
            return None
        within = match[1] if (match := _OF_DECODER.fullmatch(name)) else name
        renamed = self._rename(f"{within}.weight").removesuffix(".weight")
        prefixed = f"{self._model.base_model_prefix}.{renamed}"
        spellings = within, renamed, prefixed, f"model.{renamed}", renamed.removeprefix("model.")
        return next((each for each in spellings if each in self), name)

    @functools.cached_property
    def _rename(self) -> Callable[[str], str]:
        return renamer(self._model)


def adaptable(checkpoint: Checkpoint, wanted: list[str] | None) -> Layers:
    """Returns the layers that get adapter tables, with their input and output widths.

    ``wanted`` limits them to those kinds of layer. The experts of a mixture get no tables, because
    an expert sees only the tokens routed to it and cannot tell which sequence each one came from.
    """
    model = meta_model(checkpoint)
    widths = {
        name: each
        for name, each in projections(model).items()
        if ".experts." not in name and (wanted is None or name.rpartition(".")[2] in wanted)
    }
    return Layers(model, widths)


def files_in(path: str) -> list[Path]:
    """Returns the files in the folder that make up an adapter."""
    files = (Path(path, name) for name in ("adapter_config.json", *_WEIGHT_FILES))
    return [file for file in files if os.path.isfile(file)]


def stamp(path: str) -> Stamp:
    """Returns a value that changes whenever the adapter at ``path`` does.

    The value is ``(path,)`` if the folder has none of an adapter's files.
    """
    parts: Stamp = (path,)
    for file in files_in(path):
        with suppress(OSError):  # The file may have just been deleted.
            stat = file.stat()
            parts += stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return parts


def read_adapter(path: str, layers: Layers, max_rank: int) -> dict[str, Factors]:
    """Reads the adapter at ``path``, and returns its factors by layer name.

    Raises AdapterError unless they fit ``max_rank`` and ``layers``, which :func:`adaptable` gives.
    """
    try:
        config = _read_config(Path(path))
        pairs = _read_pairs(Path(path))
        names = {name: layers.own_name(name) for name in pairs}
        if len(found := [each for each in names.values() if each]) != len(set(found)):
            raise AdapterError("it adapts a layer under two names. Save it again with PEFT.")
        if not found:
            raise AdapterError("it adapts only the image or audio half, which is not served.")
        return {
            layer: _factors(name, pairs[name], config, layers, max_rank, layer)
            for name, layer in names.items()
            if layer
        }
    except AdapterError as error:
        raise AdapterError(f"The LoRA adapter at {path} cannot be used: {error}") from error


def _read_config(folder: Path) -> dict[str, Any]:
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
    if used:
        raise AdapterError(
            f"it uses {', '.join(used)}, which this backend does not apply. "
            "Merge it into the model with PEFT's merge_and_unload, or delete a key that PEFT "
            "ignores."
        )
    return config


def _read_pairs(folder: Path) -> dict[str, dict[str, torch.Tensor]]:
    """Returns the stored tensors by layer name, and then by "A" or "B"."""
    file = next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
    if file is None:
        raise AdapterError(f"it has no {' or '.join(_WEIGHT_FILES)}.")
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
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := _TENSOR_NAME.fullmatch(key)):
            raise AdapterError(
                f"it holds {key}, and only the LoRA factors of linear layers are applied. "
                "Merge it into the model with PEFT's merge_and_unload."
            )
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            remedy = "Save the adapter with float weights."
            raise AdapterError(f"{key} is stored as {tensor.dtype}. {remedy}")
        if match[2] in pairs.setdefault(match[1], {}):
            raise AdapterError(f"it holds {key} under two names. Save it again with PEFT.")
        pairs[match[1]][match[2]] = tensor
    if not pairs:
        raise AdapterError(f"{file.name} holds no tensors.")
    return pairs


def _factors(
    name: str,
    pair: dict[str, torch.Tensor],
    config: dict[str, Any],
    layers: Mapping[str, tuple[int, int]],
    max_rank: int,
    layer: str,
) -> Factors:
    """Checks one layer's pair of tensors, and multiplies the adapter's scale into B.

    The adapter calls the layer ``name``, and the model calls it ``layer``.
    """
    if layer not in layers:
        kinds = sorted({layer.rpartition(".")[2] for layer in layers})
        raise AdapterError(
            f"it adapts {name}, which is not among this model's adaptable layers "
            f"({', '.join(kinds)}). It is for another base model, or for other target_modules."
        )
    if len(pair) < 2 or any(each.dim() != 2 or not len(each) for each in pair.values()):
        raise AdapterError(f"{name} lacks one of its two factors.")
    down, up = pair["A"].float(), pair["B"].float()
    rank = len(down)
    if (down.shape[1], *up.shape) != (*layers[layer], rank):
        raise AdapterError(
            f"{name} maps {down.shape[1]} to {len(up)} features, and this model's maps "
            f"{layers[layer][0]} to {layers[layer][1]}. It is for another base model."
        )
    if rank > max_rank:
        raise AdapterError(f"its rank {rank} is over max_lora_rank ({max_rank}). Raise that flag.")
    # The rank sets the scale, so there is no right answer if the two files disagree on it.
    if "r" in config and rank != (stated := _setting(name, config, "r", "rank_pattern")):
        raise AdapterError(
            f"{name} has rank {rank}, and adapter_config.json says {stated:g}. "
            "Use the files of one revision."
        )
    alpha = _setting(name, config, "lora_alpha", "alpha_pattern")
    up = up * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    if not (down.isfinite().all() and up.isfinite().all()):
        raise AdapterError(f"{name} has weights that are not finite.")
    return Factors(down, up)


def _setting(name: str, config: dict[str, Any], key: str, patterns: str) -> float:
    """Returns one layer's value of ``key``, which an entry of ``config[patterns]`` may override."""
    try:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return float(value)
        return float(config[key])
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise AdapterError(f"adapter_config.json has no valid {key}.") from error
