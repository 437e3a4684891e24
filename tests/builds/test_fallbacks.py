"""The chain of fallbacks and the check at start, on a compiler and a device that go wrong."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from tests.support import sdk
from tests.support.devices import NGRAM, make_spec, opened
from vllm_neuron.builds import failures
from vllm_neuron.builds.known_errors import identify
from vllm_neuron.builds.loader import BuildLoader, LoadOptions
from vllm_neuron.checks import startup
from vllm_neuron.checks.conformance import exact, generation
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.spec import (
    HOST_SAMPLING,
    NO_ATTENTION_KERNEL,
    OTHER_FRAMEWORK,
    PLAIN_GRAPHS,
    SEPARATE_DRAFT,
    SLOT_CACHE,
    Speculation,
)
from vllm_neuron.engine.startup import StartError, Startup
from vllm_neuron.frameworks.nxdi.support import HOST_MASKS, MASK_GRAPHS
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.static.graph.attention.choice import DENSE_ATTENTION

pytestmark = pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's faults")


class Machine:
    """Starts Specs with one cache, and counts the graphs that each start compiles."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.set = folder, monkeypatch.setenv
        self._graphs = folder / "graphs"
        self.set("SDK_ON_CPU_GRAPH_LOG", str(self._graphs))
        self.set("VLLM_NEURON_CPU_MODE", "0")

    @property
    def compiled(self):
        return len(self._graphs.read_text().splitlines())

    @contextmanager
    def startup(self, spec, given, **places):
        self._graphs.write_text("")
        with closing(
            BuildLoader(LoadOptions(**{"cache": self.folder / "cache"} | places))
        ) as loader:
            yield Startup(loader, spec, given | {"override_neuron_config": spec.overrides})

    def serve(self, spec, model, given=None, **places):
        """The steps that the start took. Its device must equal Hugging Face."""
        with (
            self.startup(spec, given or {}, **places) as startup,
            closing(startup.open()) as device,
        ):
            checker = Checker(device, startup.spec, model.hf)
            generation.greedy_beside_sampled(checker)
            generation.drafts_and_rejections(checker)
            exact.exact_draws(checker)
        self.spec, self.capabilities = startup.spec, device.capabilities
        assert self.spec.max_len == spec.max_len
        return [each.step for each in startup.report.fallbacks]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def paged(llama):
    return make_spec(NXDI, llama, paged=True, max_len=128)


@pytest.mark.parametrize(
    ("variable", "fault", "steps"),
    [
        ("COMPILE_FAILS", "paged", [SLOT_CACHE]),
        ("COMPILE_FAILS", f"{MASK_GRAPHS}:70", [HOST_MASKS]),
        ("COMPILE_FAILS", "exact", [HOST_MASKS, PLAIN_GRAPHS]),
        # The code names the remedy, so the paged cache stays.
        ("COMPILE_FAILS", "exact,sampler", [HOST_MASKS, PLAIN_GRAPHS, HOST_SAMPLING]),
        (
            "COMPILE_FAILS",
            "nxdi",
            [HOST_MASKS, PLAIN_GRAPHS, SLOT_CACHE, HOST_SAMPLING, OTHER_FRAMEWORK],
        ),
        pytest.param("WRONG", "masks-raises", [HOST_MASKS], marks=pytest.mark.slow),
        ("WRONG", "exact", [PLAIN_GRAPHS]),
        ("WRONG", "tokens", [PLAIN_GRAPHS, HOST_SAMPLING]),
        ("WRONG", "paged-logits", [PLAIN_GRAPHS, SLOT_CACHE]),
        ("WRONG", "raises", [PLAIN_GRAPHS, SLOT_CACHE, HOST_SAMPLING, OTHER_FRAMEWORK]),
    ],
)
def test_a_start_falls_back_and_the_next_compiles_nothing(
    machine, paged, llama, log, variable, fault, steps
):
    if OTHER_FRAMEWORK in steps:
        sdk.require_model_builder()
    machine.set(f"SDK_ON_CPU_{variable}", fault)
    assert machine.serve(paged, llama) == steps and machine.compiled
    first = machine.spec
    assert first.framework == (STATIC if OTHER_FRAMEWORK in steps else NXDI)
    assert bool(first.paging) == (steps[-1] != SLOT_CACHE)
    assert (machine.capabilities.max_top_k == 0) == (steps[-1] == HOST_SAMPLING)
    has_ours = PLAIN_GRAPHS not in steps or OTHER_FRAMEWORK in steps
    assert machine.capabilities.has_exact_sampler == has_ours
    assert machine.capabilities.applies_masks == (has_ours and steps != [HOST_MASKS])
    assert ("The host samples" in log.text) == (HOST_SAMPLING in steps)
    assert machine.serve(paged, llama, may_compile=False) == steps
    assert (machine.compiled, machine.spec) == (0, first)


