"""When the plugin claims vLLM, and which vLLM releases it takes."""

import subprocess
import sys

import pytest

import vllm_neuron
from vllm_neuron.compat.releases import TESTED, verdict
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import interpreter

PLATFORM = "vllm_neuron.platform.NeuronPlatform"


@pytest.fixture
def plain_machine(monkeypatch):
    monkeypatch.delenv("VLLM_NEURON_CPU_MODE")
    monkeypatch.delenv(vllm_neuron._CLAIMED, raising=False)
    monkeypatch.setattr(vllm_neuron.glob, "glob", lambda pattern: [])


@pytest.mark.parametrize(
    ("name", "value", "claims"),
    [
        ("VLLM_NEURON_CPU_MODE", "1", True),
        ("VLLM_NEURON_CPU_MODE", "0", False),
        ("VLLM_NEURON_FRAMEWORK", "torch-neuronx", True),
        ("VLLM_NEURON_FRAMEWORK", "", False),
        ("VLLM_NEURON_PYTHON", "/opt/sdk/bin/python", True),
        ("NEURON_CC_FLAGS", "-O1", False),
    ],
)
def test_variables(plain_machine, monkeypatch, name, value, claims):
    monkeypatch.setenv(name, value)
    assert vllm_neuron.register() == (PLATFORM if claims else None)


def test_a_device_file(plain_machine, monkeypatch):
    monkeypatch.setattr(vllm_neuron.glob, "glob", lambda pattern: [pattern.replace("*", "0")])
    assert vllm_neuron.register() == PLATFORM


def test_an_sdk_inside_the_environment_is_used_unless_a_variable_says_otherwise(
    plain_machine, monkeypatch, tmp_path
):
    monkeypatch.setattr(interpreter, "SDK_FOLDER", str(link := tmp_path / "neuron-sdk"))
    assert (vllm_neuron.register(), interpreter.chosen()) == (None, None)
    link.symlink_to(tmp_path / "sdk")
    with pytest.raises(UnsupportedError, match=r"no longer a program\. Run install\.sh again"):
        interpreter.chosen()
    (python := tmp_path / "sdk/bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    assert (vllm_neuron.register(), interpreter.chosen()) == (PLATFORM, str(python))
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "1")
    assert interpreter.chosen() is None
    monkeypatch.setenv("VLLM_NEURON_PYTHON", sys.executable)
    assert interpreter.chosen() == sys.executable


def test_the_entry_point_imports_nothing_heavy():
    code = "import sys, vllm_neuron as v; v.register(); print({'torch', 'vllm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("version", [*TESTED, "0.16.0+cpu"])
def test_tested_releases_are_silent(version):
    assert verdict(version) is None


@pytest.mark.parametrize("version", ["0.14.1", "0.36.0rc1", "1.0.0"])
def test_untried_releases_warn(version):
    assert version in verdict(version)


@pytest.mark.parametrize("version", ["0.8.5", "0.9.1", "0.10.2", "0.12.0"])
def test_other_releases_are_refused(version):
    with pytest.raises(RuntimeError, match=rf"{version}\. It supports 0\.9\.2, 0\.13\.0"):
        verdict(version)
