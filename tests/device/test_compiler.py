"""How the compiler is driven: in what order, how many at once, and in what surroundings.

These call the host directly, so that no fallback can hide a failure.
"""

import fcntl
import os
import pickle
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support import sdk
from tests.support.devices import NGRAM, make_spec
from vllm_neuron.checks.conformance import generation
from vllm_neuron.checks.conformance.checker import Checker, MismatchError
from vllm_neuron.device.spec import PLAIN_GRAPHS, Build, Lora, Part
from vllm_neuron.errors import GraphError, UnsupportedError
from vllm_neuron.frameworks.compiler import cache as compiler_cache
from vllm_neuron.frameworks.compiler import host_memory, jobs
from vllm_neuron.frameworks.local import LocalFactory
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.machine import hardware

pytestmark = pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's compiler")
FAILS = "SDK_ON_CPU_COMPILE_FAILS"
IS_NXDI = sdk.FRAMEWORK == NXDI
# Parts of the names of graphs' folders, in a build whose buckets are 128 and 256.
SMALL_PREFILL = "context_encoding_model/_tp0_bk0" if IS_NXDI else "context-seqlen128"
LARGE_PREFILL = "context_encoding_model/_tp0_bk1" if IS_NXDI else "context-seqlen256"


class Builder:
    def __init__(self, folder):
        self.folder, self.work, self.log = folder / "build", folder / "work", folder / "graphs"

    def build(self, spec):
        self.log.write_text("")
        self.folder.mkdir(exist_ok=True)
        LocalFactory().build(spec.target, str(self.folder), str(self.work))

    def fail(self, spec):
        with pytest.raises((subprocess.CalledProcessError, RuntimeError)):
            self.build(spec)

    def load(self, spec):
        return closing(
            LocalFactory().load(spec, {Part.TARGET: Build(spec.target, str(self.folder))})
        )

    def check(self, spec, model, cases=(generation.greedy_beside_sampled,)):
        with self.load(spec) as device:
            for case in cases:
                case(Checker(device, spec, model.hf))

    def graphs(self):
        """Those that the last build started, in order."""
        return [line.rpartition(" ")[0] for line in self.log.read_text().splitlines()]

    def peak(self):
        return max(int(line.rpartition(" ")[2]) for line in self.log.read_text().splitlines())


@pytest.fixture
def builder(tmp_path, monkeypatch):
    builder = Builder(tmp_path)
    monkeypatch.setenv("SDK_ON_CPU_GRAPH_LOG", str(builder.log))
    monkeypatch.delenv(compiler_cache.VARIABLE, raising=False)
    return builder


@pytest.fixture
def spec(llama):
    return make_spec(sdk.FRAMEWORK, llama)


@pytest.fixture(params=["library", "static"])
def any_spec(request, spec):
    if request.param == "library":
        return spec
    sdk.require_model_builder()
    return replace(spec, framework=STATIC, slots=1)


def with_workers(spec, count):
    return replace(spec, overrides={jobs.WORKER_COUNT: count})


def test_each_graph_has_an_estimate_of_the_compilers_memory(any_spec, builder, monkeypatch):
    queued, run = [], jobs.run
    monkeypatch.setattr(jobs, "run", lambda *given: queued.extend(given[0]) or run(*given))
    builder.build(any_spec)
    largest = max(queued, key=lambda job: job.memory)
    assert largest.kind.startswith(("context", "prefill"))
    assert largest.memory == host_memory.for_text(any_spec.target, 256, 256)


def test_a_small_host_runs_one_compiler_unless_told_otherwise(any_spec, builder, monkeypatch):
    monkeypatch.setenv("SDK_ON_CPU_COMPILE_SECONDS", "0.2")
    monkeypatch.setattr(hardware, "host_bytes", lambda: 3 << 30)
    builder.build(any_spec)
    assert builder.peak() == 1 and len(builder.graphs()) > 2
    builder.build(with_workers(any_spec, 2))
    assert builder.peak() == 2


@pytest.mark.parametrize("count", [0, "2", 1.5])
def test_a_bad_worker_count_is_refused(spec, builder, count):
    with pytest.raises(UnsupportedError, match="compilation_worker_count"):
        builder.build(with_workers(spec, count))


def test_a_doomed_build_stops_at_one_graph_of_each_kind(any_spec, builder, llama, monkeypatch):
    is_static = any_spec.framework == STATIC
    doomed = "prefill_" if is_static else LARGE_PREFILL
    monkeypatch.setenv(FAILS, f"{doomed}:70")
    monkeypatch.setenv("SDK_ON_CPU_COMPILE_SECONDS", "0.1")
    builder.fail(with_workers(any_spec, 8))
    assert not os.listdir(f"{builder.log}.running")
    tried = builder.graphs()
    (failed,) = (graph for graph in tried if doomed in graph)
    assert "ERROR" in Path(failed, jobs.LOG).read_text()
    assert not any(SMALL_PREFILL in graph for graph in tried)
    # Beside a prefill and a decode come the graph that applies masks, and either NxDI's priority
    # graph or the static graph for scoring.
    assert len(tried) == (2 if any_spec.framework == TNX else 4)
    if is_static:
        assert "_256/" in failed
    monkeypatch.delenv(FAILS)
    builder.build(any_spec)
    builder.check(any_spec, llama)


