"""The architectures that run as static graphs. docs/models.md lists this table."""

import copy

WINDOW = {"sliding_window": 6}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
HEAD = {"head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PLAIN_HEADS = {"num_key_value_heads": ...}
OWN_NAMES = PLAIN_HEADS | {"intermediate_size": ...}
LLAMA_4 = HEAD | {
    "intermediate_size_mlp": 96,
    "num_local_experts": 4,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 8,
    "floor_scale": 12,  # Past the tokens of the probe at start, and within those of the tests.
    "attn_scale": 1.0,
}

# By model_type: what its tiny checkpoint sets, and what that tries.
ARCHITECTURES = {
    "llama": ({"attention_bias": True, "tie_word_embeddings": True}, "biases, tied embeddings"),
    "arcee": ({}, ""),
    "codegen": (OWN_NAMES | {"rotary_dim": 8}, "its own attention, partial rotary"),
    "cohere": ({"use_qk_norm": True}, "a norm for each head, scaled logits"),
    "cohere2": (MIXED, "windows by layer"),
    "ernie4_5": (HEAD, ""),
    "exaone4": (MIXED | {"sliding_window_pattern": 2}, "windows by layer"),
    "falcon": (OWN_NAMES, "its own attention, one key head"),
    "gemma": (HEAD, ""),
    "gemma2": (
        MIXED | HEAD | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        "soft caps, windows by layer",
    ),
    "gemma3_text": (MIXED | HEAD, "windows and RoPE by layer"),
    "glm": (HEAD, "partial rotary"),
    "glm4": (HEAD, "partial rotary"),
    "gpt2": (OWN_NAMES, "learned positions"),
    "gpt_bigcode": (OWN_NAMES, "one key head"),
    "gpt_neox": (PLAIN_HEADS, "partial rotary"),
    "gptj": (OWN_NAMES | {"rotary_dim": 8}, "its own attention"),
    "granite": (
        {"attention_multiplier": 0.1, "logits_scaling": 2.0, "embedding_multiplier": 3.0},
        "multipliers",
    ),
    "helium": (HEAD, ""),
    "llama4_text": (LLAMA_4, "queries scaled by position, attention in chunks, experts"),
    "mistral": (WINDOW, "a window"),
    "mixtral": ({"num_local_experts": 4}, "experts"),
    "nemotron": ({}, "partial rotary"),
    "olmo": ({"clip_qkv": 1.0}, ""),
    "olmo2": ({}, "a norm over all heads"),
    "olmoe": ({"num_experts": 4, "num_experts_per_tok": 2}, "experts"),
    "opt": (
        OWN_NAMES
        | {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2, "initializer_range": ...},
        "learned positions",
    ),
    "phi": ({}, "partial rotary, a bias on the head"),
    "phi3": (WINDOW, "fused projections, a window"),
    "qwen2": (
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        "dynamic RoPE within its base length",
    ),
    "qwen2_moe": (EXPERTS | {"shared_expert_intermediate_size": 32}, "experts, one of them shared"),
    "qwen3": (HEAD, ""),
    "qwen3_moe": (EXPERTS | HEAD | {"norm_topk_prob": True}, "experts"),
    "smollm3": ({"no_rope_layer_interval": 2}, "layers without RoPE"),
    "stablelm": ({}, "partial rotary"),
    "starcoder2": (WINDOW, "a window"),
}

DELTA_NET = HEAD | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 0.7},
}
GEMMA_4 = {
    **WINDOW,
    **HEAD,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 512,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 30,
    "final_logit_softcapping": 3.0,
}

# Those that need transformers 5 on a device.
NEWER_ARCHITECTURES = {
    "bamba": (MAMBA | {"attn_layer_indices": [1]}, "Mamba-2"),
    "deepseek_v2": (
        LATENT | {"q_lora_rank": None},
        "latent attention, complex RoPE, YaRN, experts",
    ),
    "deepseek_v3": (
        LATENT | {"q_lora_rank": 20, "n_group": 2, "topk_group": 1},
        "latent attention, experts in groups",
    ),
    "gemma4_text": (GEMMA_4, "heads that differ by layer, shared caches, experts"),
    "gpt_oss": (MIXED | HEAD | {"num_local_experts": 8}, "sinks, YaRN, experts with biases"),
    "granitemoehybrid": (
        MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
        "Mamba-2, experts",
    ),
    "lfm2": ({"layer_types": ["conv", "full_attention"], "conv_bias": True}, "short convolutions"),
    "mamba2": (
        OWN_NAMES
        | {"num_attention_heads": ..., "num_heads": 8, "head_dim": 16, "state_size": 8}
        | {"n_groups": 2, "chunk_size": 16},
        "Mamba-2, and no attention",
    ),
    "ministral3": (
        HEAD | {"rope_parameters": YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.5}},
        "YaRN, queries scaled by position",
    ),
    "nemotron_h": (
        {
            **HEAD,
            "num_hidden_layers": ...,
            "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
            "mamba_num_heads": 6,
            "mamba_head_dim": 8,
            "n_groups": 2,
            "ssm_state_size": 8,
            "chunk_size": 16,
            "moe_intermediate_size": 30,
            "moe_shared_expert_intermediate_size": 32,
        },
        "Mamba-2 in groups, experts with no gate",
    ),
    "qwen3_5_moe_text": (DELTA_NET | SHARED_EXPERT, "a gated delta net, experts"),
    "qwen3_5_text": (DELTA_NET, "a gated delta net"),
    "qwen3_next": (DELTA_NET | SHARED_EXPERT, "a gated delta net with fused projections, experts"),
}


def tiny(models, model_type, **changes):
    sizes, _ = (ARCHITECTURES | NEWER_ARCHITECTURES)[model_type]
    return models.get(model_type, **copy.deepcopy(sizes) | changes)