def test_static_graphs_fall_back_to_sampling_on_the_host(machine, llama):
    sdk.require_model_builder()
    machine.set("SDK_ON_CPU_COMPILE_FAILS", "exact")
    spec = make_spec(STATIC, llama, max_len=64, cpu=False, speculation=NGRAM)
    # The error is unknown, so dense attention is tried first, and undone when it cures nothing.
    assert machine.serve(spec, llama) == [DENSE_ATTENTION, PLAIN_GRAPHS]
    assert machine.spec == spec.after(PLAIN_GRAPHS)
    assert not (machine.capabilities.has_exact_sampler or machine.capabilities.keeps_last_tokens)


def test_wrong_masks_are_left_to_the_host_without_another_build(machine, llama, log):
    machine.set("SDK_ON_CPU_WRONG", "masks")
    assert machine.serve(make_spec(NXDI, llama, max_len=64), llama) == []
    assert machine.capabilities.has_exact_sampler and not machine.capabilities.applies_masks
    assert "The graph that applies masks is wrong" in log.text


def test_a_doubted_sampler_is_switched_off_where_nothing_may_be_compiled(machine, paged, llama):
    assert machine.serve(paged, llama) == []
    machine.set("SDK_ON_CPU_WRONG", "greedy")
    assert machine.serve(paged, llama, may_compile=False) == [HOST_SAMPLING]


def test_all_three_crashes_reach_another_machine_through_the_shared_cache(machine, models):
    model = models.get("llama", max_position_embeddings=4096)
    spec = make_spec(NXDI, model, paged=True, max_len=4096, slots=2, decode_buckets=[4096])
    shared = (machine.folder / "shared").as_uri()
    machine.set("SDK_ON_CPU_COMPILE_FAILS", "paged,kernel,exact,sampler")
    with machine.startup(spec, {}, shared=shared) as startup:
        startup.compile()
    steps = [each.step for each in startup.report.fallbacks]
    assert {*steps} == {HOST_MASKS, PLAIN_GRAPHS, SLOT_CACHE, NO_ATTENTION_KERNEL, HOST_SAMPLING}
    assert machine.compiled <= 5 * 2 + 7  # Each doomed build costs a graph of each kind at most.
    elsewhere = machine.folder / "elsewhere"
    assert machine.serve(spec, model, cache=elsewhere, shared=shared, may_compile=False) == steps
    assert machine.serve(spec, model, cache=elsewhere, may_compile=False) == steps
    store = BuildLoader(LoadOptions(elsewhere)).store
    told = failures.fallbacks_for(store, startup.report.builds[0].rpartition("/")[2])
    assert told == startup.report.fallbacks and "NCC_ITEN404" in " ".join(map(str, told))


