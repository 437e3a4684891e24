"""Decides from config.json, without importing NxDI, which models NxDI runs correctly."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from vllm_neuron.device.spec import E5M2, GraphSpec, Role
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.nxdi.architectures import ARCHITECTURES, UNUSABLE, Architecture, Release
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.model import rope
from vllm_neuron.model.config import load_config, with_classic_rope
from vllm_neuron.model.layers import configured_locality
from vllm_neuron.model.peft import adaptable

REGISTRY = "neuronx_distributed_inference.utils.constants"
MASK_GRAPHS = "masked_sampling_model"  # NxD's name for the graphs of masking.py.
HOST_MASKS = "host masks"  # The step of the fallback chain that does without them.
_MAIN_RELEASE = (0, 8)
_Config = dict[str, Any]  # config.json, as ``_settings`` returns it.


def release() -> Release:
    """Returns the installed release of NxDI, or the main supported one if none is found."""
    return installed.current().release(NXDI) or _MAIN_RELEASE


def registered_class(model_type: str) -> Any:
    """Returns the class that the user has added to NxDI's MODEL_TYPES in this process, if any."""
    table = getattr(sys.modules.get(REGISTRY), "MODEL_TYPES", {})
    cls = table.get(model_type, {}).get("causal-lm")
    is_users = cls and not cls.__module__.startswith("neuronx_distributed_inference.")
    return cls if is_users else None


def architecture_of(spec: GraphSpec) -> Architecture | None:
    """Returns what we know of the model's NxDI class, or None for a user's own class."""
    model_type = spec.model.config["model_type"]
    return None if registered_class(model_type) else ARCHITECTURES.get(model_type)


def window(spec: GraphSpec) -> int | None:
    """Returns the size of the sliding window or attention chunk, if a sequence can exceed it."""
    return configured_locality(spec.model, spec.max_len).size or None


def ring(spec: GraphSpec) -> int | None:
    """Returns the window's size if the cache is a ring, which holds one window and wraps around."""
    architecture = architecture_of(spec)
    return window(spec) if architecture is None or architecture.ring else None


def why_unsupported(spec: GraphSpec) -> str | None:
    """Says why NxDI cannot run this model, or returns None if it can."""
    if not spec.task.generates:
        return "it returns no embeddings"
    if spec.taps:
        return "it captures no module's output"
    if spec.lora_modules:
        layers = adaptable(spec.model, spec.lora_modules)
        if kinds := sorted({layers.kinds[name] for name in layers.optional & layers.keys()}):
            return f"it applies no LoRA adapters to {' or '.join(kinds)}"
    if spec.cache_dtype == E5M2 and release() < (0, 8):
        remedy = "use --kv-cache-dtype fp8"
        return f"its 8-bit cache has only the E4M3 format before release 0.8; {remedy}"
    model_type = spec.model.config["model_type"]
    if registered_class(model_type):
        return None
    if model_type in UNUSABLE:
        return UNUSABLE[model_type]
    if model_type not in ARCHITECTURES:
        return f"it has no text model of type {model_type!r} (it has {', '.join(ARCHITECTURES)})"
    architecture = ARCHITECTURES[model_type]
    if release() < architecture.since:
        return f"it has no {model_type} model before release {_name(architecture.since)}"
    config = _settings(spec)
    for check in _ignored_keys, _local_attention, _sharding, _features:
        for fault in check(spec, config, architecture):
            return f"its {model_type} class {fault}"
    return None


def _settings(spec: GraphSpec) -> dict[str, Any]:
    """Returns config.json with its defaults filled in.

    ``head_dim`` and ``moe_layers`` are set to None if they follow from the other settings.
    """
    loaded = load_config(spec.model)
    config = with_classic_rope(loaded.to_dict())
    config["num_attention_heads"] = loaded.num_attention_heads
    if config.get("head_dim") == loaded.hidden_size // loaded.num_attention_heads:
        config["head_dim"] = None
    if step := config.get("interleave_moe_layer_step"):
        regular = list(range(step - 1, loaded.num_hidden_layers, step))
        if config.get("moe_layers") == regular:
            config["moe_layers"] = None
    return config


def _look_up(config: Any, path: str, default: Any = None) -> Any:
    for key in path.split("."):
        if key not in config:
            return default
        config = config[key]
    return config


def _ignored_keys(spec: GraphSpec, config: _Config, architecture: Architecture) -> Iterator[str]:
    for key, assumed in architecture.assumes.items():
        value = _look_up(config, key, assumed)
        if value != assumed and (value or assumed):
            yield f"ignores this model's {key} ({value})"
    kind = rope.kind_of(config.get("rope_scaling"))
    if kind not in ("default", *architecture.rope_types):
        yield f"does not apply this model's rope_scaling ({kind})"
    if config.get("attn_temperature_tuning") and spec.max_len >= (floor := config["floor_scale"]):
        yield f"ignores attn_temperature_tuning, so max_model_len must be below {floor}"


