"""TNX against Hugging Face. The cases close its traps of padding and idle slots."""

import numpy as np
import pytest

from tests.support.devices import NGRAM, conforms, make_spec, opened
from tests.support.models import prompt
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Lora
from vllm_neuron.frameworks.registry import TNX
from vllm_neuron.frameworks.tnx.support import why_unsupported

SHORT = {"max_len": 100}
BUILDS = {
    "logits": {},
    "tokens-tp2": {"sampling": "device", "tp": 2, **SHORT},
    "one-slot-tp3": {"slots": 1, "tp": 3, **SHORT},
    "own-buckets": {"prefill_buckets": [1, 24], "decode_buckets": [50], **SHORT},
    "speculation-graph": {"speculation": NGRAM, "tp": 2, "max_len": 128},
    "scoring-graph": {"scoring_width": 32, "max_len": 96},
    "overrides": {
        "overrides": {
            "fuse_qkv": False,
            "attention_layout": "HSB",
            "collectives_layout": "HSB",
            "on_device_embedding": True,
            "continuous_batching": {"batch_size_for_shared_caches": 4},
        },
        **SHORT,
    },
    "bfloat16": {"dtype": "bfloat16", "max_len": 64},
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": {"tie_word_embeddings": True, "rope_scaling": LLAMA3, "vocab_size": 515},
    "mistral": {"sliding_window": 100, "rope_theta": 5e5},
    "mixtral": {"num_local_experts": 4},
}


@pytest.mark.parametrize("build", BUILDS)
def test_build(llama, build):
    conforms(make_spec(TNX, llama, **BUILDS[build]), llama)


@pytest.mark.parametrize("model_type", MODELS)
def test_architecture(models, model_type):
    model = models.get(model_type, **MODELS[model_type])
    conforms(make_spec(TNX, model, tp=2, **SHORT), model)


@pytest.mark.parametrize(("dtype", "cosine"), [("s8", 0.999), ("f8e4m3fn", 0.95)])
def test_quantized_weights_are_used_and_close(llama, dtype, cosine):
    with opened(make_spec(TNX, llama, quantization=dtype, **SHORT)) as device:
        ((ours,),) = (
            each.logits for each in device.submit([Row(1, 0, prompt(20), Outputs.LOGITS)])()
        )
    exact = llama.logits(prompt(20))[-1].numpy()
    assert ours @ exact / np.linalg.norm(ours) / np.linalg.norm(exact) > cosine
    assert np.abs(ours - exact).max() > 1e-3


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"head_dim": 32}, "head_dim"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
        ("mistral", {"sliding_window": 64}, "at most 64"),
        ("qwen2", {}, "not qwen2"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(models, model_type, changes, cause):
    assert cause in why_unsupported(make_spec(TNX, models.get(model_type, **changes)).target)


def test_lora_is_refused(llama):
    assert "no LoRA" in why_unsupported(make_spec(TNX, llama, lora=Lora(1, 8)).target)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fused_qkv": True}, "Did you mean 'fuse_qkv'"),
        ({"quant": {"quant_type": "s8"}}, "Did you mean 'quant_dtype'"),
        ({"quant": {"quant_dtype": "s4"}}, "s4"),
        ({"output_all_logits": True}, "prompt_logprobs"),
        ({"continuous_batching": {"max_num_seqs": 9}}, "--max-num-seqs"),
    ],
)
def test_bad_overrides(llama, overrides, message):
    with (
        pytest.raises(ValueError, match=message),
        opened(make_spec(TNX, llama, overrides=overrides)),
    ):
        pass
