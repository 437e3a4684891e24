"""Finds a model's config.json, and later its weights, in a folder or on the hub."""

from __future__ import annotations

import functools
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import EntryNotFoundError

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import AdapterError, UnsupportedError
from vllm_neuron.model import draft_heads, text_config
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.text_config import overridden
from vllm_neuron.model.weights import formats

logger = logging.getLogger(__name__)

_MODELOPT_FILE = "hf_quant_config.json"


def _find(path: str, name: str, revision: str | None, token: Any) -> Path:
    """Returns the path of one of the model's files, and downloads it if ``path`` is a hub id."""
    if Path(path).exists():
        return Path(path, name)
    return Path(huggingface_hub.hf_hub_download(path, name, revision=revision, token=token))


def has_file(checkpoint: Checkpoint, name: str, token: Any) -> bool:
    try:
        return _find(checkpoint.path, name, checkpoint.revision, token).is_file()
    except (OSError, ValueError, EntryNotFoundError):
        return False


def read_config(path: str, revision: str | None = None, token: Any = None) -> dict[str, Any]:
    try:
        config = json.loads(_find(path, "config.json", revision, token).read_bytes())
    except (OSError, ValueError) as error:
        raise UnsupportedError(
            f"{path} has no readable config.json ({error}). "
            "Give a hub id or a folder in Hugging Face's format."
        ) from error
    if isinstance(config, dict) and config.get("speculators_model_type") == "eagle3":
        config = draft_heads.from_speculators(config)
    if not isinstance(config, dict) or "model_type" not in config:
        raise UnsupportedError(f"The config.json of {path} has no model_type.")
    return text_config.without_thinker(config)


def read_checkpoint(
    path: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    token: Any = None,
    changes: Mapping[str, Any] | None = None,
    config_path: str | None = None,
) -> Checkpoint:
    """Returns the Checkpoint at a folder or a hub id, and reads only its small files.

    ``changes`` are the user's hf_overrides, and ``config_path`` is another place to take
    config.json from. Raises UnsupportedError if there is no text decoder that we can read.
    """
    changes = changes or {}
    saved = read_config(config_path or path, revision, token)
    whole = overridden(saved, changes)
    text = text_config.decoder_config(saved, path)
    config = whole if text is None else text_config.with_changes(text, changes)
    described = formats.described_in(whole) or formats.described_in(config)
    stored = formats.identify(described or _modelopt_file(path, revision, token), path)
    return Checkpoint(
        path,
        {key: value for key, value in config.items() if key not in formats.CONFIG_KEYS},
        revision,
        trust_remote_code,
        whole_config=None if text is None else whole,
        stored_format=stored._asdict() if stored else None,
    )


def describe_target(model: Any) -> Checkpoint:
    """Returns the served model's Checkpoint. ``model`` is its ModelConfig or its EngineArgs."""
    if callable(model.hf_overrides):
        raise UnsupportedError("hf_overrides must be a dictionary on Neuron, not a function.")
    changes = dict(model.hf_overrides or {})
    for key in "rope_scaling", "rope_theta":  # vLLM 0.9.2 has separate flags for these.
        if value := getattr(model, key, None):
            changes[key] = value
    return read_checkpoint(
        model.model, model.revision, model.trust_remote_code, model.hf_token, changes,
        model.hf_config_path,
    )  # fmt: skip


def architecture_name(checkpoint: Checkpoint) -> str:
    """Returns the class that config.json names, or else the model's type."""
    config = checkpoint.whole_config or checkpoint.config
    return str((config.get("architectures") or [config["model_type"]])[0])


def tokenizer_of(model_config: Any) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        model_config.tokenizer,
        revision=model_config.tokenizer_revision,
        trust_remote_code=model_config.trust_remote_code,
        token=model_config.hf_token,
    )


def _modelopt_file(path: str, revision: str | None, token: Any) -> dict[str, Any] | None:
    """Returns ModelOpt's description of the weights, or None if the checkpoint has none.

    ModelOpt records that in a file of its own, so config.json may look like a float model's.
    """
    try:
        text = _find(path, _MODELOPT_FILE, revision, token).read_bytes()
    except (OSError, ValueError, EntryNotFoundError):
        return None  # If the hub merely did not answer, the weights are still checked later.
    try:
        described = json.loads(text)
        described = described.get("quantization", described)
        return {**described, "quant_method": "modelopt", "quant_algo": described["quant_algo"]}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"The {_MODELOPT_FILE} of {path} does not say how its weights are quantized, so "
            "download it again or use the float checkpoint."
        ) from error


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
                allow_patterns=["*.json", *code, *[weights] * (not checkpoint.is_random)],
                ignore_patterns=["*/*", "consolidated*"],
            )
        except (OSError, ValueError) as error:
            raise UnsupportedError(
                f"{checkpoint.path} cannot be downloaded ({error}). Check its id and revision, "
                "your token and the free disk space."
            ) from error
        if checkpoint.is_random or any(Path(local).glob(weights)):
            return replace(checkpoint, path=local)
    raise UnsupportedError(f"{checkpoint.path} has no safetensors or PyTorch weights.")


def adapter_folder(name: str, path: str, spec: Spec) -> str:
    """Returns the local folder of a LoRA adapter, and downloads it if ``path`` is a hub id.

    An adapter that is listed in the overrides is looked up by its name alone.
    """
    folder = Path(spec.preloaded_adapters.get(name, path)).expanduser()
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