def _local_attention(spec: GraphSpec, config: _Config, architecture: Architecture) -> Iterator[str]:
    if not (size := window(spec)):
        return
    key = "sliding_window" if config.get("sliding_window") else "attention_chunk_size"
    remedy = f"so max_model_len must be at most {size}"
    if architecture.window_since is None:
        yield f"does not apply {key}, {remedy}"
    elif release() < architecture.window_since:
        yield f"ignores {key} before release {_name(architecture.window_since)}, {remedy}"
    if spec.overrides.get("flash_decoding_enabled"):
        yield f"cannot combine {key} with flash_decoding_enabled, {remedy}"
    if not architecture.ring:
        if max(spec.lookahead + 1, spec.scoring_width) > size:
            yield f"cannot speculate on or score more than its {key} ({size}) at once"
        return
    if "full_attention" in (config.get("layer_types") or ()):
        yield f"ignores layer_types and gives every layer the {key}, {remedy}"
    if spec.verify_width:
        yield f"has no graph for speculation or scoring past the {key}, {remedy}"
    # When a dummy token has damaged a slot's ring cache, the whole sequence is prefilled again, and
    # that must fit in one call.
    if spec.overrides.get("max_context_length", spec.max_len) < spec.max_len:
        yield f"needs a max_context_length of max_model_len to run past the {key}"


def _sharding(spec: GraphSpec, config: _Config, architecture: Architecture) -> Iterator[str]:
    heads = () if architecture.pads_heads else ("num_attention_heads",)
    for key in *heads, *architecture.unpadded:
        if (size := _look_up(config, key)) % spec.tp:
            yield f"does not pad {key} ({size}) for a tensor_parallel_size of {spec.tp}"


def _features(spec: GraphSpec, config: _Config, architecture: Architecture) -> Iterator[str]:
    if spec.verify_width and not architecture.wide:
        yield "has no graph for speculation or scoring"
    if spec.is_eagle:
        if architecture.name != "NeuronLlamaForCausalLM":
            yield "has no EAGLE draft; use a draft model or ngram"
        if spec.draft.config.get("hidden_size") != config["hidden_size"]:
            yield "needs an EAGLE draft that was trained for this model's hidden_size"
    if is_eagle3(spec) and release() < (0, 8):
        yield "has no EAGLE 3 draft before release 0.8"
    if is_eagle3(spec) and config["num_hidden_layers"] < 7:
        yield "needs a model of 7 layers or more for EAGLE 3, which reads three of them"
    if is_quantized(spec) and not architecture.quantizes:
        yield "has no tested 8-bit weights; leave quantization unset"
    if not spec.lora:
        return
    if is_quantized(spec):
        yield "does not apply LoRA adapters to 8-bit weights; merge the adapter first"
    if architecture.lora_since is None:
        yield "does not apply LoRA adapters"
    elif release() < architecture.lora_since:
        yield f"does not apply LoRA adapters before release {_name(architecture.lora_since)}"
    if config["num_attention_heads"] % spec.tp:
        yield f"does not pad LoRA adapters for a tensor_parallel_size of {spec.tp}"


def is_eagle3(spec: GraphSpec) -> bool:
    return spec.role is Role.FUSED_EAGLE3


def is_quantized(spec: GraphSpec) -> bool:
    return bool(spec.quantization or spec.overrides.get("quantized"))


def _name(release: Release) -> str:
    return ".".join(map(str, release))


def why_no_paging(spec: GraphSpec) -> str | None:
    """Says why this model cannot have a paged cache with these settings, or returns None."""
    architecture = architecture_of(spec)
    if spec.verify_width:
        return "NxDI's graphs for speculation and scoring cannot read a paged cache"
    if architecture and not architecture.paged:
        return f"NxDI's {spec.model.config['model_type']} class has no paged cache"
    if spec.lora and release() < (0, 8):
        return "NxDI's paged graphs take no LoRA adapters before release 0.8"
    if window(spec):
        return "NxDI has no paged cache for models with local attention"
    for key in "flash_decoding_enabled", "k_cache_transposed":
        if spec.overrides.get(key):
            return f"NxDI has no paged cache with {key}"
    if spec.cache_dtype and release() < (0, 8):
        return "NxDI's paged cache cannot follow --kv-cache-dtype before release 0.8"
    if spec.overrides.get("attention_dp_degree", 1) > 1:
        return "NxDI has no paged cache with attention_dp_degree"
    return None


def has_additions(spec: GraphSpec) -> bool:
    """Whether this part's graphs have what graph_patches.py adds to NxDI's plain graphs.

    That is the exact sampler, and prefills that resume at any position of a paged cache. We do not
    add those to a user's own class.
    """
    may_add = architecture_of(spec) and not (spec.plain_graphs or spec.adopted)
    return bool(may_add and (spec.paging or _wants_exact_sampler(spec)))


def has_exact_sampler(spec: GraphSpec) -> bool:
    return has_additions(spec) and _wants_exact_sampler(spec)


def applies_masks(spec: GraphSpec) -> bool:
    """Whether this part keeps its logits on the device, for graphs that sample them under masks.

    Their purpose is to let steps overlap. Steps never do with synchronous calls, in a fused graph,
    or on the vLLM that goes with releases before 0.8.
    """
    may_overlap = spec.overrides.get("async_mode", True) and not spec.is_fused
    is_wanted = may_overlap and release() >= (0, 8) and HOST_MASKS not in spec.fallbacks
    return bool(is_wanted and has_exact_sampler(spec))


def _wants_exact_sampler(spec: GraphSpec) -> bool:
    """Either of these overrides asks for NxDI's own sampler."""
    configures_library = spec.overrides.get("on_device_sampling_config")
    return spec.sampling != "host" and not configures_library and returns_logits(spec)


def returns_logits(spec: GraphSpec) -> bool:
    """Whether the graphs return all logits. Otherwise they return only the first."""
    return spec.sampling != "device" or bool(spec.overrides.get("output_logits", True))
