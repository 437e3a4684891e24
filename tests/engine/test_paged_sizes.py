"""A paged cache's size and form, and the choice of framework, at published models' sizes."""

import functools
import json
from dataclasses import replace

import pytest

from tests.builds.specs import CONFIG
from tests.support import published, sdk
from tests.support.engines import Request, configure, engine
from tests.support.models import LLAMA_8B, prompt
from vllm_neuron.builds import key
from vllm_neuron.builds.failures import Failure
from vllm_neuron.device.spec import E4M3, OTHER_FRAMEWORK, PLAIN_GRAPHS, Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.memory.loaded_graphs import LOAD_LIMIT
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.frameworks.static.graph.attention.choice import COPIED_CACHE, DENSE_ATTENTION
from vllm_neuron.machine import hardware
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.locality import Locality
from vllm_neuron.settings import (
    aws_plugin,
    fallbacks,
    framework,
    memory_budget,
    paging,
    prebuilt,
    reasons,
    sizing,
)
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="its default is a slot cache")
GIB = 1 << 30
BOTH = [NXDI, STATIC]
UNKNOWN = Failure("compile", "It failed.")
# These have few layers, which is quicker. So their tests give the cache less room.
LLAMA = {"model_type": "llama", **LLAMA_8B, "num_hidden_layers": 4}
GEMMA = published.CHECKPOINTS["google/gemma-3-27b-it"]["text_config"] | {"num_hidden_layers": 6}
LONG = {"max_model_len": 32768, "max_num_seqs": 32, "kv_cache_memory_bytes": GIB // 4}


@pytest.fixture(autouse=True)
def on_a_device(monkeypatch):
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")
    monkeypatch.delenv("VLLM_NEURON_FRAMEWORK", raising=False)
    monkeypatch.setattr(framework, "candidates", lambda _: BOTH)


def wanted(config, tp, flags, **changes):
    sizes = flags.get("max_model_len", 4096), flags.get("max_num_seqs", 8)
    return Spec("", Checkpoint("m", config), "bfloat16", *sizes, tp=tp, **changes)


def decided(config, tp, flags=None, names=(STATIC,), **changes):
    flags = {"override_neuron_config": {}} | (flags or {})
    return sizing.sized(wanted(config, tp, flags, **changes), flags, list(names), True)


def sized(*args, **changes):
    return decided(*args, **changes).spec


def test_spare_blocks_fill_a_core_but_for_its_margin(monkeypatch):
    spec = sized(LLAMA | {"num_hidden_layers": 32}, 8)
    held = Footprint.of(spec)
    assert paging.sequences_held(spec) > 100
    free = LOAD_LIMIT - held.with_graphs - memory_budget.margin(spec, held)
    assert 0 <= free < GIB / 100 and "safely fits" in paging.why_this_size(spec, {})
    monkeypatch.setattr(hardware, "host_bytes", lambda: GIB)
    assert sized(LLAMA | {"num_hidden_layers": 32}, 8) == spec


def test_a_tiny_model_gets_no_more_spare_bytes_than_its_weights():
    spec = sized(CONFIG, 1)
    held, running = Footprint.of(spec), Footprint.of(paging.without_spare_blocks(spec, {}))
    assert 0.9 * held.weights < held.cache - running.cache <= held.weights


def test_a_model_for_the_smallest_host_can_be_traced_there():
    spec = sized(published.CHECKPOINTS["meta-llama/Llama-3.2-1B"], 1)
    held = Footprint.of(spec)
    assert paging.sequences_held(spec) > 16 and held.weights + 2 * held.cache <= 8 * GIB
    assert "inf2.xlarge" in paging.why_this_size(spec, {})


def test_where_spare_blocks_stop():
    eight = {"max_num_seqs": 8}

    def held(flags=None, **changes):
        return int(paging.sequences_held(sized(LLAMA, 1, eight | (flags or {}), **changes)))

    assert held(names=[NXDI]) == 16 < held()
    assert held(cpu=True) == 8
    assert held({"enable_prefix_caching": False, "enable_chunked_prefill": True}) == 8


def test_the_flags_set_the_size():
    assert sized(CONFIG, 1, {"num_gpu_blocks_override": 5000}).num_blocks == 5000
    asked = Footprint.of(sized(CONFIG, 1, {"kv_cache_memory_bytes": GIB // 8})).cache
    assert asked == pytest.approx(GIB // 8, rel=1e-3)
    share = Footprint.of(sized(LLAMA, 1, {"gpu_memory_utilization": 0.3})).total
    assert 0.29 * 16 * GIB < share <= 0.3 * 16 * GIB
    with pytest.raises(DoesNotFitError, match=r"Use --num-gpu-blocks-override \d+"):
        sized(LLAMA, 1, {"num_gpu_blocks_override": 10**6})


@pytest.mark.parametrize(("sequences", "length"), [(2.1, 4096), (1.5, 2048)])
def test_defaults_shrink_only_until_one_sequence_fits_with_room(sequences, length):
    spec = sized(LLAMA, 1, {"kv_cache_memory_bytes": int(sequences * 4096 * 4 * 4096)})
    assert (spec.max_len, spec.slots) == (length, 8)


def test_a_refusal_names_a_length_that_a_paged_cache_holds():
    flags = LONG | {"kv_cache_memory_bytes": 10000 * 4 * 4096}
    with pytest.raises(DoesNotFitError, match="Use --max-model-len 9728"):
        sized(LLAMA, 1, flags)
    assert sized(LLAMA, 1, flags | {"max_model_len": 9728}).slots == 32


@pytest.mark.parametrize(
    ("tp", "cache_dtype", "block"), [(24, None, 48), (24, E4M3, 48), (32, None, 32), (32, E4M3, 64)]
)
def test_a_cache_is_divided_when_it_then_holds_more(tp, cache_dtype, block):
    spec = sized(LLAMA, tp, LONG, cache_dtype=cache_dtype)
    assert paging.is_divided(spec) and spec.block_size == block
    per_token = 4 * 2 * 8 * 128 * (1 if cache_dtype else 2)
    assert paging.running_tokens(spec) == pytest.approx(GIB // 4 * tp / per_token, rel=0.01)


@pytest.mark.parametrize(
    ("slots", "length", "block"), [(1, 4096, 32), (8, 4096, 32), (32, 16384, 48)]
)
def test_a_cache_that_holds_every_sequence_anyway_is_divided_only_for_speed(slots, length, block):
    """With 8 slots it would be faster on the whole, and slower for one short row."""
    flags = {"max_num_seqs": slots, "max_model_len": length}
    spec = sized(LLAMA | {"num_hidden_layers": 32}, 24, flags)
    assert (
        paging.sequences_held(
            sized(LLAMA | {"num_hidden_layers": 32}, 24, flags | {"block_size": 32})
        )
        >= slots
    )
    assert (spec.divides_cache, spec.block_size) == (block == 48, block)


@pytest.mark.parametrize(("block", "is_divided"), [(96, True), (12, False), (64, False)])
def test_the_users_block_size_stands(block, is_divided):
    spec = sized(LLAMA, 24, LONG | {"block_size": block})
    assert (spec.block_size, spec.divides_cache) == (block, is_divided)
    with pytest.raises(UnsupportedError, match="power of two"):
        sized(LLAMA, 8, {"block_size": 96, "enable_prefix_caching": True}, [NXDI])


@functools.cache
def gemmas_decision():
    return decided(GEMMA, 24, LONG, BOTH)


def gemma():
    return gemmas_decision().spec


def test_static_graphs_replace_a_slot_cache_that_holds_a_fraction():
    spec, flags = gemma(), LONG | {"override_neuron_config": {}}
    assert spec.framework == STATIC and spec.divides_cache and len(spec.paging.groups) == 6
    said = reasons.explain(wanted(GEMMA, 24, LONG), gemmas_decision(), flags, BOTH, 32768)
    assert said["framework"] == f"because the model does not fit on {NXDI}"
    flags = {"max_model_len": 32768, "kv_cache_memory_bytes": GIB // 4}
    assert sized(GEMMA, 24, flags, [NXDI]).slots < 4
    assert sized(GEMMA, 24, flags, BOTH).framework == STATIC


def test_nxdi_stays_unless_it_is_clearly_slower_or_the_overrides_are_its_own():
    assert sized(LLAMA, 8, {}, BOTH).framework == NXDI
    assert sized(LLAMA, 8, {"max_model_len": 8192, "max_num_seqs": 4}, BOTH).framework == NXDI
    flags = {"max_model_len": 32768, "max_num_seqs": 32, "override_neuron_config": {}}
    decision = decided(LLAMA, 8, flags, BOTH)
    said = reasons.explain(wanted(LLAMA, 8, flags), decision, flags, BOTH, 32768)
    assert decision.spec.framework == STATIC and f"times as fast as {NXDI}" in said["framework"]
    aws_plugin.translate({"tp_degree": 8}, flags)
    assert sized(LLAMA, 8, flags, BOTH).framework == NXDI


def descent(first, flags, failure=UNKNOWN):
    chain, spec = fallbacks.FallbackChain(first, flags), first
    while spec.framework == STATIC:
        spec, step = chain.step_down(spec, failure)
        yield step, spec


def test_each_plainer_form_fits_and_its_build_brings_it_back():
    first, taken, seen = gemma(), [], []
    for step, spec in descent(first, LONG):
        taken.append(step)
        seen.append((spec.fallbacks, len(spec.paging.groups)))
        assert not paging.is_divided(spec) and paging.sequences_held(spec) >= 1
        assert memory_budget.for_flags(spec, LONG).fits(spec)
        assert {each.step for each in fallbacks.in_force(taken, spec)} == spec.fallbacks
        fields = key.of_graphs(spec.target, str).fields
        assert fallbacks.FallbackChain(first, LONG).repeat(first, taken, fields) == spec
        stored = {name: fields[name] for name in ("block_size", "num_gpu_blocks_override")}
        stored[prebuilt.CACHE] = prebuilt.BuiltCache.of(json.loads(json.dumps(fields)))
        assert sized(GEMMA, 24, LONG | stored) == spec
        if len(taken) == 4:
            break
    # Plain graphs are tried with the flat list and the groups, before they are tried without.
    assert seen == [
        ({COPIED_CACHE}, 6),
        ({COPIED_CACHE, DENSE_ATTENTION}, 1),
        ({PLAIN_GRAPHS}, 6),
        ({PLAIN_GRAPHS, DENSE_ATTENTION}, 1),
    ]


def test_dense_attention_keeps_the_groups_without_which_no_sequence_fits():
    flags = LONG | {"kv_cache_memory_bytes": GIB // 8}
    first = sized(GEMMA, 8, flags)
    step, spec = next(descent(first, flags))
    assert step.step == DENSE_ATTENTION and spec.paging == first.paging


@pytest.mark.parametrize("cause", [{"code": "NCC_IXCG856"}, {"graph": "sampler"}])
def test_a_fault_of_the_sampler_goes_straight_to_plain_graphs(cause):
    _, spec = next(descent(gemma(), LONG, replace(UNKNOWN, **cause)))
    assert spec.fallbacks == {PLAIN_GRAPHS} and memory_budget.for_flags(spec, LONG).fits(spec)


def test_the_framework_that_sizing_passed_over_is_the_last_resort():
    *_, (step, spec) = descent(sized(LLAMA, 24, LONG, BOTH), LONG)
    assert (step.step, spec.framework, spec.block_size) == (OTHER_FRAMEWORK, NXDI, 32)
    assert not (spec.divides_cache or spec.fallbacks)


def test_a_count_of_blocks_that_suits_only_one_group_gets_one():
    flags = {"max_model_len": 4096, "num_gpu_blocks_override": 130}
    assert sized(GEMMA, 8, flags).paging.groups == (Locality(),)
    assert len(sized(GEMMA, 8, flags | {"num_gpu_blocks_override": 1000}).paging.groups) == 6


def test_a_divided_cache_serves_and_its_stored_build_gives_the_same_spec(
    llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(framework, "candidates", lambda _: [STATIC])
    env = {"NEURON_COMPILED_ARTIFACTS": str(tmp_path / "build"), "VLLM_NEURON_START_CHECK": "0"}
    sizes = {"tensor_parallel_size": 6, "max_model_len": 128, "max_num_seqs": 2}
    with engine(llama, "static", env, kv_cache_memory_bytes=60_000, **sizes) as running:
        spec = running.spec
        assert spec.divides_cache and spec.block_size == 96
        running.assert_greedy(*running.run(Request(prompt(94)), Request(prompt(30, 1))))
    assert spec_of(configure(llama, "static", env)) == spec
