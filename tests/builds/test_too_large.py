"""The fallbacks for a build that is too large to compile or to load."""

import importlib
import os
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.builds.specs import PAGING, SPECS
from tests.builds.test_fallbacks import Machine
from tests.device.test_stages import pipeline
from tests.support import sdk
from tests.support.devices import conforms, make_spec
from tests.support.engines import Request, engine
from tests.support.models import prompt
from vllm_neuron.builds.failures import Failure
from vllm_neuron.builds.known_errors import (
    DEVICE_MEMORY,
    KNOWN_ERRORS,
    LOAD_ERRORS,
    NO_RUNTIME,
    identify,
)
from vllm_neuron.checks.conformance import generation
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.spec import (
    FEW_BUCKETS,
    FEWER_BLOCKS,
    FEWER_SEQUENCES,
    HIGH_INSTRUCTION_LIMIT,
    OTHER_FRAMEWORK,
    PLAIN_GRAPHS,
    SEPARATE_DRAFT,
    SHORTER_PREFILL,
    SLOT_CACHE,
)
from vllm_neuron.errors import StartError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.static.graph.shapes import GraphShapes
from vllm_neuron.settings import framework, shrinking
from vllm_neuron.settings.fallbacks import FallbackChain, NoFallbackError

pytestmark = pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's faults")
TOO_LARGE = [code for code, each in (KNOWN_ERRORS | LOAD_ERRORS).items() if each.is_too_large]
NO_MEMORY = Failure("load", "It failed.", DEVICE_MEMORY)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def limits():
    sdk.require_model_builder()
    importlib.import_module("neuronx_distributed")
    return importlib.import_module("size_limits")


@pytest.fixture
def load_fails(machine):
    """Makes the next loads fail with these statuses."""
    listing = machine.folder / "statuses"
    machine.set("SDK_ON_CPU_LOAD_FAILS", str(listing))
    return listing.write_text


def paged(name, model, **changes):
    spec = make_spec(name, model, paged=True, cpu=False, **changes)
    return replace(spec, paging=replace(spec.paging, chunk=spec.max_len))


def serves_again(machine, spec, model, steps):
    """A later start goes straight to the same build, from the cache or from a folder alone."""
    first, named = machine.spec, machine.folder / "named"
    assert machine.serve(spec, model, artifacts=named, may_compile=False) == steps
    alone = {"artifacts": named, "cache": machine.folder / "empty", "may_compile": False}
    for start in spec, first:  # The settings take the sizes from the folder, as in the second.
        with machine.startup(start, {}, **alone) as startup:
            startup.compile()
        assert startup.spec == first and [each.step for each in startup.report.fallbacks] == steps


@pytest.mark.parametrize(("name", "code"), [(NXDI, "NCC_EXSP001"), (STATIC, "NCC_EXTP004")])
def test_a_prefill_is_halved_until_it_compiles(machine, limits, llama, name, code):
    spec, steps = paged(name, llama, max_len=512, slots=2), [SHORTER_PREFILL] * 2
    with limits.compiler(code, prefill_tokens=128):
        assert machine.serve(spec, llama) == steps
    assert machine.spec == replace(spec, prefill_buckets=[128])
    serves_again(machine, spec, llama, steps)
    chunks = [generation.chunks_and_prefix_hits]
    conforms(machine.spec, llama, chunks, cache=machine.folder / "cache", may_compile=False)


@pytest.mark.parametrize("name", [NXDI, STATIC])
def test_a_decode_that_is_too_large_gets_a_smaller_batch(machine, limits, llama, name):
    spec = paged(name, llama, max_len=256)
    with limits.compiler("NCC_EVRF007", decode_rows=2):
        assert machine.serve(spec, llama) == [FEWER_SEQUENCES]
    assert (machine.spec.slots, machine.spec.num_blocks) == (2, 33)
    serves_again(machine, spec, llama, [FEWER_SEQUENCES])


def test_a_higher_limit_on_instructions_keeps_the_sizes(machine, limits, llama):
    spec = make_spec(NXDI, llama, max_len=128)
    with limits.compiler("NCC_EBVF030", prefill_tokens=64):
        assert machine.serve(spec, llama) == [HIGH_INSTRUCTION_LIMIT]
    assert machine.spec == spec.after(HIGH_INSTRUCTION_LIMIT)
    serves_again(machine, spec, llama, [HIGH_INSTRUCTION_LIMIT])