def test_no_compiler_starts_after_a_failure(spec, builder, monkeypatch):
    monkeypatch.setenv(FAILS, f"{SMALL_PREFILL}:70")
    builder.fail(replace(with_workers(spec, 1), prefill_buckets=[128, 160, 192]))
    assert SMALL_PREFILL in builder.graphs()[-1]
    assert sum("context" in graph for graph in builder.graphs()) == 2


def test_a_compiler_killed_among_others_runs_again_alone(any_spec, builder, llama, monkeypatch):
    monkeypatch.setenv(FAILS, "crowded")
    monkeypatch.setenv("SDK_ON_CPU_COMPILE_SECONDS", "0.2")
    builder.build(with_workers(any_spec, 2))
    assert builder.peak() == 2
    logs = list(builder.work.rglob(jobs.LOG))
    assert len(builder.graphs()) - len(logs) in (1, 2)  # Those that were killed together.
    assert all(log.with_name("graph.neff").exists() for log in logs)
    # NxD rewrites a static graph for the weights' new layout in the very job that was run again.
    builder.check(any_spec, llama, generation.CASES)


@pytest.mark.parametrize("times", [0, 2])
def test_a_graph_must_be_rewritten_once_for_the_new_layout(llama, builder, monkeypatch, times):
    """Otherwise the test above could not see a second rewrite."""
    sdk.require_model_builder()
    from vllm_neuron.frameworks.static.runtime import nxd

    library = sys.modules[nxd.ModelBuilder.__module__].hlo_utils
    rewrite = library.apply_layout_transformation
    monkeypatch.setattr(
        library, "apply_layout_transformation", lambda **job: [rewrite(**job) for _ in range(times)]
    )
    spec = replace(make_spec(STATIC, llama, max_len=64, slots=1), cpu=False)
    builder.build(spec)
    with pytest.raises(MismatchError):
        builder.check(spec, llama)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_compiler_killed_alone_ends_the_build(spec, builder, monkeypatch, workers):
    monkeypatch.setenv(FAILS, f"{LARGE_PREFILL}:-9")
    builder.fail(with_workers(spec, workers))
    assert sum(LARGE_PREFILL in graph for graph in builder.graphs()) == workers


@pytest.mark.parametrize(
    ("trait", "doomed", "plain", "words"),
    [
        ("paged", {"paged": True}, {}, "[NCC_ITEN404]"),
        (
            "sampler",
            {"sampling": "device", "fallbacks": {PLAIN_GRAPHS}},
            {"sampling": "host"},
            "[NCC_IXCG856]",
        ),
        ("kernel", {"max_len": 512, "overrides": {"attn_kernel_enabled": True}}, {}, "Inline"),
    ],
)
def test_a_failure_depends_on_the_graph(llama, builder, monkeypatch, trait, doomed, plain, words):
    framework = sdk.FRAMEWORK if trait == "sampler" else NXDI
    monkeypatch.setenv(FAILS, trait)
    builder.fail(make_spec(framework, llama, **doomed))
    assert any(words in log.read_text() for log in builder.work.rglob(jobs.LOG))
    spec = make_spec(framework, llama, **plain)
    builder.build(spec)
    builder.check(spec, llama)


def test_a_second_attempt_redoes_only_what_is_unfinished(spec, builder, monkeypatch):
    monkeypatch.setenv(FAILS, f"{SMALL_PREFILL}:-9")
    builder.fail(with_workers(spec, 1))
    *finished, failed = builder.graphs()
    cache = compiler_cache.beside(builder.work)
    (entry,) = (log.parent for log in cache.rglob("model.log"))
    (entry / "model.hlo_module.pb.lock").touch()  # As a process that was killed leaves it.
    monkeypatch.delenv(FAILS)
    builder.build(spec)
    assert failed in builder.graphs() and finished and not set(finished) & set(builder.graphs())
    assert not cache.exists() and compiler_cache.VARIABLE not in os.environ


