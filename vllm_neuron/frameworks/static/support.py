"""Which models can be static graphs, as far as config.json tells."""

from __future__ import annotations

from vllm_neuron.device.spec import Spec


def objection(spec: Spec) -> str | None:
    if not spec.cpu:
        return "its graphs run only in CPU mode (VLLM_NEURON_CPU_MODE=1)"
    if spec.tp > 1:
        return "CPU mode has no NeuronCores to split a model over; set tensor_parallel_size to 1"
    if spec.quantization:
        return "it does not quantize; leave quantization unset"
    if spec.speculation and spec.speculation.method == "eagle":
        return "EAGLE needs NxDI; use a draft model or ngram"
    config = spec.model.config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type"))
    base = config.get("max_position_embeddings", 0)
    if kind == "longrope":
        key = "original_max_position_embeddings"
        base = config.get(key) or rope.get(key) or base
    if kind in ("dynamic", "longrope") and spec.max_len > base:
        return (
            f"{kind} RoPE changes its frequencies past {base} tokens, which a static graph "
            f"cannot; set max_model_len to {base} or less"
        )
    return None


def paging_objection(spec: Spec) -> str | None:
    return None
