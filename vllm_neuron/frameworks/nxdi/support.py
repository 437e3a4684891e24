"""Which models NxDI runs right, judged from config.json and without importing NxDI."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from vllm_neuron.device.model import with_classic_rope
from vllm_neuron.device.spec import Spec

REGISTRY = "neuronx_distributed_inference.utils.constants"


class Architecture(NamedTuple):
    module: str  # Under neuronx_distributed_inference.models.
    name: str
    paged: bool = True
    lora: bool = False
    # Settings of config.json that the class does not read, so that it would run them wrongly.
    ignores: tuple[str, ...] = ()


_LLAMA = Architecture("llama.modeling_llama", "NeuronLlamaForCausalLM", lora=True)

# By model_type.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(
        "qwen2.modeling_qwen2",
        "NeuronQwen2ForCausalLM",
        ignores=("rope_scaling", "sliding_window", "head_dim"),
    ),
    "qwen3": Architecture(
        "qwen3.modeling_qwen3",
        "NeuronQwen3ForCausalLM",
        ignores=("rope_scaling", "sliding_window", "attention_bias"),
    ),
    "mixtral": Architecture(
        "mixtral.modeling_mixtral",
        "NeuronMixtralForCausalLM",
        ignores=("rope_scaling", "sliding_window", "head_dim"),
    ),
    "qwen3_moe": Architecture(
        "qwen3_moe.modeling_qwen3_moe",
        "NeuronQwen3MoeForCausalLM",
        ignores=("rope_scaling", "sliding_window", "attention_bias", "mlp_only_layers"),
    ),
    "dbrx": Architecture("dbrx.modeling_dbrx", "NeuronDbrxForCausalLM"),
    "gemma3_text": Architecture("gemma3.modeling_gemma3", "NeuronGemma3ForCausalLM", paged=False),
    "gpt_oss": Architecture("gpt_oss.modeling_gpt_oss", "NeuronGptOssForCausalLM", paged=False),
    "llama4_text": Architecture(
        "llama4.modeling_llama4_text", "NeuronLlama4TextForCausalLM", paged=False
    ),
}


def registered_class(model_type: str) -> Any:
    """The class that this process has added to NxDI's own table, if any."""
    table = getattr(sys.modules.get(REGISTRY), "MODEL_TYPES", {})
    found = table.get(model_type, {}).get("causal-lm")
    is_users = found and not found.__module__.startswith("neuronx_distributed_inference.")
    return found if is_users else None


def window(config: dict[str, Any], max_len: int) -> int | None:
    """The sliding window or attention chunk, if a sequence can outgrow it."""
    size = config.get("sliding_window") or config.get("attention_chunk_size")
    is_used = config.get("use_sliding_window", not config["model_type"].startswith("qwen"))
    return size if size and is_used and size < max_len else None


def objection(spec: Spec) -> str | None:
    """Why NxDI cannot run this model."""
    config = with_classic_rope(spec.model.config)
    model_type = config["model_type"]
    if registered_class(model_type):
        return None
    if model_type not in ARCHITECTURES:
        return f"it has no text model of type {model_type!r} (it has {', '.join(ARCHITECTURES)})"
    architecture = ARCHITECTURES[model_type]
    in_use = {**config, "sliding_window": window(config, spec.max_len)}
    if config.get("head_dim") and config["head_dim"] * config["num_attention_heads"] == config.get(
        "hidden_size"
    ):
        del in_use["head_dim"]
    if ignored := [key for key in architecture.ignores if in_use.get(key)]:
        return f"its {model_type} class ignores this model's {' and '.join(ignored)}"
    rope = config.get("rope_scaling") or {}
    if (kind := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope"):
        return f"{kind} RoPE scaling changes with the length, which a compiled graph cannot"
    if spec.lora and not architecture.lora:
        return f"its {model_type} class does not apply LoRA adapters"
    if spec.lora and config["num_attention_heads"] % spec.tp:
        return f"it does not pad LoRA adapters for a tensor_parallel_size of {spec.tp}"
    return None


def paging_objection(spec: Spec) -> str | None:
    """Why this model and these settings cannot have a paged cache."""
    config = spec.model.config
    architecture = ARCHITECTURES.get(config["model_type"])
    if spec.speculation or spec.scoring_width:
        return "NxDI's graphs for speculation and scoring cannot read a paged cache"
    if (architecture and not architecture.paged) or window(config, spec.max_len):
        return "NxDI has no paged cache for models with local attention"
    for key in "flash_decoding_enabled", "k_cache_transposed":
        if spec.overrides.get(key):
            return f"NxDI has no paged cache with {key}"
    if not spec.overrides.get("enable_bucketing", True):
        return "a prefix hit needs the buckets that enable_bucketing turns off"
    if spec.overrides.get("attention_dp_degree", 1) > 1:
        return "NxDI has no paged cache with attention_dp_degree"
    return None
