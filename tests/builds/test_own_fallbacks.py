"""A framework adds a fallback by declaring it, and nothing outside its folder needs to know it."""

from dataclasses import replace

import pytest

from tests.builds.specs import SPECS
from tests.support import sdk
from vllm_neuron import frameworks
from vllm_neuron.builds import key
from vllm_neuron.builds.failures import Failure
from vllm_neuron.device.spec import PLAIN_GRAPHS
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.protocol import OwnFallback
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.memory import StaticEstimate
from vllm_neuron.settings.fallbacks import FallbackChain, NoFallbackError, choice_changed_by

SPEC = SPECS["static paged"]
UNKNOWN = Failure("compile", "It failed.")
SLOWER = OwnFallback("slower sums", "Sums take longer.", lambda part: True)
LARGER = OwnFallback(
    "larger cache",
    "The cache is larger.",
    lambda part: bool(part.paging),
    ("NCC_NEW001",),
    changes="cache",
)
TOO_NEW = replace(UNKNOWN, cause='The compiler said: "[NCC_NEW001] No."')
# The usual cache fits into this, and one of twice its size does not.
TIGHT = {"kv_cache_memory_bytes": 10 << 20}


@pytest.fixture(autouse=True)
def declared(monkeypatch):
    sdk.require_model_builder(in_process=False)
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")
    monkeypatch.setattr(frameworks.get(STATIC), "own_fallbacks", [SLOWER, LARGER])
    usual = StaticEstimate.cache

    def cache(self, part):
        return usual(self, part) * (2 if LARGER.step in part.fallbacks else 1)

    monkeypatch.setattr(StaticEstimate, "cache", cache)


def steps(spec, failure, count):
    chain, taken = FallbackChain(spec, {}), []
    for _ in range(count):
        spec, step = chain.step_down(spec, failure)
        taken.append(step.step)
    return taken


def test_each_is_tried_once_where_it_applies():
    assert steps(SPEC, UNKNOWN, 3) == [SLOWER.step, LARGER.step, PLAIN_GRAPHS]
    assert steps(SPECS["static"], UNKNOWN, 2) == [SLOWER.step, PLAIN_GRAPHS]


def test_the_one_that_cures_a_code_comes_first():
    assert steps(SPEC, TOO_NEW, 1) == [LARGER.step]


@pytest.mark.parametrize("known", [{"code": "NCC_EBVF030"}, {"graph": "sampler"}])
def test_none_is_tried_for_a_failure_with_another_cure(known):
    assert steps(SPEC, replace(UNKNOWN, **known), 1)[0] not in (SLOWER.step, LARGER.step)


def test_it_reaches_the_graphs_their_key_and_the_summary():
    plainer, step = FallbackChain(SPEC, {}).step_down(SPEC, TOO_NEW)
    assert plainer.target == SPEC.target.after(LARGER.step) and step.gave_up == LARGER.cost
    assert key.of_graphs(plainer.target, str).fields["larger_cache"] is True
    assert choice_changed_by(step.step, plainer) == "cache"
    assert SPEC.following(plainer) == plainer


def test_sizes_are_chosen_again_and_a_named_build_brings_them_back():
    chain = FallbackChain(SPEC, TIGHT)
    assert chain.step_down(SPEC, UNKNOWN)[0] == SPEC.after(SLOWER.step)
    plainer, step = chain.step_down(SPEC, TOO_NEW)
    assert plainer.max_len == SPEC.max_len and plainer.num_blocks < SPEC.num_blocks
    assert Footprint.of(plainer).cache <= TIGHT["kv_cache_memory_bytes"]
    assert f"only {plainer.num_blocks} blocks" in step.gave_up
    assert chain.repeat(SPEC, [step], key.of_graphs(plainer.target, str).fields) == plainer


@pytest.mark.parametrize(
    ("changes", "user_args", "obstacle"),
    [
        ({}, TIGHT | {"num_gpu_blocks_override": SPEC.num_blocks}, "larger cache does not fit"),
        (
            {"stages": [1, 1], "stage": 1},
            {"kv_cache_memory_bytes": 5 << 20},
            "before a pipeline starts. Pass --max-num-seqs",
        ),
    ],
)
def test_sizes_that_may_not_change_rule_it_out(changes, user_args, obstacle):
    spec = replace(SPEC, **changes).after(SLOWER.step, PLAIN_GRAPHS)
    chain = FallbackChain(spec, user_args | {"model_impl": "transformers"})
    with pytest.raises(NoFallbackError, match=obstacle):
        chain.step_down(spec, UNKNOWN)
