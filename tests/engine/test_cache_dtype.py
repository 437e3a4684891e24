"""--kv-cache-dtype gives an 8-bit cache or an error, and never a float cache in silence."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.device.test_cache_scales import resized
from tests.engine.test_drop_in import built_by_aws
from tests.support import sdk
from tests.support.devices import NGRAM, conforms, make_spec
from tests.support.engines import Request, configure, engine, only_on, params
from tests.support.models import prompt
from vllm_neuron.builds.failures import Failure
from vllm_neuron.device.spec import Speculation
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.settings.fallbacks import FallbackChain, NoFallbackError
from vllm_neuron.settings.resolve import spec_of, user_args_of

SIZES = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 2}
SLOW = pytest.mark.slow
FP8 = {"kv_cache_dtype": "fp8"}
IS_RECENT_NXDI = sdk.FRAMEWORK == NXDI and sdk.NAME != "nxdi-0.5"


def resolved(model, where="neuron", env=None, **arguments):
    return spec_of(configure(model, where, env, **SIZES | arguments))


def test_the_engine_serves_from_an_8_bit_cache(llama):
    with engine(llama, "neuron", **SIZES, **FP8) as running:
        (request,) = running.run(Request(prompt(40), params(6, logprobs=0)))
        capabilities = running.worker.model_runner.stepper.device.capabilities
        assert capabilities.has_8_bit_cache
        assert capabilities.cache_bytes <= Footprint.of(running.spec).cache
    exact = llama.logits(request.prompt + request.tokens)[39:].log_softmax(-1)
    errors = [
        abs(reported[token].logprob - float(row[token]))
        for token, reported, row in zip(
            request.tokens, request.completion.logprobs, exact, strict=False
        )
    ]
    # The prefill reads no cache, and the decodes read rounded keys and values.
    assert errors[0] < 1e-3 < max(errors) < 0.5


def test_a_failed_check_names_it(llama, tmp_path):
    """These values round to zero in 8 bits, and the checkpoint has no scales."""
    model = resized(llama, tmp_path / "small", keys=[1, 1], values=[2**-16] * 2)
    with (
        pytest.raises(Exception, match=r"check at start failed.*Remove --kv-cache-dtype") as error,
        engine(model, "neuron", **SIZES, **FP8, enable_prefix_caching=False),
    ):
        pass
    assert "older SDK" not in str(error.value)


@torch.no_grad()
def logprobs_with_a_rounded_cache(model, request, dtype):
    """Hugging Face's logprobs of the request's tokens, if each step rounds what it has cached."""
    cache, fed = transformers.DynamicCache(), request.prompt
    for token in request.tokens:
        logits = model.hf(input_ids=torch.tensor([fed]), past_key_values=cache).logits[0, -1]
        yield float(logits.log_softmax(-1)[token])
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.to(dtype).float(), layer.values.to(dtype).float()
        fed = [token]


@pytest.mark.skipif(not IS_RECENT_NXDI, reason="needs NxDI 0.8 or later")
@pytest.mark.parametrize(
    "is_paged", [pytest.param(False, id="slots", marks=SLOW), pytest.param(True, id="paged")]
)
@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_rounding_is_the_only_error(llama, name, dtype, is_paged):
    flags = {"kv_cache_dtype": name, "enable_prefix_caching": is_paged}
    with engine(llama, "neuron", **SIZES, **flags) as running:
        (request,) = running.run(Request(prompt(40), params(6, logprobs=0)))
        assert not running.spec.plain_graphs and bool(running.spec.paging) == is_paged
    steps = zip(request.tokens, request.completion.logprobs, strict=True)
    expected = list(logprobs_with_a_rounded_cache(llama, request, dtype))
    assert [each[token].logprob for token, each in steps] == pytest.approx(expected, abs=5e-3)


@SLOW
@pytest.mark.parametrize(
    "build", ["slots", "tp2-bfloat16", "paged", "ngram", "fused", "ring", "experts"]
)
def test_each_kind_of_graph_conforms(models, llama, build):
    """Opening a device also checks that the estimate covers what the library really holds."""
    if build in ("paged", "ring") and not IS_RECENT_NXDI:
        pytest.skip("needs NxDI 0.8 or later")
    model = llama
    if build == "ring":
        model = models.get("mistral", sliding_window=32)
    elif build == "experts":
        only_on(NXDI, "neuron")
        model = models.get("mixtral", num_local_experts=4, num_experts_per_tok=4)
    changes = {
        "tp2-bfloat16": {"tp": 2, "dtype": "bfloat16"},
        "paged": {"paged": True},
        "ngram": {"speculation": NGRAM},
        "fused": {"speculation": Speculation("draft_model", 3, llama.checkpoint, fused=True)},
    }.get(build, {})
    spec = make_spec(sdk.FRAMEWORK, model, **{"max_len": 100, "cache_dtype": "fp8"} | changes)
    assert conforms(spec, model).has_8_bit_cache


@pytest.mark.parametrize("spelling", ["fp8", "fp8_e4m3"])
def test_the_estimate_counts_a_byte_for_each_element(llama, spelling):
    plain = resolved(llama, enable_prefix_caching=False)
    narrow = resolved(llama, enable_prefix_caching=False, kv_cache_dtype=spelling)
    assert narrow == replace(plain, cache_dtype="fp8")
    assert Footprint.of(narrow).cache * 4 == Footprint.of(plain).cache


@pytest.mark.skipif(not IS_RECENT_NXDI, reason="the key was enough before NxDI 0.8")
def test_kv_cache_quant_alone_is_counted_and_reported_as_a_float_cache(llama, log):
    spec = resolved(llama, override_neuron_config={"kv_cache_quant": True})
    assert spec.overrides == {"kv_cache_quant": True}
    assert Footprint.of(spec).cache == Footprint.of(replace(spec, overrides={})).cache
    assert "replace it with --kv-cache-dtype fp8" in log.text


@pytest.mark.skipif(sdk.IS_V0, reason="vLLM 0.9.2 knows only the 8-bit values")
@pytest.mark.parametrize("where", ["cpu", "neuron"])
def test_the_models_own_dtype_changes_nothing(llama, where):
    plain = resolved(llama, where, dtype="bfloat16")
    assert resolved(llama, where, dtype="bfloat16", kv_cache_dtype="bfloat16") == plain
    # vLLM 0.35 refuses this itself.
    with pytest.raises(ValueError, match=r"bfloat16.* is (not supported|incompatible).*float32"):
        resolved(llama, where, kv_cache_dtype="bfloat16")


def test_static_graphs_have_it_too(llama):
    assert resolved(llama, "cpu", **FP8).cache_dtype == "fp8"


@SLOW
def test_it_is_not_dropped_for_a_model_that_only_static_graphs_run(models):
    sdk.require_model_builder(in_process=False)
    model, any_framework = models.get("qwen3", attention_bias=True), {"VLLM_NEURON_FRAMEWORK": ""}
    spec = resolved(model, env=any_framework, **FP8)
    assert (spec.framework, spec.cache_dtype) == (STATIC, "fp8")


def test_every_fallback_keeps_it(llama, monkeypatch):
    sdk.require(in_process=True)
    config = configure(llama, "neuron", **SIZES, **FP8)
    for name in "VLLM_NEURON_FRAMEWORK", "VLLM_NEURON_CPU_MODE":
        monkeypatch.delenv(name, raising=False)
    specs = [spec_of(config)]
    chain = FallbackChain(specs[0], user_args_of(config))
    with pytest.raises(NoFallbackError):
        for _ in range(20):
            specs.append(chain.step_down(specs[-1], Failure("compile", "It failed."))[0])
    assert {spec.cache_dtype for spec in specs} == {"fp8"}
    if IS_RECENT_NXDI:
        assert len(specs) > 2 and specs[-1].framework == STATIC


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"kv_cache_quant": False}, "Remove the override"), (FP8, "Pass --kv-cache-dtype instead")],
)
def test_an_override_beside_the_flag_is_refused(llama, overrides, message):
    with pytest.raises(ValueError, match=message):
        resolved(llama, **FP8, override_neuron_config=overrides)


@pytest.mark.skipif(IS_RECENT_NXDI, reason="NxDI has both from release 0.8")
def test_older_libraries_have_no_e5m2_and_no_paged_8_bit_cache(llama):
    with pytest.raises(ValueError, match=r"only the E4M3 format.*use --kv-cache-dtype fp8"):
        resolved(llama, kv_cache_dtype="fp8_e5m2")
    with pytest.raises(ValueError, match="--enable-prefix-caching cannot be honoured"):
        resolved(llama, **FP8, enable_prefix_caching=True)


def test_tnx_refuses_it_for_mixtral(models):
    sdk.require(TNX)
    with pytest.raises(ValueError, match="mixtral class cannot read an 8-bit cache"):
        resolved(models.get("mixtral"), **FP8)


@SLOW
def test_a_folder_that_aws_built_cannot_have_it(llama, tmp_path):
    sizes = {"max_model_len": 256, "max_num_seqs": 3}
    with pytest.raises(ValueError, match="kv_cache_dtype is auto in the build and fp8 here"):
        resolved(llama, env=built_by_aws(llama, tmp_path / "float"), **sizes, **FP8)
    keys = {"kv_cache_quant": True} | ({"kv_quant_config": {}} if IS_RECENT_NXDI else {})
    with pytest.raises(ValueError, match="8-bit cache is not known to limit keys and values"):
        resolved(llama, env=built_by_aws(llama, tmp_path / "fp8", **keys), **sizes, **FP8)
