"""Reads the sampling mode, the cache's format and LoRA from the user's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron.device.spec import E4M3, E5M2, Lora, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.settings import adapters, environment
from vllm_neuron.settings.overrides import take_adapters

_CACHE_FORMATS = {"fp8": E4M3, "fp8_e4m3": E4M3, "fp8_e5m2": E5M2}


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
    if "kv_cache_dtype" in spec.overrides:
        raise UnsupportedError(
            "override_neuron_config has the key 'kv_cache_dtype', which no library reads. "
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
    return replace(spec, cache_dtype=_CACHE_FORMATS[value])


def with_lora(spec: Spec, config: Any, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with its LoRA settings, and without the overrides that describe them."""
    overrides = dict(spec.overrides)
    preloaded = take_adapters(overrides)
    modules = overrides.pop("target_modules", None) or user_args.get("lora_target_modules")
    if config.lora_config is None:
        if preloaded or modules:
            raise UnsupportedError("override_neuron_config has LoRA keys. Pass --enable-lora too.")
        return replace(spec, overrides=overrides)
    spec = replace(spec, preloaded_adapters=preloaded, overrides=overrides)
    limits = config.lora_config.max_loras, config.lora_config.max_lora_rank
    modules = sorted(modules) if modules else adapters.target_modules(spec, user_args)
    return replace(spec, lora=Lora(*limits, modules, user_args.get("max_expert_lora_rank")))
