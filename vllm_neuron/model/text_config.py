"""Finds the text decoder in the config.json of a multimodal checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import rope

# The keys under which config.json may describe the decoder, and the model's other parts.
SECTIONS = "text_config", "llm_config", "language_config"
OTHER_PARTS = "vision_config", "audio_config"
# These decoders have no causal class of their own. They give each token three positions, which are
# equal for text, so on text they are exactly the plain model.
PLAIN_TYPES = {
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
# The decoders of these models would load, but not behave as they do inside the whole model.
_INSEPARABLE = {
    "mllama": "has layers that attend to the image inside its decoder",
    "idefics": "has layers that attend to the image inside its decoder",
    "paligemma": "attends to its prompt in both directions",
    "blip-2": "answers only about an image",
    "instructblip": "answers only about an image",
    "instructblipvideo": "answers only about a video",
}
# The whole model's word on these counts for more than the decoder's.
_OUTER_FIRST = "tie_word_embeddings", "eos_token_id", "bos_token_id"
_DTYPE_KEYS = "dtype", "torch_dtype"


def decoder_config(saved: Mapping[str, Any], path: str) -> dict[str, Any] | None:
    """Returns the config that the decoder would have alone, or None if it is alone already."""
    model_type = saved["model_type"]
    if model_type == "whisper":
        return _whisper_decoder(saved)
    if saved.get("is_encoder_decoder"):
        raise _refusal(path, f"the encoder-decoder model {model_type}")
    section = next((saved[key] for key in SECTIONS if isinstance(saved.get(key), dict)), None)
    if section is None and all(saved.get(key) is None for key in OTHER_PARTS):
        return None
    multimodal = f"the multimodal model {model_type}"
    if model_type in _INSEPARABLE:
        raise _refusal(path, f"{multimodal}, which {_INSEPARABLE[model_type]}")
    if model_type in PLAIN_TYPES:
        # Qwen2-VL's first checkpoints have the decoder's settings at the top level.
        text = _as_plain(saved if section is None else section, PLAIN_TYPES[model_type])
    elif section is not None:
        text = {**section, "model_type": section.get("model_type") or _default_type(model_type)}
    else:
        raise _refusal(path, f"{multimodal}, whose config.json describes no decoder by itself")
    text_type = text["model_type"]
    if text_type.removesuffix("_text") in PLAIN_TYPES:  # Another model has borrowed the decoder.
        text = _as_plain(text, PLAIN_TYPES[text_type.removesuffix("_text")])
    elif model_type == "qwen3_asr":  # Its first checkpoints name three axes, which are all equal.
        text = _as_plain(text, text_type)
    elif text_type in transformers.CONFIG_MAPPING and (
        text_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or text.get("is_encoder_decoder")
    ):
        raise _refusal(path, f"{multimodal}, whose text part ({text_type}) is no causal decoder")
    text |= {key: saved[key] for key in _OUTER_FIRST if saved.get(key) is not None}
    if dtype := next(filter(None, map(saved.get, _DTYPE_KEYS)), None):
        text = {key: value for key, value in text.items() if key not in _DTYPE_KEYS}
        text["torch_dtype"] = dtype
    return text


def without_thinker(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of one of Qwen3-ASR's first checkpoints as transformers would write it."""
    if saved["model_type"] != "qwen3_asr" or not (inner := saved.get("thinker_config")):
        return saved
    config = {key: value for key, value in (inner | saved).items() if value is not inner}
    for key, model_type in ("text_config", "qwen3"), ("audio_config", "qwen3_asr_encoder"):
        config[key] = config[key] | {"model_type": model_type}
    return config


def _whisper_decoder(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Whisper's config has the usual names stand for the encoder's sizes, so those follow."""
    whole = transformers.WhisperConfig.from_dict(dict(saved))
    sizes = {
        f"{half}_{size}": getattr(whole, f"decoder_{size}")
        for half in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "ffn_dim")
    }
    dropped = "num_hidden_layers", "architectures", "suppress_tokens", "forced_decoder_ids"
    config = {key: value for key, value in saved.items() if key not in dropped}
    return config | sizes | {"is_encoder_decoder": False, "begin_suppress_tokens": None}


def with_changes(text: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Applies hf_overrides to a decoder's config, whether they name its section or not."""
    result = overridden(text, flattened(changes))
    if text["model_type"] in PLAIN_TYPES.values():  # Model cards repeat the three-part RoPE.
        return _as_plain(result, result["model_type"])
    return result


def flattened(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the hf_overrides that are for the decoder, at one level."""
    of_whole = *SECTIONS, *OTHER_PARTS, "architectures", "model_type"
    flat = {key: value for key, value in changes.items() if key not in of_whole}
    for key in SECTIONS:
        if not isinstance(nested := changes.get(key, {}), dict):
            raise UnsupportedError(f"{key} in hf_overrides must be a dictionary.")
        flat |= nested
    return flat


def _as_plain(config: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """Returns a Qwen-VL decoder's config as that of the plain model of ``model_type``."""
    plain = {
        key: value
        for key, value in config.items()
        if key not in (*SECTIONS, *OTHER_PARTS, "architectures")
        and not key.startswith(("vision_", "image_", "video_"))
    }
    for key in "rope_scaling", "rope_parameters":
        if settings := plain.get(key):
            kind = rope.kind_of(settings).replace("mrope", "default")
            kept = {k: v for k, v in settings.items() if k != "type" and not k.startswith("mrope")}
            is_empty = key == "rope_scaling" and kind == "default"
            plain[key] = None if is_empty else kept | {"rope_type": kind}
    if model_type == "qwen3_moe":  # Qwen3-VL always normalizes, and the plain model must be told.
        plain.setdefault("norm_topk_prob", True)
    return plain | {"model_type": model_type}


def _default_type(model_type: str) -> str:
    """Returns the type of decoder that a multimodal model has if its config.json names none."""
    if model_type not in transformers.CONFIG_MAPPING:
        return model_type  # Loading the config then says that transformers does not know it.
    return str(transformers.CONFIG_MAPPING[model_type]().get_text_config().model_type)


def _refusal(path: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} is {what}, and this backend runs only Whisper and text decoders: Llama, Mistral, "
        "Qwen, Gemma and the others in docs/models.md."
    )


def overridden(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns ``config`` with ``changes``. A change to a nested config amends it."""
    for key in "rope_scaling", "rope_parameters":
        if not isinstance(changes.get(key) or {}, dict):
            raise UnsupportedError(f"{key} in hf_overrides must be a dictionary or null.")
    result = {**config, **changes}
    for key, value in changes.items():
        if key.endswith("_config") and all(isinstance(v, dict) for v in (value, config.get(key))):
            result[key] = overridden(config[key], value)
    return result | rope.changed(config, changes)