def test_a_live_compile_keeps_its_lock(tmp_path, monkeypatch):
    monkeypatch.delenv(compiler_cache.VARIABLE, raising=False)
    cache = compiler_cache.beside(tmp_path / "work")
    lock = cache / "neuronxcc-2/MODULE_1/model.hlo_module.pb.lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    seen = []

    def second_compile():
        with compiler_cache.prepared(os, tmp_path / "work"):
            seen.append(lock.exists())

    second = threading.Thread(target=second_compile)
    with (cache / "in-use").open("w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        second.start()
        second.join(0.3)
        assert lock.exists() and not seen
    second.join()
    assert seen == [False]


def test_a_users_own_cache_is_used_and_never_emptied(spec, builder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(compiler_cache.VARIABLE, "theirs")
    lock = tmp_path / "theirs/neuronxcc-2/MODULE_1/model.hlo_module.pb.lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    monkeypatch.setenv(FAILS, f"{LARGE_PREFILL}:70")
    builder.fail(spec)
    monkeypatch.delenv(FAILS)
    builder.build(spec)
    assert lock.exists() and len(list(tmp_path.glob("theirs/*/*/model.neff"))) == 5
    assert os.environ[compiler_cache.VARIABLE] == "theirs"


def test_nothing_is_written_to_the_current_folder(spec, builder, llama, tmp_path, monkeypatch):
    current = tmp_path / "current"
    current.mkdir()
    (current / "model").symlink_to(llama.path)
    os.utime(current, (0, 0))  # Even a file that is removed again would change this time.
    monkeypatch.chdir(current)
    spec = replace(spec, model=replace(spec.model, path="model"))
    if IS_NXDI:  # Such a build reads the weights.
        spec = replace(spec, overrides={"save_sharded_checkpoint": True})
    builder.build(spec)
    assert current.stat().st_mtime == 0 and Path.cwd() == current
    builder.check(spec, llama)


def test_a_build_follows_a_failed_trace(llama, builder, monkeypatch):
    spec = make_spec(NXDI, llama, max_len=64, tp=2)
    builder.build(spec)
    from neuronx_distributed.parallel_layers import parallel_state

    # The stand-in has no version of this kernel, so its trace fails.
    with pytest.raises(NotImplementedError, match="needs the Neuron SDK"):
        builder.build(replace(spec, overrides={"mlp_kernel_enabled": True}))
    assert not parallel_state.model_parallel_is_initialized()
    builder.build(spec)
    builder.check(spec, llama)


FRESH_PROCESS = """
import pickle, sys
from vllm_neuron.frameworks.local import LocalFactory
spec = pickle.loads(bytes.fromhex(sys.argv[1]))
if spec.overrides:
    LocalFactory().quantize(spec.target, spec.overrides["quantized_checkpoints_path"])
LocalFactory().build(spec.target, sys.argv[2], sys.argv[3])
"""


def test_an_8_bit_build_needs_no_device_and_no_activated_environment(spec, builder, tmp_path):
    if IS_NXDI:
        weights = {"quantized": True, "quantized_checkpoints_path": str(tmp_path / "8-bit")}
        spec = replace(spec, max_len=64, overrides=weights)
    variables = os.environ | {"PATH": "/usr/bin:/bin", "SDK_ON_CPU_NO_DEVICE": "1"}
    variables.pop(hardware.TARGET_VARIABLE, None)
    arguments = pickle.dumps(spec).hex(), builder.folder, builder.work
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, *arguments], env=variables, check=True)
    assert builder.graphs() and any(builder.folder.iterdir())


def test_the_libraries_see_inf2_as_trn1(llama, builder, monkeypatch):
    spec = make_spec(NXDI, llama, max_len=64)
    monkeypatch.setattr(hardware, "chips", lambda: ["neuron0"])
    monkeypatch.setenv(hardware.TARGET_VARIABLE, "inf2")
    builder.build(spec)
    assert torch.jit.load(builder.folder / "model.pt")._program.target == "trn1"
    assert os.environ[hardware.TARGET_VARIABLE] == "inf2"


@pytest.mark.parametrize("changes", [{"speculation": NGRAM}, {"scoring_width": 32}])
def test_one_graph_chooses_the_layout_of_the_weights(llama, builder, changes):
    """The stand-in refuses two. The one that does is compiled first."""
    builder.build(make_spec(NXDI, llama, **changes))
    assert builder.graphs()[0].endswith("token_generation_model/_tp0_bk0")


def test_adapter_tables_keep_their_layout(llama, builder, adapters):
    spec = make_spec(NXDI, llama, max_len=64, lora=Lora(1, 8))
    builder.build(spec)
    relaid = torch.jit.load(builder.folder / "model.pt")._program.relaid
    assert not any("lora" in name for name in relaid)
    assert bool(relaid) == (sdk.NAME != "nxdi-0.5")
    with builder.load(spec) as device:
        device.set_adapter(0, adapters[0].path)


def test_a_graph_that_fails_in_the_warm_up_is_an_error(llama, builder, monkeypatch):
    spec = make_spec(NXDI, llama, max_len=64)
    builder.build(spec)
    monkeypatch.setattr("vllm_neuron.frameworks.runtime.bucket_choice.SECONDS", 0)
    monkeypatch.setenv("SDK_ON_CPU_WRONG", "raises")
    with pytest.raises(GraphError, match=r"graph decode .* status=1004"):
        builder.load(spec)
    monkeypatch.delenv("SDK_ON_CPU_WRONG")
    builder.check(spec, llama)


def test_a_nan_in_the_warm_up_is_only_logged(llama, builder, monkeypatch, log):
    spec = make_spec(NXDI, llama, max_len=64)
    builder.build(spec)
    monkeypatch.setenv("SDK_ON_CPU_WRONG", "numerical")
    with builder.load(spec):
        assert "met a NaN in the warm-up" in log.text
