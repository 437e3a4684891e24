"""Serves a build that one of AWS's backends made with NxDI.

The settings saved with the build are used, and a flag that contradicts them is an error.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_neuron.device.spec import Adopted, GraphSpec
from vllm_neuron.errors import (
    UnsupportedError,
    build_mismatch,
    differences,
    require_fixed,
    unusable_build,
)
from vllm_neuron.frameworks.nxdi import fp8_cache, overrides, support
from vllm_neuron.frameworks.protocol import NOT_SATURATED
from vllm_neuron.model.config import with_classic_rope

_CONFIG = "neuron_config.json"
# These overrides do not affect the graphs, so they may differ from the saved settings.
_NOT_IN_GRAPHS = "quantized_checkpoints_path", "skip_warmup"
_QUANTIZED = "quantized", "quantization_type", "quantization_dtype", "modules_to_not_convert"
# These settings of config.json must be the same in the build and in the model to be served.
_MODEL_SETTINGS = """
    model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads hidden_act rms_norm_eps rope_theta rope_scaling tie_word_embeddings
""".split()


def saved_config(folder: Path) -> dict[str, Any] | None:
    """Returns the config that NxDI saved in ``folder``, or None if there is none."""
    if not (folder / _CONFIG).exists():
        return None
    try:
        saved: dict[str, Any] = json.loads((folder / _CONFIG).read_bytes())
        # This line only checks that the setting and the file exist.
        saved["neuron_config"]["seq_len"], (folder / "model.pt").stat()
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"NEURON_COMPILED_ARTIFACTS ({folder}) holds an unfinished or damaged NxDI build "
            f"({error!r}). Name an empty folder to compile into."
        ) from error
    return saved


def adopt(spec: GraphSpec, folder: Path) -> GraphSpec:
    """Checks the build in ``folder`` against the part, and returns the part that serves it."""
    saved = saved_config(folder)
    assert saved is not None
    built = saved["neuron_config"]
    _require_usable(folder, built)
    built["kv_cache_dtype"] = "auto"
    config = with_classic_rope(spec.model.config)
    compared = [key for key in _MODEL_SETTINGS if key in config and key in saved]
    asked = {f"config.{key}": config[key] for key in compared}
    found = {name: saved[name.removeprefix("config.")] for name in asked}
    # A null window, a missing one and one that is switched off are told apart only once loaded.
    windows = {key: saved[key] for key in ("sliding_window", "use_sliding_window") if key in saved}
    as_built = replace(spec, model=replace(spec.model, config=spec.model.config | windows))
    asked["config.sliding_window"] = support.window(spec)
    found["config.sliding_window"] = support.window(as_built)
    for key, value in _asked_of_graphs(spec).items():
        asked[key], found[key] = value, built.get(key)
        if isinstance(value, dict) and isinstance(found[key], dict):
            found[key] = {name: found[key].get(name) for name in value}
    if gaps := differences(found, asked):
        raise build_mismatch(folder, list(gaps.values()))
    inherited = {key: built[key] for key in _QUANTIZED if built.get("quantized") and built.get(key)}
    return _with_saved_sampler(replace(spec, overrides=inherited | spec.overrides), folder, built)


def _asked_of_graphs(spec: GraphSpec) -> dict[str, Any]:
    """Returns the NeuronConfig settings that the user asked for and that affect the graphs."""
    asked = {key: value for key, value in spec.overrides.items() if key not in _NOT_IN_GRAPHS}
    flags = {
        "kv_cache_dtype": spec.cache_dtype,
        "context_encoding_buckets": spec.prefill_buckets,
        "token_generation_buckets": spec.decode_buckets,
    }
    return {key: value for key, value in flags.items() if value} | asked


def _require_usable(folder: Path, built: Mapping[str, Any]) -> None:
    if built.get("speculation_length") or built.get("lora_config"):
        raise unusable_build(folder, "it has AWS's graphs for speculation or LoRA")
    if fp8_cache.is_set_by(built):
        raise unusable_build(folder, NOT_SATURATED)
    sampler = built.get("on_device_sampling_config")
    if sampler and sampler.get("do_sample") and not sampler.get("dynamic"):
        cause = "its sampler has fixed settings, and would ignore each request's"
        raise unusable_build(folder, cause)
    if not sampler and built.get("output_logits"):
        raise unusable_build(folder, "NxDI mishandles output_logits without a sampler")
    try:
        # With one slot, AWS's backends turn continuous batching off, and the graphs are the same.
        ignored = ("is_continuous_batching",) if built["batch_size"] == 1 else ()
        require_fixed({k: v for k, v in built.items() if k not in ignored}, overrides.FIXED)
    except UnsupportedError as error:
        raise unusable_build(folder, str(error).rstrip(".")) from error


def _with_saved_sampler(spec: GraphSpec, folder: Path, built: Mapping[str, Any]) -> GraphSpec:
    """Returns the part with its sampling adjusted to what the build's graphs can do."""
    sampler = built.get("on_device_sampling_config")
    if not sampler:
        return replace(spec, adopted=Adopted(has_logits=True, is_greedy=False), sampling="host")
    samples_randomly = sampler.get("dynamic") and not sampler.get("deterministic")
    adopted = Adopted(bool(built.get("output_logits")), is_greedy=not samples_randomly)
    if not adopted.has_logits and spec.sampling != "device":
        raise UnsupportedError(
            f"The build in NEURON_COMPILED_ARTIFACTS ({folder}) returns no logits. So it draws "
            "only from the likeliest tokens, and would answer with arbitrary tokens if the model "
            "overflowed. Name an empty folder to compile into, or set VLLM_NEURON_SAMPLING=device "
            "to serve it as AWS's backends do."
        )
    return replace(spec, adopted=adopted)
