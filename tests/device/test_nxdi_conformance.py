"""NxDI against Hugging Face. The cases close its traps of padding, order and idle slots."""

import pytest

from tests.support.devices import NGRAM, conforms, make_spec, opened
from tests.support.models import prompt
from vllm_neuron.device.interface import Mode, Outputs, Row
from vllm_neuron.device.spec import PLAIN_GRAPHS
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.sampling.types import ExactSampling, TokenMask

BUILDS = {
    "slots": {},
    "one-slot-odd-length": {"slots": 1, "max_len": 100},
    "tp4-copies-kv-heads": {"tp": 4, "max_len": 64},
    "synchronous": {"tp": 2, "max_len": 64, "overrides": {"async_mode": False}},
    "no-bucketing": {"overrides": {"enable_bucketing": False}},
    "own-buckets": {"prefill_buckets": [24, 100], "decode_buckets": [50]},
    "short-prefill-graph": {"max_len": 140, "overrides": {"max_context_length": 128}},
    "tp2-fused-qkv": {"tp": 2, "overrides": {"fused_qkv": True}},
    "scoring-graph": {"scoring_width": 32},
    "speculation-graph": {"speculation": NGRAM},
    "speculation-graph-host": {"speculation": NGRAM, "sampling": "host"},
    "paged": {"paged": True},
    "paged-one-short-slot": {"paged": True, "slots": 1, "max_len": 64},
    "paged-long": {"paged": True, "max_len": 700, "slots": 2},
    "paged-plain-graphs": {"paged": True, "fallbacks": {PLAIN_GRAPHS}},
    "speculation-plain-graphs": {"speculation": NGRAM, "fallbacks": {PLAIN_GRAPHS}, "max_len": 100},
    "no-logits": {"sampling": "device", "max_len": 64, "overrides": {"output_logits": False}},
    "paged-no-logits-synchronous": {
        "paged": True,
        "sampling": "device",
        "max_len": 64,
        "overrides": {"output_logits": False, "async_mode": False},
    },
    "paged-tp2-host": {"paged": True, "tp": 2, "sampling": "host"},
}


@pytest.mark.parametrize("build", BUILDS)
def test_build(llama, build):
    conforms(make_spec(NXDI, llama, **BUILDS[build]), llama)


@pytest.mark.parametrize("sampling", ["exact", "host"])
def test_padded_heads_and_vocabulary(models, sampling):
    model = models.get(
        "llama", vocab_size=515, hidden_size=72, num_attention_heads=9, num_key_value_heads=3
    )
    conforms(make_spec(NXDI, model, tp=2, sampling=sampling, max_len=64), model)


@pytest.mark.slow
def test_a_prompt_that_ends_in_the_scoring_graph_keeps_its_last_logits(llama):
    spec = make_spec(
        NXDI, llama, slots=5, max_len=64, scoring_width=8, overrides={"max_context_length": 16}
    )
    prompts = [prompt(17 + slot, slot) for slot in range(spec.slots)]
    with opened(spec) as device:
        device.submit([Row(slot, 0, each, Outputs.KEPT) for slot, each in enumerate(prompts)])()
        rows, expected = [], []
        for slot, each in enumerate(prompts):
            best, second = llama.logits(each)[-1].topk(2).indices.tolist()
            sampling = ExactSampling((), masks=[TokenMask(banned=[best])])
            rows.append(
                Row(slot, len(each) - 1, each[-1:], Outputs.TOKEN, sampling, mode=Mode.SAMPLE)
            )
            expected.append([second])
        for count in 2, 5:  # Each of these has a graph of its own.
            assert [each.tokens for each in device.submit(rows[-count:])()] == expected[-count:]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(llama, dtype):
    conforms(make_spec(NXDI, llama, dtype=dtype, max_len=64), llama)
