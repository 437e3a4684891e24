"""NxDI's text models, and what each takes for granted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Release = tuple[int, int]
OLDEST: Release = (0, 5)


@dataclass(frozen=True)
class Architecture:
    module: str
    name: str
    since: Release = OLDEST
    paged: bool = True
    lora_since: Release | None = None
    window_since: Release | None = None  # None: a sequence must fit in the window or chunk.
    ring: bool = False  # The window is a cache that wraps around, not a mask.
    wide: bool = True  # It has a graph for speculation and scoring.
    pads_heads: bool = True
    quantizes: bool = False
    rope_types: tuple[str, ...] = ()  # Those it applies, beside plain RoPE.
    # Settings of config.json that the class does not read, with the value that it acts on.
    assumes: Mapping[str, Any] = field(default_factory=dict)
    # Sizes that it does not pad, so that the ranks must divide them.
    unpadded: tuple[str, ...] = ()


_SHIPPED = "neuronx_distributed_inference.models"
_REPAIRED = "vllm_neuron.frameworks.nxdi.repaired"
_LLAMA: dict[str, Any] = {
    "module": f"{_SHIPPED}.llama.modeling_llama",
    "name": "NeuronLlamaForCausalLM",
    "lora_since": OLDEST,
    "quantizes": True,
    # Dynamic and LongRoPE scaling change with the length, which a compiled graph cannot.
    "rope_types": ("linear", "llama3", "yarn"),
}
# Long prompts go through a kernel for the experts, which is trusted with SiLU alone.
_EXPERTS = {"hidden_act": "silu", "tie_word_embeddings": False}

# By model_type.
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
        f"{_REPAIRED}.gemma3",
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
        f"{_REPAIRED}.llama4_text",
        "NeuronLlama4TextForCausalLM",
        paged=False,
        wide=False,
        assumes={"hidden_act": "silu", "moe_layers": None},
        unpadded=("intermediate_size",),
    ),
}

# Types that NxDI has source for, and why that is not enough.
UNUSABLE = {
    "deepseek_v3": "it ships DeepSeek's attention layer alone, not a whole model",
    "gpt_oss": "its gpt_oss class reads only MXFP4 checkpoints, which this backend does not load",
}
