"""Decides from config.json, without importing TNX, which models TNX runs correctly."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_neuron.device.spec import E5M2, GraphSpec
from vllm_neuron.model import rope
from vllm_neuron.model.config import load_config, with_classic_rope
from vllm_neuron.model.layers import configured_locality
from vllm_neuron.model.weights import cache_scales

# TNX's class for each model_type. Mistral uses Llama's class, because its own adds only a window
# that must cover the whole cache, and lacks Llama's RoPE scaling and verify graph.
CLASSES = {
    "llama": "LlamaForSampling",
    "mistral": "LlamaForSampling",
    "mixtral": "MixtralForSampling",
}
# TNX's classes ignore these settings of config.json, and behave as if they had these values.
_ASSUMED = {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}


def why_unsupported(spec: GraphSpec) -> str | None:
    """Says why TNX cannot run this model, or returns None if it can."""
    if not spec.task.generates:
        return "it returns no embeddings"
    model_type = spec.model.config["model_type"]
    if model_type not in CLASSES:
        return f"it batches continuously only {', '.join(CLASSES)}, not {model_type}"
    return next(_faults(spec), None)


def _faults(spec: GraphSpec) -> Iterator[str]:
    if spec.taps:
        yield "it captures no module's output; remove the taps"
    if spec.lora:
        yield "it has no LoRA; remove --enable-lora, or merge the adapter into the model"
    if spec.is_eagle:
        yield "EAGLE needs NxDI; use a draft model or ngram"
    if spec.cache_dtype == E5M2:
        yield "its 8-bit cache has only the E4M3 format; use --kv-cache-dtype fp8"
    if cached_type(spec) == "s8":
        yield "its s8 cache rounds keys and values to whole numbers; use --kv-cache-dtype fp8"
    config = with_classic_rope(load_config(spec.model).to_dict())
    is_mixtral = config["model_type"] == "mixtral"
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for key, assumed in (_ASSUMED | {"head_dim": head_dim}).items():
        if (config.get(key) or assumed) != assumed:
            yield f"it ignores this model's {key} ({config[key]})"
    kind = rope.kind_of(config.get("rope_scaling"))
    if kind != "default" and (is_mixtral or kind != "llama3"):
        yield f"it does not apply this model's rope_scaling ({kind})"
    if window := configured_locality(spec.model, spec.max_len).window:
        yield f"it does not apply sliding_window, so max_model_len must be at most {window}"
    if is_mixtral:
        if has_fp8_cache(spec):
            yield "its mixtral class cannot read an 8-bit cache; remove --kv-cache-dtype"
        if spec.verify_width:
            yield "its mixtral class has no graph for speculation or scoring"
        if (experts := config["num_local_experts"]) % spec.tp and spec.tp % experts:
            yield f"it cannot split {experts} experts for a tensor_parallel_size of {spec.tp}"


def cache_quantization(spec: GraphSpec) -> dict[str, str] | None:
    """Returns TNX's ``kv_cache_quant``, from ``--kv-cache-dtype`` or from the override."""
    if spec.cache_dtype:
        return {"quant_dtype": "f8e4m3fn"}
    return spec.overrides.get("kv_cache_quant")


def cached_type(spec: GraphSpec) -> str | None:
    """Returns TNX's name for the type that the cache is cast to, or None if it is not cast."""
    settings = cache_quantization(spec)
    return settings.get("quant_dtype", "s8") if isinstance(settings, dict) else None


def has_fp8_cache(spec: GraphSpec) -> bool:
    return cached_type(spec) == "f8e4m3fn"


def check_cache_scales(spec: GraphSpec) -> None:
    if has_fp8_cache(spec):
        cache_scales.require_none(spec.model, "transformers-neuronx")


def cache_dtype(spec: GraphSpec) -> str:
    """Returns a dtype of torch that is as wide as the cache's elements."""
    widths = {"s8": "int8", "f8e4m3fn": "int8", "f16": "float16", "bf16": "bfloat16"}
    return widths.get(cached_type(spec) or "", spec.dtype)


def returns_logits(part: GraphSpec) -> bool:
    """Whether the part's graphs return logits in place of tokens. A TNX graph never returns both.

    The verify graph always returns logits, so the other graphs of its part do too.
    """
    needs_them = part.sampling != "device" or part.verify_width > 0
    return needs_them and not part.is_fused
