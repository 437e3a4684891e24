"""A Device under an interpreter that has only the SDK."""

import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import replace

import psutil
import pytest

from tests.support import sdk
from tests.support.devices import opened
from tests.support.models import prompt
from tests.support.server import assert_gone
from vllm_neuron.checks.conformance import generation
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DeviceLostError, UnsupportedError
from vllm_neuron.frameworks import installed
from vllm_neuron.settings.framework import candidates

ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE["original_max_position_embeddings"] = 16


@pytest.fixture(scope="module")
def model(models):
    return models.get("llama", rope_theta=5e5, rope_scaling=dict(ROPE))


@pytest.fixture(scope="module")
def spec(model):
    """With its RoPE settings as transformers 5 writes them."""
    config = {key: value for key, value in model.checkpoint.config.items() if "rope" not in key}
    config["rope_parameters"] = ROPE | {"rope_theta": 5e5}
    return Spec(sdk.FRAMEWORK, replace(model.checkpoint, config=config), "float32", 64, 3)


@pytest.fixture(scope="module")
def device(spec):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", sysconfig.get_path("purelib"))
        with opened(spec, python=sdk.child_python(), step_timeout=60) as remote:
            yield remote


def child():
    return max(
        (each for each in psutil.Process().children() if "ipc.child" in " ".join(each.cmdline())),
        key=psutil.Process.create_time,
    )


def first_token(device):
    (result,) = device.submit([Row(0, 0, prompt(9), Outputs.LOGITS)])()
    return [int(result.logits.argmax())]


def test_it_conforms(device, spec, model):
    checker = Checker(device, spec, model.hf)
    for case in generation.CASES:
        case(checker)
    assert checker.compared > 50


@pytest.mark.skipif(sdk.IS_REAL, reason="the child is this interpreter")
def test_nothing_of_ours_leaks_in_and_nothing_has_a_name(device):
    mapped = [each.path for each in child().memory_maps()]
    assert any("libtorch" in path for path in mapped)
    assert [path for path in mapped if path.startswith((sys.prefix + "/", "/dev/shm"))] == []
    assert [each for each in child().net_connections("all") if each.laddr or each.raddr] == []
    for package in "vllm", "vllm_neuron":
        assert subprocess.run([sdk.child_python(), "-I", "-c", f"import {package}"]).returncode


def test_only_the_rows_that_need_logits_get_them(device):
    wants = Outputs.NOTHING, Outputs.LOGITS, Outputs.NOTHING
    results = device.submit([Row(slot, 0, prompt(3 + slot), wants[slot]) for slot in range(3)])()
    assert [each.logits is not None for each in results] == [False, True, False]


def test_a_hang_and_an_error_are_logged_and_each_restarts_it(device, model, log, monkeypatch):
    monkeypatch.setattr(device, "_step_timeout", 1)
    hung = child()
    hung.send_signal(signal.SIGSTOP)
    with pytest.raises(DeviceLostError, match="no answer in 1 s"):
        first_token(device)
    assert_gone([hung])
    monkeypatch.setattr(device, "_step_timeout", 60)
    assert first_token(device) == model.greedy(prompt(9), 1)
    with pytest.raises(DeviceLostError, match="exited with 1"):
        device.submit([Row(99, 0, [1], Outputs.LOGITS)])()
    errors = [each.message for each in log.records if each.levelname == "ERROR"]
    assert "Traceback (most recent call last):" in errors and "IndexError" in errors[-1]


def test_a_profile_does_not_hide_the_loss_of_the_cache(device, model):
    first_token(device)
    child().kill()
    device.profile(None)
    with pytest.raises(DeviceLostError, match="died of SIGKILL"):
        first_token(device)
    assert first_token(device) == model.greedy(prompt(9), 1)


def test_a_child_that_cannot_even_run_dies_with_its_parent():
    script = """if True:
        import sys, time
        from vllm_neuron.ipc.process import Child
        child = Child(sys.executable)
        try:
            child.ask(60, "set_adapter_of_nothing")
        except RuntimeError:
            print(flush=True)
        time.sleep(60)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (busy,) = psutil.Process(parent.pid).children()
        busy.suspend()
        parent.kill()
    assert_gone([busy], 10)


def test_the_handshake_reports_the_childs_versions(monkeypatch):
    monkeypatch.setenv("VLLM_NEURON_PYTHON", sdk.child_python())
    survey = installed.current()
    assert sdk.FRAMEWORK in survey.frameworks
    assert survey.versions["transformers"].startswith("4.") and "torch 2." in str(survey)


def test_a_wrong_interpreter_is_an_early_error(monkeypatch, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")
    for python, message in {
        tmp_path / "nowhere": "not a program",
        shutil.which("false"): "cannot run a Neuron framework",
        tmp_path / "bare/bin/python": r"torch is not installed under .*bare.*Python 3",
    }.items():
        monkeypatch.setenv("VLLM_NEURON_PYTHON", str(python))
        with pytest.raises(UnsupportedError, match=message):
            candidates()
