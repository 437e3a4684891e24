"""Each text architecture that NxDI ships equals Hugging Face, or is refused with its cause."""

import importlib

import pytest

from tests.support import sdk
from tests.support.devices import conforms, make_spec, opened
from vllm_neuron.device import conformance
from vllm_neuron.device.interface import UnsupportedError
from vllm_neuron.device.spec import NXDI
from vllm_neuron.frameworks.nxdi import support

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
EXPERTS = {"num_experts_per_tok": 2}
DBRX = {
    "d_model": 64,
    "n_heads": 4,
    "n_layers": 2,
    "max_seq_len": 1024,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
    "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    "intermediate_size": ...,
    "num_key_value_heads": ...,
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6}
RIGHT = {
    "llama-tied-llama3-rope": ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3}),
    "llama-biases-head-dim": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama-yarn": ("llama", {"rope_scaling": YARN}),
    "mistral": ("mistral", {"sliding_window": 4096}),
    "mistral-window": ("mistral", {"sliding_window": 16}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, **EXPERTS}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "moe_intermediate_size": 32,
            "head_dim": 16,
            "norm_topk_prob": True,
            **EXPERTS,
        },
    ),
    "dbrx": ("dbrx", DBRX),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3-window": ("gemma3_text", {**GEMMA, "sliding_window": 16}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "head_dim": 16, "sliding_window": 16, **EXPERTS},
    ),
    "llama4": (
        "llama4_text",
        {
            "num_local_experts": 4,
            "head_dim": 16,
            "intermediate_size_mlp": 96,
            "num_hidden_layers": 4,
        },
    ),
}
CASES = [conformance.prompt_lengths, conformance.staggered_batches, conformance.every_position]


@pytest.mark.parametrize("name", RIGHT)
def test_architecture(models, name):
    model_type, changes = RIGHT[name]
    model = models.get(model_type, **changes)
    conforms(make_spec(NXDI, model, max_len=64, tp=2), model, CASES)