def test_a_prefill_that_cannot_be_split_moves_to_static_graphs(machine, limits, llama):
    with limits.compiler("NCC_EVRF007", prefill_tokens=512):
        spec = make_spec(NXDI, llama, max_len=640, slots=2)
        assert machine.serve(spec, llama) == [OTHER_FRAMEWORK]
    assert machine.spec.framework == STATIC


@pytest.mark.parametrize("name", [NXDI, STATIC])
def test_a_cache_is_halved_until_the_build_loads(machine, limits, llama, name, log):
    spec, steps = paged(name, llama, max_len=128), [FEW_BUCKETS, FEWER_BLOCKS, FEWER_BLOCKS]
    held = Footprint.of(spec)
    with limits.core(state_bytes=held.buffers + held.cache // 3):
        assert machine.serve(spec, llama) == steps
        assert (machine.spec.slots, machine.spec.num_blocks) == (4, 9)
        assert "--gpu-memory-utilization" in log.text
        serves_again(machine, spec, llama, steps)


def test_a_build_with_too_many_graphs_gets_few(machine, limits, llama):
    with limits.core(graphs=3):
        assert machine.serve(make_spec(NXDI, llama, max_len=256), llama) == [FEW_BUCKETS]


def test_a_graph_that_the_runtime_refuses_gets_a_shorter_prefill(machine, load_fails, llama):
    load_fails("1")
    assert machine.serve(paged(NXDI, llama, max_len=256, slots=2), llama) == [SHORTER_PREFILL]


def test_a_load_that_fails_in_the_child_falls_back_too(machine, load_fails, llama):
    load_fails("4")
    spec = replace(SPECS["nxdi"], framework=sdk.FRAMEWORK, model=llama.checkpoint)
    spec, python = replace(spec, dtype="float32", max_len=256, slots=2), sdk.child_python()
    machine.set("VLLM_NEURON_PYTHON", python)
    assert machine.serve(spec, llama, python=python) == [FEW_BUCKETS]


@pytest.mark.skipif(sdk.IN_CHILD, reason="it would start three children")
def test_the_scheduler_gets_the_sizes_that_loaded(load_fails, machine, llama):
    load_fails("4 4")
    env = {"VLLM_CACHE_ROOT": sdk.fresh_cache(machine.folder)}
    with engine(llama, "neuron", env, max_model_len=64, max_num_seqs=None) as running:
        spec = running.spec
        assert spec.few_buckets and (spec.num_blocks if spec.paging else spec.slots) in (17, 4)
        running.assert_greedy(*running.run(*(Request(prompt(40, seed)) for seed in range(8))))


def test_a_runtime_that_does_not_start_costs_no_compile(machine, load_fails, llama, monkeypatch):
    load_fails("9")
    dropped = []
    monkeypatch.setattr(
        os, "posix_fadvise", lambda file, *_: dropped.append(os.readlink(f"/proc/self/fd/{file}"))
    )
    with pytest.raises(StartError, match=r"neuron-ls.*page cache") as caught:
        machine.serve(make_spec(sdk.FRAMEWORK, llama, max_len=64), llama)
    assert "Before that" not in str(caught.value)
    assert dropped == [os.path.realpath(f"{llama.path}/model.safetensors")]


def test_stages_may_have_different_prefills(machine, load_fails, models):
    """Each stage falls back by itself, so the others must take what it hands on."""
    sdk.require_model_builder()
    model = models.get("llama", num_hidden_layers=4, tie_word_embeddings=True)
    spec = make_spec(STATIC, model, cpu=False, stages=[2, 2], stage=0, slots=2)
    load_fails("1")
    with machine.startup(spec, {}) as startup, closing(startup.open()):
        assert startup.spec == replace(spec, prefill_buckets=[128])
    parts = [startup.spec, replace(spec, stage=1)]
    with pipeline(SimpleNamespace(by_stage=lambda: parts, steps_in_flight=3)) as device:
        generation.prompt_lengths(Checker(device, replace(spec, stage=None), model.hf))


@pytest.fixture
def descend(monkeypatch):
    """Takes a Spec down the whole chain. Returns each step with its Spec, and the last error."""
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")
    monkeypatch.setattr(framework, "candidates", lambda _: [NXDI, TNX, STATIC])

    def walk(spec, failure, **given):
        chain, taken = FallbackChain(spec, given | {"override_neuron_config": spec.overrides}), []
        while True:
            try:
                spec, step = chain.step_down(spec, failure)
            except NoFallbackError as error:
                return taken, str(error)
            taken.append((step.step, spec))

    return walk


@pytest.mark.parametrize("code", TOO_LARGE)
@pytest.mark.parametrize("name", SPECS)
def test_no_step_makes_a_graph_larger(descend, name, code):
    before = SPECS[name]
    taken, _ = descend(before, Failure("compile", "It failed.", code))
    assert taken
    for step, after in taken:
        assert step != SLOT_CACHE and (step != PLAIN_GRAPHS or after.framework == STATIC)
        assert shrinking.longest_prefill(after) <= shrinking.longest_prefill(before)
        assert after.slots <= before.slots and after.num_blocks <= before.num_blocks
        assert after.max_len == before.max_len and after != before
        before = after
    assert (before.slots, shrinking.longest_prefill(before)) == (1, 128)


def test_a_scoring_graph_gets_no_step_that_leaves_it_as_large(descend):
    spec = next(each for each in SPECS.values() if each.framework == STATIC)
    taken, _ = descend(spec, Failure("compile", "It failed.", TOO_LARGE[-1], graph="score"))
    assert {(after.slots, shrinking.longest_prefill(after)) for _, after in taken} == {
        (spec.slots, shrinking.longest_prefill(spec))
    }


@pytest.mark.parametrize("max_len", [100, 300, 4096])
def test_the_ladder_knows_the_longest_static_prefill(max_len):
    spec = replace(SPECS["static"], max_len=max_len)
    assert shrinking.longest_prefill(spec) == -(-GraphShapes(spec.target).widths[-1] // 128) * 128


def test_a_large_cache_is_cut_before_the_buckets_and_a_fused_graph_before_both(descend):
    spec = replace(SPECS["nxdi paged"], tp=1, paging=replace(PAGING, num_blocks=400_000))
    assert 2 << 30 < Footprint.of(spec).cache < 4 << 30
    assert [step for step, _ in descend(spec, NO_MEMORY)[0][:2]] == [FEWER_BLOCKS, FEW_BUCKETS]
    assert descend(SPECS["nxdi fused"], NO_MEMORY)[0][0][0] == SEPARATE_DRAFT


def test_what_the_user_set_stays(descend, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1")
    spec = replace(SPECS["nxdi paged"], prefill_buckets=[512], decode_buckets=[4096])
    given = {"max_num_seqs": 8, "num_gpu_blocks_override": PAGING.num_blocks}
    taken, why = descend(spec, NO_MEMORY, **given)
    for name in "--max-num-seqs", "--num-gpu-blocks-override", "NEURON_TOKEN_GEN_BUCKETS":
        assert not taken and name in why
    taken, why = descend(spec, Failure("compile", "It failed.", "NCC_EBVF030"), **given)
    assert not taken and "NEURON_CONTEXT_LENGTH_BUCKETS" in why and "-O1 in NEURON_CC_FLAGS" in why


def test_a_stage_keeps_the_sizes_that_it_shares_with_the_scheduler(descend):
    spec = replace(SPECS["static paged"], stages=[1, 1], stage=1)
    taken, why = descend(spec, NO_MEMORY)
    assert [step for step, _ in taken] == [FEW_BUCKETS, *[SHORTER_PREFILL] * 2, PLAIN_GRAPHS]
    assert "--num-gpu-blocks-override 517" in why and "--max-num-seqs 4" in why


def test_static_graphs_keep_their_paged_cache_after_the_crash_that_nxdi_avoids_without(descend):
    failure = Failure("compile", "It failed.", "NCC_ITEN404")
    taken, _ = descend(SPECS["static paged"], failure)
    on_static = [spec for _, spec in taken if spec.framework == STATIC]
    assert len(on_static) == 3 and all(each.paging == PAGING for each in on_static)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('nrt_tensor_allocate status=4 message="Allocation Failure"', DEVICE_MEMORY),
        ('nrt_load_collectives status=4 message="Allocation Failure"', DEVICE_MEMORY),
        ("Could not load the model status=1 message=Unknown Failure", "NRT_FAILURE"),
        ("The PyTorch Neuron Runtime could not be initialized.", NO_RUNTIME),
        ("Could not load the model status=10 message=Unsupported", None),
        ("Failed to execute the model status=1004 message=Unknown Failure", None),
    ],
)
def test_the_runtimes_errors_are_told_apart(text, code):
    assert identify(text, LOAD_ERRORS) == code
