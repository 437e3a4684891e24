"""Reads the sampling mode, the cache's format, speculation and LoRA from the user's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron.device.spec import Lora, Spec, Speculation
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import cache_format
from vllm_neuron.settings import environment
from vllm_neuron.settings.checkpoint import describe
from vllm_neuron.settings.overrides import take_adapters

_SPECULATIVE_KEYS = (
    "method",
    "model",
    "num_speculative_tokens",
    "prompt_lookup_max",
    "prompt_lookup_min",
    "revision",
    "max_model_len",
    "draft_tensor_parallel_size",
)
_CACHE_FORMATS = {
    "fp8": cache_format.E4M3,
    "fp8_e4m3": cache_format.E4M3,
    "fp8_e5m2": cache_format.E5M2,
}


def sampling_mode(overrides: dict[str, Any]) -> str:
    """Returns "exact", "device" or "host".

    It removes from ``overrides`` any sampler key that is set to None, which is how AWS's backends
    turn sampling on the device off.
    """
    mode = environment.SAMPLING.get()
    is_off = bool(environment.DEVICE_SAMPLING_DISABLED.get())
    if overrides.get("on_device_generation") is not None:  # This key configures TNX's sampler.
        if is_off or mode not in (None, "device"):
            raise UnsupportedError(
                "The on_device_generation override means VLLM_NEURON_SAMPLING=device, and "
                "another mode is set. Remove one of them."
            )
        mode = "device"
    for key in "on_device_sampling_config", "on_device_generation":
        if key in overrides and overrides[key] is None:
            is_off = True
            del overrides[key]
    if is_off and mode not in (None, "host"):
        raise UnsupportedError(
            f"VLLM_NEURON_SAMPLING={mode}, but sampling on the device is switched off by "
            "NEURON_ON_DEVICE_SAMPLING_DISABLED or an override. Remove one of them."
        )
    return "host" if is_off else mode or "exact"


def with_cache_format(spec: Spec, user_args: Mapping[str, Any], model_dtype: str) -> Spec:
    """Returns the Spec with the 8-bit cache that ``--kv-cache-dtype`` asks for, if it does.

    ``model_dtype`` differs from the Spec's dtype where CPU mode has widened that.
    """
    if cache_format.KEY in spec.overrides:
        raise UnsupportedError(
            f"override_neuron_config has the key {cache_format.KEY!r}, which no library reads. "
            "Pass --kv-cache-dtype instead."
        )
    value = user_args.get("kv_cache_dtype", "auto")
    if value in ("auto", spec.dtype, model_dtype):
        return spec
    if value not in _CACHE_FORMATS:
        raise UnsupportedError(
            f"--kv-cache-dtype {value} is not supported on Neuron. Remove the flag for a cache in "
            f"the model's dtype ({spec.dtype}), or pass --kv-cache-dtype fp8."
        )
    for key in "kv_cache_quant", "kv_quant_config":
        if key in spec.overrides:
            raise UnsupportedError(
                f"--kv-cache-dtype {value} and the {key} override both set the cache's type. "
                "Remove the override."
            )
    return replace(spec, overrides=spec.overrides | {cache_format.KEY: _CACHE_FORMATS[value]})


def lora(config: Any, user_args: Mapping[str, Any], overrides: dict[str, Any]) -> Lora | None:
    """Returns the LoRA settings, or None. It removes the LoRA keys from ``overrides``."""
    preloaded = take_adapters(overrides)
    modules = overrides.pop("target_modules", None) or user_args.get("lora_target_modules")
    if config.lora_config is None:
        if preloaded or modules:
            raise UnsupportedError("override_neuron_config has LoRA keys. Pass --enable-lora too.")
        return None
    limits = config.lora_config.max_loras, config.lora_config.max_lora_rank
    return Lora(*limits, sorted(modules) if modules else None, preloaded)


def with_speculation(spec: Spec, config: Any, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with its Speculation set, and without the overrides that describe it."""
    overrides, resolved = dict(spec.overrides), config.speculative_config
    eagle = overrides.pop("enable_eagle_speculation", False)
    length = overrides.pop("speculation_length", None)
    overrides.pop("trace_tokengen_model", None)  # NxDI no longer reads it, and derives its value.
    fused = overrides.pop("enable_fused_speculation", None)
    if resolved is None:
        if eagle or length or fused or overrides.get("is_eagle3"):
            raise UnsupportedError(
                "override_neuron_config has speculation keys. Pass --speculative-config too."
            )
        return replace(spec, overrides=overrides)
    asked = user_args.get("speculative_config") or {}
    _refuse_unsupported(spec, asked, length, resolved.num_speculative_tokens)
    method = asked.get("method") or resolved.method
    if overrides.pop("is_eagle3", False):
        method = "eagle3"
    elif eagle and method != "eagle3":
        method = "eagle"
    tokens = resolved.num_speculative_tokens
    if method in ("ngram", "[ngram]"):
        lookup = resolved.prompt_lookup_min, resolved.prompt_lookup_max
        speculation = Speculation("ngram", tokens, None, False, *lookup)
    elif method in ("draft_model", "eagle", "eagle3"):
        path = asked.get("model") or resolved.model
        draft = describe(path, asked.get("revision"), config.model_config)
        sizes = spec.model.config.get("vocab_size"), draft.config.get("vocab_size")
        if sizes[0] != sizes[1]:
            raise UnsupportedError(
                f"The draft model {path} has a vocabulary of {sizes[1]} tokens and the target "
                f"one of {sizes[0]}. Use a draft with the target's tokenizer."
            )
        if method != "draft_model" and (spec.lora or fused is False):
            raise UnsupportedError(
                "EAGLE is one fused graph, and takes no LoRA. Use a draft model or ngram."
            )
        speculation = Speculation(method, tokens, draft, fused=method != "draft_model")
    else:
        raise UnsupportedError(
            f"The speculative method {method} is not supported on Neuron. "
            "Use draft_model, ngram, eagle or eagle3."
        )
    return replace(spec, speculation=speculation, overrides=overrides)


def _refuse_unsupported(spec: Spec, asked: Mapping[str, Any], length: Any, tokens: int) -> None:
    problem = None
    if unknown := [key for key in asked if key not in _SPECULATIVE_KEYS and asked[key]]:
        problem = f"{unknown[0]} is not supported on Neuron; remove it"
    elif (asked.get("draft_tensor_parallel_size") or spec.tp) != spec.tp:
        problem = "the draft runs on the target's cores; remove draft_tensor_parallel_size"
    elif (asked.get("max_model_len") or spec.max_len) < spec.max_len:
        problem = "the draft is built for the target's length; remove max_model_len"
    elif length not in (None, tokens, tokens + 1):
        problem = "the speculation_length override disagrees with it; remove the override"
    elif spec.scoring_width:
        problem = "its graph also scores prompts; unset VLLM_NEURON_SCORING_WIDTH"
    if problem:
        raise UnsupportedError(f"--speculative-config cannot be honoured: {problem}.")
