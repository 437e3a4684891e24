"""What `vllm serve` prints when it refuses to start, whichever process finds the cause."""

import shutil
from pathlib import Path

import pytest

from tests.support.server import START_SECONDS, launched
from vllm_neuron.compat import versions

SMALL = "--max-model-len", "64", "--max-num-seqs", "2"
slow = pytest.mark.slow
needs_pipelines = pytest.mark.skipif(versions.RELEASE < (0, 16), reason="it has no pipelines")


def failed_start(model, where, folder, *flags, env=None):
    with launched(model, where, folder, *flags, env=env) as server:
        assert server.process.wait(START_SECONDS) == 1, server.log[-6000:]
        return server.log


def reasons_in(log):
    """The items of the message, which must be the end of a log without a traceback."""
    assert "Traceback" not in log and log.count("vLLM cannot start on Neuron") == 1, log[-8000:]
    _, *lines = log.partition("vLLM cannot start on Neuron")[2].splitlines()
    assert all(line.startswith("  - ") for line in lines), log[-3000:]
    return [line.removeprefix("  - ") for line in lines]


@pytest.fixture
def weightless(llama, tmp_path):
    skipped = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(llama.path, tmp_path / "model", ignore=skipped)


@slow
def test_flags_and_sizes_are_refused_together_as_typed(llama, tmp_path):
    flags = "--cpu_offload_gb=4", "-q", "bitsandbytes", "--enable-expert-parallel", "-tp", "2"
    *typed, cores = reasons_in(failed_start(llama.path, "cpu", tmp_path, *flags))
    assert {each.partition(" is not supported on Neuron. ")[0] for each in typed} == {
        "--cpu_offload_gb=4",
        "-q bitsandbytes",
    }
    assert "CPU mode has no NeuronCores" in cores


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], id="engine"),
        pytest.param(["-pp", "2"], id="stages", marks=[slow, needs_pipelines]),
        pytest.param(["-dp", "2"], id="replicas", marks=[slow, needs_pipelines]),
    ],
)
def test_a_refusal_in_another_process_is_printed_once_and_last(weightless, tmp_path, flags):
    (reason,) = reasons_in(failed_start(weightless, "cpu", tmp_path, *SMALL, *flags))
    assert str(weightless) in reason and "weights" in reason


@slow
def test_a_refusal_in_the_child_is_printed_last(llama, tmp_path):
    env = {"SDK_ON_CPU_COMPILE_FAILS": "paged", "VLLM_NEURON_FALLBACKS": "0"}
    env["VLLM_CACHE_ROOT"] = str(tmp_path / "cache")
    log = failed_start(llama.path, "child", tmp_path, *SMALL, "--enable-prefix-caching", env=env)
    assert "VLLM_NEURON_FALLBACKS=0 rules out" in log.partition("vLLM cannot start on Neuron")[2]
    assert "initialization failed" not in log and "failed to start" not in log


@slow
def test_a_bug_keeps_its_traceback(llama, tmp_path):
    engine = "v0" if versions.IS_V0 else "v1"
    Path(tmp_path, "faulty.py").write_text(
        f"from vllm_neuron.{engine}.worker import NeuronWorker\n"
        "class Worker(NeuronWorker):\n"
        "    def load_model(self):\n"
        "        return int('a bug')\n"
    )
    flags, env = ("--worker-cls", "faulty.Worker"), {"PYTHONPATH": str(tmp_path)}
    log = failed_start(llama.path, "cpu", tmp_path, *SMALL, *flags, env=env)
    assert 'faulty.py", line 4, in load_model' in log
    assert "vLLM cannot start on Neuron" not in log
