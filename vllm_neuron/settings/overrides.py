"""Merges the override dictionary from all the places where a user can give it.

Keys that mean the same as a vLLM flag are turned into that flag.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.settings import environment

logger = logging.getLogger(__name__)

SPELLINGS = ("override_neuron_config", "override-neuron-config")

# These override keys become vLLM flags, because the scheduler must agree with the graphs on them.
AS_FLAGS = {
    "tp_degree": "tensor_parallel_size",
    "batch_size": "max_num_seqs",
    "seq_len": "max_model_len",
    "torch_dtype": "dtype",
    "is_prefix_caching": "enable_prefix_caching",
    "pa_block_size": "block_size",
    "pa_num_blocks": "num_gpu_blocks_override",
}
# NxDI derives these from batch_size and seq_len, and we rely on that.
_DERIVED = {
    "max_batch_size": "max_num_seqs",
    "tkg_batch_size": "max_num_seqs",
    "kv_cache_batch_size": "max_num_seqs",
    "max_length": "max_model_len",
    "n_positions": "max_model_len",
}


def gather(user_args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the merged overrides as plain JSON values. The user's dictionaries stay unchanged."""
    additional = user_args.get("additional_config") or {}
    if "neuron_config" in additional:
        raise UnsupportedError(
            "additional_config's neuron_config belongs to AWS's plugin for Trn2 and Trn3. "
            "Here the key is override_neuron_config, and it takes NxDI's own settings."
        )
    merged: dict[str, Any] = {}
    sources = [additional.get(spelling) for spelling in SPELLINGS]
    for source in environment.OVERRIDES.get(), *sources, user_args.get("override_neuron_config"):
        if source is not None and not isinstance(source, Mapping):
            raise UnsupportedError(f"override_neuron_config must be a dictionary, not {source!r}.")
        merged |= json.loads(json.dumps(source or {}, default=_plain))
    return merged


def _plain(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "__dict__"):  # The value is one of the library's own config objects.
        return vars(value)
    return list(value)


def fold_into_flags(overrides: dict[str, Any], user_args: dict[str, Any]) -> None:
    """Moves the keys that mean the same as a vLLM flag from ``overrides`` to ``user_args``.

    If both are set, the override wins, as it does in AWS's backends. The environment variables for
    the length and the number of sequences win over both.
    """
    if "is_block_kv_layout" in overrides:
        overrides.setdefault("is_prefix_caching", overrides.pop("is_block_kv_layout"))
    sources = {flag: (key, overrides.pop(key, None)) for key, flag in AS_FLAGS.items()}
    sizes = {"max_model_len": environment.MAX_MODEL_LEN, "max_num_seqs": environment.MAX_NUM_SEQS}
    for flag, variable in sizes.items():
        if (value := variable.get()) is not None:
            sources[flag] = variable.name, value
    for flag, (source, value) in sources.items():
        if value is not None:
            if (given := user_args.get(flag, value)) != value:
                logger.warning("%s=%s takes the place of %s=%s.", source, value, flag, given)
            user_args[flag] = value
    for key, flag in _DERIVED.items():
        if key in overrides and overrides.pop(key) != user_args.get(flag):
            raise UnsupportedError(f"The {key} override must equal {flag}. Set that flag instead.")


def take_adapters(overrides: dict[str, Any]) -> dict[str, str]:
    """Removes the keys that list LoRA adapters, and returns the adapters' paths by name."""
    try:
        modules = overrides.pop("lora_modules", None) or ()
        adapters = {each["name"]: each["path"] for each in modules}
        if file := overrides.pop("lora_ckpt_json", None):
            listing = json.loads(Path(file).expanduser().read_bytes())
            folder = Path(listing.get("lora-ckpt-dir", ".")).expanduser()
            for key in "lora-ckpt-paths", "lora-ckpt-paths-cpu":
                adapters |= {name: folder / path for name, path in listing.get(key, {}).items()}
        return {name: str(Path(path).expanduser().absolute()) for name, path in adapters.items()}
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"The adapters in override_neuron_config cannot be read ({error!r}). lora_modules is "
            'a list of {"name": ..., "path": ...}; lora_ckpt_json is a JSON file with '
            "lora-ckpt-dir and lora-ckpt-paths."
        ) from error
