"""Each text architecture that NxDI ships equals Hugging Face, or is refused with its cause."""

import importlib
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support import sdk
from tests.support.devices import NGRAM, conforms, make_spec, opened
from tests.support.models import SIZES, prompt
from vllm_neuron.checks.conformance import generation
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Lora, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.nxdi import kv_heads, support
from vllm_neuron.frameworks.nxdi.architectures import ARCHITECTURES
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.model.checkpoint import Checkpoint

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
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
LINEAR = {"rope_type": "linear", "factor": 2.0}
# What each type needs beside the usual sizes.
TINY = {
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "dbrx": DBRX,
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": LINEAR,
        "rope_local_base_freq": 500.0,
        "rms_norm_eps": 1e-2,
    },
    "llama4_text": {
        "num_local_experts": 4,
        "head_dim": 16,
        "intermediate_size_mlp": 80,
        "interleave_moe_layer_step": 2,
        "no_rope_layers": [1, 0],
    },
}
ODD_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
WINDOW = {"sliding_window": 16}
QWEN_WINDOW = {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}
LORA = Lora(max_loras=1, max_rank=8)
CASES = [generation.prompt_lengths, generation.staggered_batches]
IS_OLDEST = sdk.NAME == "nxdi-0.5"


@pytest.fixture(autouse=True)
def _nxdi():
    sdk.require(NXDI)


def tiny(models, model_type, **changes):
    return models.get(model_type, **(TINY.get(model_type, {}) | changes))


def described(model_type, changes, **settings):
    """A Spec with no weights behind it."""
    config = SIZES | TINY.get(model_type, {}) | changes | {"model_type": model_type}
    config = {key: value for key, value in config.items() if value is not ...}
    return replace(Spec(NXDI, Checkpoint("model", config), "float32", 64, 2), **settings)


def check(model, cases=CASES, too_new=False, **settings):
    spec = make_spec(NXDI, model, **({"max_len": 48, "slots": 2} | settings))
    if IS_OLDEST and (too_new or spec.model.config["model_type"] == "gemma3_text"):
        assert "before release 0.8" in support.why_unsupported(spec.target)
    else:
        conforms(spec, model, cases)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture(models, model_type):
    """With padded heads and a graph that scores, where the table promises them."""
    architecture = ARCHITECTURES[model_type]
    model = tiny(models, model_type, **(ODD_HEADS if architecture.pads_heads else {}))
    cases = [*CASES, generation.every_position] if architecture.wide else CASES
    check(model, cases, tp=2, scoring_width=8 if architecture.wide else 0)


@pytest.mark.parametrize("model_type", [name for name in ARCHITECTURES if name != "llama"])
def test_paged(models, model_type):
    if not ARCHITECTURES[model_type].paged:
        assert "no paged cache" in support.why_no_paging(described(model_type, {}).target)
        return
    assert support.why_no_paging(described(model_type, {}).target) is None
    cases = [generation.staggered_batches, generation.chunks_and_prefix_hits]
    check(tiny(models, model_type), cases, paged=True)


