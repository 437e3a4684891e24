"""Which step of the fallback chain comes next. Nothing is compiled here."""

import importlib
from dataclasses import replace

import pytest

from tests.builds.specs import SPECS
from tests.support import sdk
from vllm_neuron.builds.failures import Failure, Fallback
from vllm_neuron.device.spec import HOST_SAMPLING, OTHER_FRAMEWORK, SEPARATE_DRAFT, Part
from vllm_neuron.frameworks.nxdi import support
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.settings import framework
from vllm_neuron.settings.fallbacks import FallbackChain, NoFallbackError

UNKNOWN = Failure("compile", "It failed.")


@pytest.fixture(autouse=True)
def all_frameworks(monkeypatch):
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")
    monkeypatch.setattr(framework, "candidates", lambda _: [NXDI, TNX, STATIC])


def last_step(first, given):
    chain, spec = FallbackChain(first, given), first
    while spec.framework == first.framework:
        spec, _ = chain.step_down(spec, UNKNOWN)
    return spec


def test_a_failed_fused_graph_keeps_the_attention_kernel():
    spec = SPECS["nxdi fused"]
    _, step = FallbackChain(spec, {}).step_down(spec, replace(UNKNOWN, part=Part.FUSED.name))
    assert step.step == SEPARATE_DRAFT


def test_switching_async_mode_off_leaves_host_sampling_open():
    spec = replace(SPECS["nxdi"], overrides={"async_mode": False})
    chain = FallbackChain(spec, {"override_neuron_config": spec.overrides})
    _, step = chain.step_down(spec, replace(UNKNOWN, code="NCC_IXCG856"))
    assert step.step == HOST_SAMPLING


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ({}, TNX),
        ({"enable_prefix_caching": True}, STATIC),
        ({"long_prefill_token_threshold": 64}, STATIC),
    ],
)
def test_the_next_framework_is_one_that_honours_the_flags(given, chosen):
    spec = last_step(SPECS["nxdi paged"], given)
    assert (spec.framework, bool(spec.paging)) == (chosen, chosen == STATIC)


def test_a_named_build_on_another_framework_stays_unfused():
    spec = SPECS["tnx fused"]
    assert (
        not FallbackChain(spec, {}).repeat(spec, [Fallback(OTHER_FRAMEWORK, "", "")], {}).is_fused
    )


def test_a_users_model_class_is_never_replaced(monkeypatch):
    sdk.require(NXDI, in_process=True)
    table = importlib.import_module(support.REGISTRY).MODEL_TYPES
    house = type("House", (table["llama"]["causal-lm"],), {"__module__": __name__})
    monkeypatch.setitem(table, "llama", {"causal-lm": house})
    with pytest.raises(NoFallbackError, match="your own model class"):
        last_step(SPECS["nxdi"], {})


def test_static_graphs_take_over_a_model_with_taps():
    sdk.require_model_builder(in_process=False)
    spec = replace(SPECS["nxdi"], taps=["model.layers.0"])
    assert framework.choose(spec, [NXDI, TNX, STATIC]).framework == STATIC
