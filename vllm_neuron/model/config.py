"""Reads config.json in the same way under transformers 4 and 5."""

from __future__ import annotations

import logging
import re
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import rope
from vllm_neuron.model.checkpoint import Checkpoint

_RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
_IS_4 = _RELEASE < (5, 0)
# The keyword under which a model takes its dtype. Later releases warn of the older one.
DTYPE_KEYWORD = "torch_dtype" if _RELEASE < (4, 56) else "dtype"
_USE_5 = "use vLLM 0.35 with transformers 5"

# transformers advises a GPU's kernels for recurrent layers, whose code our graphs replace. This is
# not among the patches of vLLM, because the child makes models too.
_KERNEL_ADVICE = re.compile(
    r"The fast path is not available|`\w+` is falling back to its reference"
)
for _handler in logging.getLogger("transformers").handlers:
    _handler.addFilter(lambda record: not _KERNEL_ADVICE.match(record.getMessage()))


def with_classic_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Rewrites the ``rope_parameters`` of transformers 5 as the keys that transformers 4 reads.

    Otherwise transformers 4 would silently ignore them.
    """
    config = {
        key: with_classic_rope(value) if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
    }  # fmt: skip
    settings = dict(config.pop("rope_parameters", None) or {})
    if not settings:
        return config
    model_type = config.get("model_type")
    if rope.is_by_layer(settings):
        local = settings.get("sliding_attention", {})
        if model_type != "gemma3_text" or rope.kind_of(local) != "default":
            raise UnsupportedError(
                "config.json was written by transformers 5 and has RoPE settings for each kind of "
                f"layer, which transformers 4 would misread, so {_USE_5}."
            )
        if "rope_theta" in local:
            config["rope_local_base_freq"] = local["rope_theta"]
        settings = dict(settings["full_attention"])
    for key, neox_key in ("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"):
        if key in settings:
            config[neox_key if model_type == "gpt_neox" else key] = settings.pop(key)
    if model_type == "phi3" and rope.kind_of(settings) == "longrope":
        # This class takes exactly three keys, and has the original length at the top level.
        if original := settings.get("original_max_position_embeddings"):
            config.setdefault("original_max_position_embeddings", original)
        settings = {"type": "longrope"} | {k: settings[k] for k in ("short_factor", "long_factor")}
    if rope.kind_of(settings) != "default":
        config["rope_scaling"] = settings
    return config


def load_config(checkpoint: Checkpoint) -> Any:
    """Returns the checkpoint's ``PretrainedConfig``, under either transformers 4 or 5."""
    config_class = _config_class(checkpoint)
    try:
        values = _with_one_rope(_decoded(checkpoint.config))
        values = with_classic_rope(values) if _IS_4 else values
        if config_class.__module__.startswith("transformers."):  # Other code may count the keys.
            _name_scaling(values.get("rope_scaling"))
        config = config_class.from_dict(values)
        _mend_yarn(config)
    except UnsupportedError:
        raise
    except Exception as error:  # A config class may raise anything at a value that it dislikes.
        detail = " ".join(str(error).split())[:200].rstrip(".")
        newer = f", or {_USE_5} if a later release wrote it" * _IS_4
        raise UnsupportedError(
            f"transformers {transformers.__version__} cannot read the config.json of "
            f"{checkpoint.path} ({type(error).__name__}: {detail}), so correct that value with "
            f"--hf-overrides{newer}."
        ) from error
    config.name_or_path = checkpoint.path
    return config


def _config_class(checkpoint: Checkpoint) -> Any:
    model_type = checkpoint.config.get("model_type")
    own_class = (checkpoint.config.get("auto_map") or {}).get("AutoConfig")
    if checkpoint.trust_remote_code and own_class:
        path, revision = checkpoint.path, checkpoint.revision
        if checkpoint.whole_config:  # AutoConfig would give the class of the whole model.
            return get_class_from_dynamic_module(own_class, path, revision=revision)
        options = {"revision": revision, "trust_remote_code": True}
        return type(transformers.AutoConfig.from_pretrained(path, **options))
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    newer = _USE_5 if _IS_4 else "upgrade transformers"
    raise UnsupportedError(
        f"transformers {transformers.__version__} does not know the model type {model_type!r}, so "
        f"{newer}, or pass --trust-remote-code if the checkpoint ships its own code."
    )


def _decoded(value: Any) -> Any:
    """Returns a deep copy, with the floats that transformers 5 wraps because JSON lacks them."""
    if isinstance(value, dict):
        if set(value) == {"__float__"}:
            return float(value["__float__"])
        return {key: _decoded(each) for key, each in value.items()}
    return list(map(_decoded, value)) if isinstance(value, list) else value


def _with_one_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Joins the two spellings of RoPE in a config that has both.

    Given both, transformers 5 drops ``rope_parameters`` and the base frequency in it.
    """
    scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
    if not parameters:
        return config
    if scaling:
        parameters = rope.rescaled(parameters, scaling)
    has_classic_keys = "rope_scaling" in config or "rope_theta" in config
    config = {key: value for key, value in config.items() if key != "rope_scaling"}
    if _IS_4 or rope.is_by_layer(parameters) or not has_classic_keys:
        return config | {"rope_parameters": parameters}
    # Only from the classic spelling does a class work out which of its layers are scaled.
    del config["rope_parameters"]
    theta = {"rope_theta": parameters["rope_theta"]} if "rope_theta" in parameters else {}
    return config | theta | {"rope_scaling": parameters | {"rope_type": rope.kind_of(parameters)}}


def _name_scaling(scaling: Any) -> None:
    """Repeats the older key ``type`` as ``rope_type``, since some classes ignore the older one."""
    if scaling and "type" in scaling and "short_factor" not in scaling:  # Phi-3 takes only that.
        scaling.setdefault("rope_type", scaling["type"])


def _mend_yarn(config: Any) -> None:
    """Makes every release of transformers compute the same YaRN from the config."""
    scaling = getattr(config, "rope_scaling", None)
    if not isinstance(scaling, dict) or rope.kind_of(scaling) != "yarn":
        return
    if getattr(config, "head_dim", 0) is None:  # YaRN would take this None for the head's size.
        config.head_dim = config.hidden_size // config.num_attention_heads
    original = scaling.get("original_max_position_embeddings")
    if _RELEASE < (4, 56) and original and scaling.get("factor"):
        # These releases ignore the factor, and use the ratio of the two lengths in its place.
        config.max_position_embeddings = round(original * scaling["factor"])