def test_a_named_folder_gets_the_build_that_worked_and_serves_alone(machine, llama):
    spec, named = make_spec(NXDI, llama, max_len=64), machine.folder / "named"
    machine.set("SDK_ON_CPU_COMPILE_FAILS", "exact,sampler")
    steps = [HOST_MASKS, PLAIN_GRAPHS, HOST_SAMPLING]
    assert machine.serve(spec, llama, artifacts=named) == steps
    empty = machine.folder / "empty"
    assert machine.serve(spec, llama, artifacts=named, cache=empty) == steps
    assert machine.compiled == 0
    machine.set("SDK_ON_CPU_WRONG", "logits")
    with pytest.raises(StartError, match=r"disagree by.*NEURON_COMPILED_ARTIFACTS"):
        machine.serve(spec, llama, artifacts=named)


def test_a_draft_model_gives_up_its_sampler_too(machine, llama):
    draft = Speculation("draft_model", 3, llama.perturbed("near", 0.01).checkpoint, fused=True)
    spec = make_spec(sdk.FRAMEWORK, llama, max_len=64, speculation=draft, fallbacks={PLAIN_GRAPHS})
    machine.set("SDK_ON_CPU_COMPILE_FAILS", "sampler")
    assert machine.serve(spec, llama) == [HOST_SAMPLING]
    assert machine.capabilities.has_draft_model and not machine.capabilities.has_fused_speculation


def test_a_fused_graph_that_does_not_compile_is_given_up_first(machine, llama):
    draft = Speculation("draft_model", 3, llama.perturbed("near", 0.01).checkpoint, fused=True)
    spec = make_spec(sdk.FRAMEWORK, llama, max_len=64, speculation=draft)
    machine.set(
        "SDK_ON_CPU_COMPILE_FAILS", "fused-:70" if sdk.FRAMEWORK == TNX else "fused_spec:70"
    )
    assert machine.serve(spec, llama) == [SEPARATE_DRAFT]


@pytest.mark.parametrize(
    ("faults", "given", "changes", "named"),
    [
        (
            {"COMPILE_FAILS": "paged"},
            {"enable_prefix_caching": True},
            {},
            "--enable-prefix-caching",
        ),
        ({"COMPILE_FAILS": "paged"}, {"block_size": 16}, {}, "--block-size"),
        ({"COMPILE_FAILS": "paged"}, {"max_num_batched_tokens": 64}, {}, "--max-num-batched"),
        (
            {"COMPILE_FAILS": "exact,sampler"},
            {},
            {"sampling": "device"},
            "VLLM_NEURON_SAMPLING=device",
        ),
        ({"WRONG": "tokens"}, {}, {"sampling": "device"}, "VLLM_NEURON_SAMPLING=device"),
        (
            {"COMPILE_FAILS": "nxdi"},
            {},
            {"overrides": {"fused_qkv": True}},
            "fused_qkv in override",
        ),
        ({"COMPILE_FAILS": "token_generation:-9"}, {}, {}, "Add swap"),
    ],
)
def test_the_error_names_what_stands_in_the_way(
    machine, paged, llama, faults, given, changes, named
):
    for name, fault in faults.items():
        machine.set(f"SDK_ON_CPU_{name}", fault)
    with pytest.raises(StartError, match=named):
        machine.serve(replace(paged, **changes), llama, given)
    entries = BuildLoader(LoadOptions(machine.folder / "cache")).store.entries().values()
    assert all(each.kind != failures.KIND for each in entries)  # Nothing worked in its place.


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("logits", "prefill and decode disagree"), ("slot", "two slots"), ("nan", "not finite")],
)
def test_wrong_logits_never_serve(machine, llama, fault, cause):
    machine.set("VLLM_NEURON_FRAMEWORK", NXDI)
    machine.set("SDK_ON_CPU_WRONG", fault)
    with pytest.raises(StartError, match=f"{cause}.*VLLM_NEURON_FRAMEWORK"):
        machine.serve(make_spec(NXDI, llama, max_len=64), llama)