VARIANTS = {
    "tied-llama3-rope": ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3}),
    "biases-head-dim": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "yarn-gelu": ("llama", {"rope_scaling": YARN, "hidden_act": "gelu"}),
    "linear-rope-stray-window": ("llama", {"rope_scaling": LINEAR, **WINDOW}),
    "qwen2-unused-window": ("qwen2", {**QWEN_WINDOW, "max_window_layers": 2}),
    "gemma3-plain-rope": ("gemma3_text", {"rope_scaling": None, "tie_word_embeddings": False}),
    "llama4-epsilon": ("llama4_text", {"rms_norm_eps": 0.1}),
    "llama4-tied": ("llama4_text", {"tie_word_embeddings": True, "attention_chunk_size": 48}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_settings_that_are_applied(models, name):
    model_type, changes = VARIANTS[name]
    check(tiny(models, model_type, **changes), [generation.prompt_lengths])


def test_heads_padded_within_their_groups(models):
    model = tiny(models, "qwen2", hidden_size=96, num_attention_heads=6)
    check(model, [generation.greedy_beside_sampled] * 2, tp=4)


def test_heads_of_a_fused_checkpoint_are_not_padded():
    with pytest.raises(UnsupportedError, match="no separate k_proj"):
        kv_heads.copy_heads(
            {"qkv_proj.weight": torch.ones(8)}, described("llama", ODD_HEADS, tp=2).target
        )


@pytest.mark.parametrize(("size", "max_len"), [(16, 48), (150, 200)])
def test_window_in_a_ring(models, size, max_len):
    """The second is longer than the smallest bucket."""
    model = tiny(models, "mistral", sliding_window=size)
    check(model, [*CASES, generation.every_position], too_new=True, max_len=max_len, slots=3)


def test_window_as_a_mask(models):
    model = tiny(models, "gemma3_text", **WINDOW)
    cases = [*CASES, generation.every_position, generation.drafts_and_rejections]
    check(model, cases, speculation=NGRAM)


@pytest.mark.parametrize("model_type", ["mistral", "gemma3_text"])
def test_no_paging_past_a_window(model_type):
    assert "local attention" in support.why_no_paging(described(model_type, WINDOW).target)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_lora(models, model_type):
    since = ARCHITECTURES[model_type].lora_since
    if since is None or support.release() < since:
        cause = "before release" if IS_OLDEST and model_type == "gemma3_text" else "LoRA"
        assert cause in support.why_unsupported(described(model_type, {}, lora=LORA).target)
        return
    model = tiny(models, model_type)
    adapted = model.with_adapter("all", 1, r=4, target_modules="all-linear")
    tokens = prompt(9)
    assert not torch.allclose(adapted.logits(tokens), model.logits(tokens), atol=0.1)
    with opened(make_spec(NXDI, model, max_len=48, slots=2, tp=2, lora=LORA)) as device:
        device.set_adapter(0, adapted.path)
        for start, end in (0, 7), (7, 8), (8, 9):
            rows = [
                Row(slot, start, tokens[start:end], Outputs.LOGITS, adapter=adapter)
                for slot, adapter in enumerate([None, 0])
            ]
            for result, reference in zip(device.submit(rows)(), [model, adapted], strict=True):
                expected = reference.logits(tokens)[end - 1]
                torch.testing.assert_close(
                    torch.tensor(result.logits[0]), expected, atol=2e-3, rtol=0
                )


def ffn(**changes):
    return {"ffn_config": DBRX["ffn_config"] | changes}


# The type, its config.json, the Spec's settings, and the cause to be named.
REFUSED = [
    ("deepseek_v3", {}, {}, "attention layer alone"),
    ("gpt_oss", {}, {}, "MXFP4"),
    ("gpt2", {}, {}, "no text model of type 'gpt2'"),
    ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "dynamic"),
    ("llama", ODD_HEADS, {"tp": 2, "lora": LORA}, "pad LoRA"),
    ("mistral", WINDOW, {"speculation": NGRAM}, "speculation"),
    ("mistral", WINDOW, {"scoring_width": 8}, "scoring"),
    ("mistral", WINDOW, {"overrides": {"max_context_length": 32}}, "max_context_length"),
    ("mistral", WINDOW, {"overrides": {"flash_decoding_enabled": True}}, "flash_decoding"),
    ("mistral", WINDOW | {"layer_types": TINY["gemma3_text"]["layer_types"]}, {}, "layer_types"),
    ("qwen2", {"rope_scaling": YARN}, {}, "rope_scaling"),
    ("qwen2", {"rope_parameters": YARN}, {}, "rope_scaling"),
    ("qwen2", QWEN_WINDOW, {}, "sliding_window"),
    ("qwen2", {"head_dim": 32}, {}, "head_dim"),
    ("qwen3", {"rope_scaling": YARN}, {}, "rope_scaling"),
    ("qwen3", QWEN_WINDOW, {}, "sliding_window"),
    ("qwen3", {"attention_bias": True}, {}, "attention_bias"),
    ("mixtral", WINDOW, {}, "sliding_window"),
    ("mixtral", {"rope_scaling": LINEAR}, {}, "rope_scaling"),
    ("mixtral", {"head_dim": 32}, {}, "head_dim"),
    ("mixtral", {"hidden_act": "gelu"}, {}, "hidden_act"),
    ("mixtral", {"tie_word_embeddings": True}, {}, "tie_word_embeddings"),
    ("mixtral", {"vocab_size": 515}, {"tp": 2}, "vocab_size"),
    ("qwen3_moe", {"norm_topk_prob": ...}, {}, "norm_topk_prob"),
    ("qwen3_moe", {"mlp_only_layers": [0]}, {}, "mlp_only_layers"),
    ("qwen3_moe", {"decoder_sparse_step": 2}, {}, "decoder_sparse_step"),
    ("qwen3_moe", {"attention_bias": True}, {}, "attention_bias"),
    ("qwen3_moe", {"rope_scaling": YARN}, {}, "rope_scaling"),
    ("qwen3_moe", QWEN_WINDOW, {}, "sliding_window"),
    ("dbrx", ffn(moe_normalize_expert_weights=None), {}, "moe_normalize_expert_weights"),
    ("dbrx", ffn(ffn_act_fn={"name": "gelu"}), {}, "ffn_act_fn"),
    ("dbrx", {}, {"tp": 8}, "num_attention_heads"),
    ("gemma3_text", {"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
    ("gemma3_text", {"attention_bias": True}, {}, "attention_bias"),
    ("gemma3_text", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
    ("gemma3_text", {"rope_scaling": YARN}, {}, "rope_scaling"),
    ("gemma3_text", WINDOW, {"scoring_width": 32}, "at once"),
    ("llama4_text", {"rope_scaling": LLAMA3}, {}, "rope_scaling"),
    ("llama4_text", {"attention_chunk_size": 16}, {}, "attention_chunk_size"),
    ("llama4_text", {"floor_scale": 64}, {}, "attn_temperature_tuning"),
    ("llama4_text", {"moe_layers": [0]}, {}, "moe_layers"),
    ("llama4_text", {}, {"speculation": NGRAM}, "speculation"),
]


@pytest.mark.parametrize(("model_type", "changes", "settings", "cause"), REFUSED)
def test_refusal(model_type, changes, settings, cause):
    if IS_OLDEST and model_type in ("mistral", "gemma3_text"):
        cause = "before release 0.8"
    assert cause in support.why_unsupported(described(model_type, changes, **settings).target)


def test_class_that_a_user_registers(models, monkeypatch):
    model = models.get("llama")
    spec = make_spec(NXDI, model, max_len=48, slots=2)
    table = importlib.import_module(support.REGISTRY).MODEL_TYPES
    loads = []

    class HouseConfig(transformers.LlamaConfig):
        model_type = "house"

    class House(table["llama"]["causal-lm"]):
        def load(self, *args, **kwargs):
            loads.append(self.config.model_type)
            super().load(*args, **kwargs)

    config = spec.model.config | {"model_type": "house"}
    spec = replace(spec, model=replace(spec.model, config=config))
    assert "no text model of type 'house'" in support.why_unsupported(spec.target)
    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, "house", HouseConfig)
    monkeypatch.setitem(
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content,
        HouseConfig,
        transformers.LlamaForCausalLM,
    )
    monkeypatch.setitem(table, "house", {"causal-lm": House})
    conforms(spec, model, [generation.prompt_lengths])
    assert loads == ["house"]
