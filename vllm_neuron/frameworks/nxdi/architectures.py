"""The text models that NxDI has a class for, and the limits of each class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Release = tuple[int, int]
OLDEST: Release = (0, 5)


@dataclass(frozen=True)
class Architecture:
    """Where NxDI's class for one model_type is, and what that class supports.

    In the comments below, "it" is that class.
    """

    module: str
    name: str
    # The first release of NxDI that has the class.
    since: Release = OLDEST
    # It can use a paged cache.
    paged: bool = True
    # The first release that applies LoRA adapters, if any does.
    lora_since: Release | None = None
    # The first release that applies a sliding window or an attention chunk. If none does, a
    # sequence must fit inside the window or chunk.
    window_since: Release | None = None
    ring: bool = False  # It implements the window as a cache that wraps around, not as a mask.
    wide: bool = True  # It has a verify graph, which speculation and scoring need.
    # It pads the attention heads if the ranks cannot divide them.
    pads_heads: bool = True
    # It can run with 8-bit weights.
    quantizes: bool = False
    rope_types: tuple[str, ...] = ()  # The kinds of RoPE scaling that it applies.
    # The class ignores these settings of config.json, and behaves as if they had these values.
    assumes: Mapping[str, Any] = field(default_factory=dict)
    # The class does not pad these sizes, so the tensor-parallel degree must divide them.
    unpadded: tuple[str, ...] = ()


_SHIPPED = "neuronx_distributed_inference.models"
_OUR_MODELS = "vllm_neuron.frameworks.nxdi.models"
_LLAMA: dict[str, Any] = {
    "module": f"{_SHIPPED}.llama.modeling_llama",
    "name": "NeuronLlamaForCausalLM",
    "lora_since": OLDEST,
    "quantizes": True,
    # Dynamic and LongRoPE scaling are left out, because they change with the sequence's length, and
    # a compiled graph cannot.
    "rope_types": ("linear", "llama3", "yarn"),
}
# What the mixture-of-experts classes assume. Long prompts go through a kernel for the experts,
# which we trust only with SiLU.
_EXPERTS = {"hidden_act": "silu", "tie_word_embeddings": False}

# The keys are the values of model_type in config.json.
ARCHITECTURES = {
    "llama": Architecture(**_LLAMA),
    "mistral": Architecture(**_LLAMA, window_since=(0, 8), ring=True),
    "qwen2": Architecture(
        f"{_SHIPPED}.qwen2.modeling_qwen2",
        "NeuronQwen2ForCausalLM",
        lora_since=(0, 8),
        quantizes=True,
        assumes={"head_dim": None},
    ),
    "qwen3": Architecture(
        f"{_SHIPPED}.qwen3.modeling_qwen3",
        "NeuronQwen3ForCausalLM",
        lora_since=(0, 8),
        quantizes=True,
        assumes={"attention_bias": False},
    ),
    "mixtral": Architecture(
        f"{_SHIPPED}.mixtral.modeling_mixtral",
        "NeuronMixtralForCausalLM",
        assumes={**_EXPERTS, "head_dim": None},
        unpadded=("vocab_size", "hidden_size", "intermediate_size"),
    ),
    "qwen3_moe": Architecture(
        f"{_SHIPPED}.qwen3_moe.modeling_qwen3_moe",
        "NeuronQwen3MoeForCausalLM",
        assumes={
            **_EXPERTS,
            "attention_bias": False,
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        },
        unpadded=("vocab_size", "hidden_size", "moe_intermediate_size"),
    ),
    "dbrx": Architecture(
        f"{_SHIPPED}.dbrx.modeling_dbrx",
        "NeuronDbrxForCausalLM",
        pads_heads=False,  # Its checkpoints fuse q, k and v.
        assumes={
            "ffn_config.moe_normalize_expert_weights": 1,
            "ffn_config.ffn_act_fn.name": "silu",
        },
        unpadded=("vocab_size", "d_model", "ffn_config.ffn_hidden_size"),
    ),
    "gemma3_text": Architecture(
        f"{_OUR_MODELS}.gemma3",
        "NeuronGemma3ForCausalLM",
        since=(0, 8),
        window_since=(0, 8),
        rope_types=("linear",),
        assumes={
            "attention_bias": False,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        unpadded=("hidden_size",),
    ),
    "llama4_text": Architecture(
        f"{_OUR_MODELS}.llama4_text",
        "NeuronLlama4TextForCausalLM",
        paged=False,
        wide=False,
        assumes={"hidden_act": "silu", "moe_layers": None},
        unpadded=("intermediate_size",),
    ),
}

# NxDI has source code for these model types, but we cannot serve them, for the reason given.
UNUSABLE = {
    "deepseek_v3": "it ships DeepSeek's attention layer alone, not a whole model",
    "gpt_oss": "its gpt_oss class reads only packed MXFP4 weights, and is untested on these chips",
}