@pytest.mark.parametrize(
    ("fault", "steps"), [("paged", [SLOT_CACHE]), ("exact", [HOST_MASKS, PLAIN_GRAPHS])]
)
def test_a_remembered_failure_can_be_tried_again(machine, paged, llama, fault, steps):
    machine.set("SDK_ON_CPU_COMPILE_FAILS", fault)
    assert machine.serve(paged, llama) == steps
    machine.set("VLLM_NEURON_FALLBACKS", "0")
    with pytest.raises(StartError, match="VLLM_NEURON_FALLBACKS=0"):
        machine.serve(paged, llama)
    machine.set("SDK_ON_CPU_COMPILE_FAILS", "")
    assert machine.serve(paged, llama) == []
    machine.set("VLLM_NEURON_FALLBACKS", "1")
    assert machine.serve(paged, llama) == [] and machine.capabilities.has_exact_sampler


def test_deleting_a_failure_brings_the_default_graphs_back(machine, llama):
    spec = make_spec(NXDI, llama, max_len=64)
    machine.set("SDK_ON_CPU_WRONG", "exact")
    assert machine.serve(spec, llama) == [PLAIN_GRAPHS]
    machine.set("SDK_ON_CPU_WRONG", "")
    store = BuildLoader(LoadOptions(machine.folder / "cache")).store
    for folder, entry in store.entries().items():
        if "plain_graphs" not in entry.fields:  # Only the fallback's build stays.
            assert store.remove(folder)
    assert machine.serve(spec, llama) == [] and machine.capabilities.has_exact_sampler


@pytest.mark.parametrize("framework", [sdk.FRAMEWORK, STATIC])
@pytest.mark.parametrize(
    "changes",
    [{"dtype": "bfloat16"}, {"dtype": "float16", "slots": 1}, {"dtype": "bfloat16", "max_len": 3}],
    ids=str,
)
def test_a_sound_model_passes_the_check(machine, models, framework, changes):
    model = models.get("mixtral", num_local_experts=4)  # Rounding can change its experts.
    spec = make_spec(framework, model, **{"max_len": 64} | changes)
    with machine.startup(spec, {}) as startup, closing(startup.open()):
        check = startup.report.check
    assert not startup.report.fallbacks
    assert all(each < check.tolerance / 2 for each in check.differences.values())


@pytest.mark.parametrize(
    ("output", "code"),
    [
        ("[NCC_ITEN404] Internal tensorizer error: SimplifyNeuronTensor", "NCC_ITEN404"),
        ("[INTERNAL_ERROR] [NCC_IXCG856] MATCH_REPLACE8 Instruction expects", "NCC_IXCG856"),
        ("[F137] neuronx-cc was forcibly killed", "F137"),
        ("ERROR [job.WalrusDriver.0]: Backend exited with code -6\n[F134] terminated", "F134"),
        ("[NCC_XXXX999] nobody knows", None),
    ],
)
def test_errors_are_told_apart(output, code):
    assert identify(output) == code


def test_an_unknown_error_stays_local_if_nothing_else_compiled(machine, paged, llama):
    shared, paged = machine.folder / "shared", paged.after(PLAIN_GRAPHS)
    machine.serve(replace(paged, paging=None), llama)
    machine.set("SDK_ON_CPU_COMPILE_FAILS", "context_encoding:70")
    assert machine.serve(paged, llama, shared=shared.as_uri()) == [SLOT_CACHE]
    assert machine.serve(paged, llama, may_compile=False) == [SLOT_CACHE]
    with closing(BuildLoader(LoadOptions(machine.folder / "elsewhere", shared.as_uri()))) as loader:
        assert failures.recall(loader.store, loader.failure_key(paged)) is None


def test_a_child_that_is_killed_once_during_the_check_costs_no_fallback(machine, llama):
    spec, switch = make_spec(sdk.FRAMEWORK, llama, max_len=64), machine.folder / "dies"
    machine.set("SDK_ON_CPU_DIES_AT", str(switch))
    with opened(spec, python=sdk.child_python()) as device:
        switch.write_text("graph")
        assert startup.check(device, spec).logits_fault is None
    assert not switch.exists()
