"""What `doctor` and a start say of each mix of packages, driver and runtime."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from vllm_neuron.cli import doctor
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.registry import FRAMEWORKS, NXD, NXDI, STATIC, TNX
from vllm_neuron.machine import hardware, runtime_library, sdks
from vllm_neuron.settings import chip, framework, resolve

BASE = {"torch": "2.9.1", "transformers": "4.57.6"}
SDK_228 = BASE | {NXDI: "0.8.16251", "neuronx-cc": "2.23.6484.0+3b612583", "nki": "0.2.0"}
SDK_230 = BASE | {NXDI: "0.10.17970", "neuronx-cc": "2.25.3371.0", "nki": "0.4.0"}
SDK_231 = BASE | {NXD: "0.19.28492", "neuronx-cc": "2.26.6360.0", "nki": "0.5.0"}
SDK_232 = BASE | {"libtorch-neuronx-lite": "2.11.0.1.0.1284", "neuronx-cc": "2.27.5334.0"}
NATIVE = SDK_231 | {"torch-neuronx": "2.13.0"}
RUNTIME = """
int nrt_get_version(unsigned long *version, unsigned long size) {
    version[0] = 2, version[1] = MINOR, version[2] = 51;
    return size < 224;
}
"""


@pytest.fixture(scope="module")
def runtimes(tmp_path_factory):
    """A folder for each release, with a library that can only report its version."""
    if not shutil.which("cc"):
        pytest.skip("it builds small libraries")
    root = tmp_path_factory.mktemp("runtimes")
    for minor in 27, 30, 32, 33, 34:
        (folder := root / str(minor)).mkdir()
        build = ["cc", "-shared", "-xc", f"-DMINOR={minor}", "-o", folder / "libnrt.so.1", "-"]
        subprocess.run(build, input=RUNTIME, text=True, check=True)
    (root / "damaged").mkdir()
    (root / "damaged/libnrt.so.1").write_text("damaged")
    return root


@pytest.fixture
def host(monkeypatch, tmp_path, runtimes):
    """Sets up a host with one chip, and returns by subject what doctor is not content with."""
    (tmp_path / "neuron0").touch()
    monkeypatch.setattr(hardware, "DEV", tmp_path)
    monkeypatch.setattr(hardware, "DRIVER", tmp_path / "version")
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")
    monkeypatch.delenv("VLLM_NEURON_FRAMEWORK", raising=False)
    monkeypatch.setattr(doctor, "_plugins", list)  # It is slow, and has tests of its own.

    def make(versions, driver="2.26.5.0", runtime=30):
        hardware.DRIVER.write_text(f"{driver}\n")
        monkeypatch.setattr(runtime_library, "FOLDER", runtimes / str(runtime))
        present = [name for name, entry in FRAMEWORKS.items() if entry.distribution in versions]
        survey = installed.InstalledPackages("3.12", present, versions)
        monkeypatch.setattr(installed, "current", lambda: survey)
        findings = doctor.examine().data["findings"]
        return {each["subject"]: each for each in findings if each["status"] != "ok"}

    return make


def start_worker():
    config = SimpleNamespace(additional_config={}, parallel_config=None)
    chip.take_cores(config, SimpleNamespace(tp=2, cpu=False))


def test_the_tested_sdk_passes(host):
    assert host(SDK_228) == {}
    start_worker()


def test_parts_of_different_sdks(host):
    assert host(BASE | {NXDI: "0.5.9230", "neuronx-cc": "2.20.9961.0"}, runtime=27) == {}
    nki = host(SDK_228 | {"nki": "0.3.0"})["nki"]
    assert nki["status"] == "problem" and ": ./install.sh FOLDER" in nki["remedy"]
    newer = host(SDK_228 | {"neuronx-cc": "2.24.5133.0", "nki": "0.3.0"})
    assert "different SDKs" in newer["compiler"]["detail"] and "Inf2" in newer["nki"]["detail"]
    for runtime, words in (27, "2.27.51 is older"), (33, "asynchronous"), ("damaged", "loaded"):
        found = host(SDK_228, runtime=runtime)["runtime"]
        assert words in found["detail"] and "2.30.51" in found["remedy"]


@pytest.mark.parametrize(
    ("driver", "runtime", "advised"),
    [("2.29.0.0", 30, "2.33.10"), ("2.30.2.0", 30, "2.34.10"), ("2.26.5.0", 32, "2.30.51")],
)
def test_a_runtime_that_cannot_start_on_the_driver(host, driver, runtime, advised):
    found = host(SDK_228, driver, runtime)["runtime"]
    assert found["status"] == "problem" and f"runtime-lib {advised}" in found["remedy"]
    with pytest.raises(UnsupportedError, match=f"refuses.*runtime-lib {advised}"):
        start_worker()


def test_no_remedy_names_a_runtime_or_an_sdk_that_the_driver_refuses(host):
    drivers = "2.19.64.0", "2.26.5.0", "2.28.0.0", "2.29.0.0", "2.30.2.0", "2.40.0.0"
    packages = BASE, SDK_228, SDK_230, SDK_231, SDK_232, NATIVE
    advised = set()
    for versions, driver, runtime in itertools.product(packages, drivers, (30, 34, "damaged")):
        text = " ".join(each["remedy"] for each in host(versions, driver, runtime).values())
        text = text.replace(": ./install.sh", ": SDK=2.28 ./install.sh")  # That is its default.
        advised |= {(driver, each) for each in re.findall(r"(?:runtime-lib |SDK=)(2\.\d+)", text)}
        assert driver < "2.29" or not re.search(r"runtime-lib 2\.(2|3[0-2])|SDK=2\.2", text)
        assert driver > "2.27" or "runtime-lib 2.32" not in text
    assert advised >= {("2.26.5.0", "2.30"), ("2.26.5.0", "2.28"), ("2.30.2.0", "2.31")}


@pytest.mark.parametrize(
    ("versions", "named"), [(SDK_232, "libtorch-neuronx-lite 2.11"), (NATIVE, "torch-neuronx 2.13")]
)
def test_the_current_machine_image(host, versions, named):
    found = host(versions, "2.30.2.0", 34)
    assert [name for name, each in found.items() if each["status"] == "problem"] == ["SDK"]
    with pytest.raises(UnsupportedError, match="No Neuron framework is installed") as refusal:
        framework.candidates()
    for text in str(refusal.value), f"{found['SDK']['detail']} {found['SDK']['remedy']}":
        for words in named, "Deep Learning AMI", "dkms 2.26", "new virtual env", "SDK=2.31 ./":
            assert words in text


def test_the_survey_finds_the_current_images_library(monkeypatch, tmp_path):
    (folder := tmp_path / "libtorch_neuronx_lite-2.11.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: libtorch_neuronx_lite\nVersion: 2.11.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert installed.here().versions["libtorch-neuronx-lite"] == "2.11.0"


@pytest.mark.parametrize("runtime", [33, 34])
def test_following_the_remedy_on_a_current_driver_leaves_no_problem(host, runtime):
    found = host(SDK_231, "2.30.2.0", runtime)
    assert {each["status"] for each in found.values()} == {"warning"}
    assert "has not been tested" in found["SDK"]["detail"]
    assert framework.candidates() == [STATIC]
    start_worker()


def test_a_start_and_doctor_refuse_to_drop_the_execution_barrier(host, monkeypatch):
    monkeypatch.setenv("NEURON_RT_DISABLE_EXECUTION_BARRIER", "1")
    assert "wrong tokens" in host(SDK_228)["settings"]["detail"]
    with pytest.raises(UnsupportedError, match="EXECUTION_BARRIER is set"):
        resolve.prepare({})


def test_the_remedy_for_transformers_neuronx_names_its_sdk(host, monkeypatch):
    host(BASE)
    monkeypatch.setenv("VLLM_NEURON_FRAMEWORK", TNX)
    with pytest.raises(UnsupportedError, match=f"SDK={FRAMEWORKS[TNX].sdk} VLLM=0.9.2 ./install"):
        framework.candidates()


@pytest.mark.parametrize(
    ("extra", "sdk"),
    [("nxdi", "2.28"), ("tnx", "2.25"), ("torch-neuronx", "2.28"), ("torch-neuronx", "2.31")],
)
def test_each_sdks_file_pins_what_its_extra_needs(extra, sdk):
    root = Path(__file__).parents[2]
    lines = (root / f"requirements/sdk-{sdk}.txt").read_text().splitlines()
    pins = dict(line.removesuffix(".*").split("==") for line in lines if line[0] != "#")
    project = pytest.importorskip("tomllib").loads((root / "pyproject.toml").read_text())["project"]
    for each in map(Requirement, project["optional-dependencies"][extra]):
        assert pins[each.name] in each.specifier
    (release,) = (each for each in sdks.SDKS if each.name == sdk)
    assert pins["neuronx-cc"].startswith(sdks.dotted(release.compiler))
    assert "libneuronxla" in pins
