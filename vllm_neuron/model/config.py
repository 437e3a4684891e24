"""Reads config.json in the same way under transformers 4 and 5."""

from __future__ import annotations

import copy
from typing import Any

import transformers

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.checkpoint import Checkpoint


def with_classic_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Rewrites the ``rope_parameters`` of transformers 5 as the keys that transformers 4 reads.

    Otherwise transformers 4 would silently ignore them.
    """
    config = {
        key: with_classic_rope(value) if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
    }  # fmt: skip
    rope = dict(config.pop("rope_parameters", None) or {})
    if not rope:
        return config
    if any(isinstance(value, dict) for value in rope.values()):
        local = rope.get("sliding_attention", {})
        if config.get("model_type") != "gemma3_text" or local.get("rope_type") != "default":
            raise UnsupportedError(
                "config.json was written by transformers 5 and has RoPE settings for each kind of "
                "layer, which transformers 4 would misread. Use a revision saved by transformers 4."
            )
        config["rope_local_base_freq"] = local["rope_theta"]
        rope = dict(rope["full_attention"])
    neox = config.get("model_type") == "gpt_neox"
    for key, neox_key in ("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"):
        if key in rope:
            config[neox_key if neox else key] = rope.pop(key)
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        config["rope_scaling"] = rope
    return config


def load_config(checkpoint: Checkpoint) -> Any:
    """Returns the checkpoint's ``PretrainedConfig``, under either transformers 4 or 5."""
    values = copy.deepcopy(checkpoint.config)
    if transformers.__version__.startswith("4."):
        values = with_classic_rope(values)
    model_type = values.get("model_type")
    if checkpoint.trust_remote_code and "AutoConfig" in values.get("auto_map", {}):
        config_class = type(
            transformers.AutoConfig.from_pretrained(
                checkpoint.path, revision=checkpoint.revision, trust_remote_code=True
            )
        )
    elif model_type in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
    else:
        raise UnsupportedError(
            f"transformers {transformers.__version__} does not know the model type "
            f"{model_type!r}. If the checkpoint ships its own code, pass --trust-remote-code."
        )
    config = config_class.from_dict(values)
    config.name_or_path = checkpoint.path
    return config
