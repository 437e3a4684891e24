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


def tiny(models, model_type):
    return models.get(model_type, **copy.deepcopy(ARCHITECTURES[model_type][0]))
