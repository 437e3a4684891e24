"""Finds a model's config.json, and later its weights, in a folder or on the hub."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from vllm_neuron.device.spec import Lora
from vllm_neuron.errors import AdapterError, UnsupportedError
from vllm_neuron.model.checkpoint import Checkpoint

_MODELOPT_FILE = "hf_quant_config.json"


def _find(path: str, name: str, revision: str | None, token: Any) -> Path:
    """Returns the path of one of the model's files, and downloads it if ``path`` is a hub id."""
    if Path(path).exists():
        return Path(path, name)
    return Path(huggingface_hub.hf_hub_download(path, name, revision=revision, token=token))


def read_config(path: str, revision: str | None = None, token: Any = None) -> dict[str, Any]:
    try:
        config = json.loads(_find(path, "config.json", revision, token).read_bytes())
    except (OSError, ValueError) as error:
        raise UnsupportedError(
            f"{path} has no readable config.json ({error}). "
            "Give a hub id or a folder in Hugging Face's format."
        ) from error
    if not isinstance(config, dict) or "model_type" not in config:
        raise UnsupportedError(f"The config.json of {path} has no model_type.")
    return config


def describe(path: str, revision: str | None, model_config: Any) -> Checkpoint:
    """Returns the Checkpoint of a draft model. ``model_config`` is the target's ModelConfig."""
    config = read_config(path, revision, model_config.hf_token)
    refuse_unreadable(config, path, revision, model_config.hf_token)
    return Checkpoint(path, config, revision, model_config.trust_remote_code)


def describe_target(model_config: Any) -> Checkpoint:
    """Returns the served model's Checkpoint, with the user's changes to its configuration."""
    path, revision, token = model_config.model, model_config.revision, model_config.hf_token
    saved = read_config(model_config.hf_config_path or path, revision, token)
    changes = model_config.hf_overrides or {}
    if callable(changes):
        raise UnsupportedError("hf_overrides must be a dictionary on Neuron, not a function.")
    config = saved | changes
    for key in "rope_scaling", "rope_theta":  # vLLM 0.9.2 has separate flags for these.
        if value := getattr(model_config, key, None):
            config[key] = value
    refuse_unreadable(config, path, revision, token)
    return Checkpoint(path, config, revision, model_config.trust_remote_code)


def refuse_unreadable(
    config: dict[str, Any], path: str, revision: str | None = None, token: Any = None
) -> None:
    """Raises UnsupportedError for a pre-quantized, multimodal or encoder-decoder model."""
    if quantization := config.get("quantization_config"):
        raise _quantized(path, f"the {quantization.get('quant_method')} format")
    if algorithm := _modelopt_algorithm(path, revision, token):
        raise _quantized(path, f"ModelOpt's {algorithm} format (see its {_MODELOPT_FILE})")
    if config.get("is_encoder_decoder") or {"vision_config", "audio_config"} & set(config):
        raise UnsupportedError(
            f"{path} ({config['model_type']}) is a multimodal or encoder-decoder model. This "
            "backend runs text decoders: Llama, Mistral, Mixtral, Qwen, Gemma, Phi, GPT-2 and "
            "the others in docs/models.md."
        )


def _quantized(path: str, format_name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} is quantized in {format_name}, which this backend cannot read. Use the float "
        "checkpoint, with --quantization neuron_quant for 8-bit weights."
    )


def _modelopt_algorithm(path: str, revision: str | None, token: Any) -> str | None:
    """Returns the algorithm with which ModelOpt quantized the weights, or None if it did not.

    ModelOpt records that in a file of its own, so config.json may look like a float model's.
    """
    try:
        text = _find(path, _MODELOPT_FILE, revision, token).read_bytes()
    except (OSError, ValueError, EntryNotFoundError):
        return None  # If the hub merely did not answer, the weights are still checked later.
    try:
        described = json.loads(text)
        # This is null if only the KV cache is quantized.
        algorithm: str | None = described.get("quantization", described)["quant_algo"]
    except (AttributeError, KeyError, TypeError, ValueError):
        return "own"
    return algorithm


def download(checkpoint: Checkpoint, folder: str | None = None, token: Any = None) -> Checkpoint:
    """Returns the Checkpoint with a local path, after downloading it if necessary.

    The libraries need a local folder. Given a hub id, they ignore the revision or fail.
    """
    if Path(checkpoint.path).is_dir():
        return checkpoint
    for weights in "*.safetensors", "pytorch_model*.bin":
        code = ["*.py"] if checkpoint.trust_remote_code else []
        try:
            local = huggingface_hub.snapshot_download(
                checkpoint.path,
                revision=checkpoint.revision,
                cache_dir=folder,
                token=token,
                allow_patterns=["*.json", weights, *code],
                ignore_patterns=["*/*", "consolidated*"],
            )
        except (OSError, ValueError) as error:
            raise UnsupportedError(
                f"{checkpoint.path} cannot be downloaded ({error}). Check its id and revision, "
                "your token and the free disk space."
            ) from error
        if any(Path(local).glob(weights)):
            return replace(checkpoint, path=local)
    raise UnsupportedError(f"{checkpoint.path} has no safetensors or PyTorch weights.")


def already_downloaded(checkpoint: Checkpoint, folder: str | None = None) -> Checkpoint:
    """Returns the Checkpoint with its local path if it has one, and never asks the hub."""
    if Path(checkpoint.path).exists():
        return checkpoint
    with contextlib.suppress(ValueError):  # The path is no hub id either.
        config = huggingface_hub.try_to_load_from_cache(
            checkpoint.path, "config.json", cache_dir=folder, revision=checkpoint.revision
        )
        if isinstance(config, str):
            return replace(checkpoint, path=str(Path(config).parent))
    return checkpoint


def adapter_folder(name: str, path: str, lora: Lora) -> str:
    """Returns the local folder of a LoRA adapter, and downloads it if ``path`` is a hub id.

    An adapter that is listed in the overrides is looked up by its name alone.
    """
    folder = Path(lora.preloaded.get(name, path)).expanduser()
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        return str(folder.absolute())
    return _download_adapter(path)


@functools.cache
def _download_adapter(hub_id: str) -> str:
    try:
        return huggingface_hub.snapshot_download(hub_id, allow_patterns=["adapter_*"])
    except (OSError, ValueError) as error:
        raise AdapterError(
            f"The LoRA adapter {hub_id} is neither a folder nor a hub id that downloads ({error})."
        ) from error
