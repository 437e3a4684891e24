"""A wheel and a git URL, installed outside the checkout, give the whole working package."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import sdk
from tests.support.models import prompt
from tests.support.server import serve
from vllm_neuron import __version__
from vllm_neuron.frameworks.registry import NXDI

pytestmark = pytest.mark.skipif(sdk.VLLM != "0.16.0", reason="one vLLM release is enough")

CHECKOUT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
DESCRIBE = """
import importlib.metadata, json, vllm_neuron
package = importlib.metadata.distribution("vllm-neuron")
print(json.dumps({
    "module": vllm_neuron.__file__,
    "metadata": str(package.locate_file("")),
    "entry_points": {each.group: callable(each.load()) for each in package.entry_points},
}))
"""


def run(*command, cwd):
    # Under a git hook, GIT_DIR and its kin would point these commands at the checkout.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(root):
    return {
        str(file.relative_to(root)): file.read_bytes()
        for file in (root / "vllm_neuron").rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }


class Install:
    """An environment that holds the package alone, and borrows vLLM from this one."""

    def __init__(self, folder, requirement):
        self.folder = folder
        self.python = folder / "bin" / "python"
        run(*UV, "venv", "--python", sys.executable, folder, cwd=folder)
        run(*UV, "pip", "install", "--no-deps", "--python", self.python, requirement, cwd=folder)
        (self.packages,) = folder.glob("lib/python*/site-packages")
        # Python reads no .pth file in a folder added this way, so the editable install is off.
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        script = Path(sys.executable).with_name("vllm")
        launcher = self.python.with_name("vllm")
        launcher.write_text(f'#!/bin/sh\nexec "{self.python}" "{script}" "$@"\n')
        launcher.chmod(0o755)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the checkout as it is now: with uncommitted edits, without old builds."""
    folder = tmp_path_factory.mktemp("source")
    run(*GIT, "init", cwd=folder)
    run(*GIT, f"--work-tree={CHECKOUT}", "add", "--all", cwd=folder)
    run(*GIT, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=folder)
    run(*GIT, "checkout-index", "--all", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel_file(source, tmp_path_factory):
    built = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--python", sys.executable, "--out-dir", built, cwd=source)
    (file,) = built.glob("*.whl")
    return file


@pytest.fixture(scope="module")
def wheel(wheel_file, tmp_path_factory):
    return Install(tmp_path_factory.mktemp("wheel"), wheel_file)


@pytest.fixture(scope="module")
def git(source, tmp_path_factory):
    return Install(tmp_path_factory.mktemp("git"), f"git+{source.as_uri()}")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_holds_every_file_and_entry_point(origin, source, request):
    install = request.getfixturevalue(origin)
    files = package_files(install.packages)
    assert files == package_files(source)
    assert files.keys() == package_files(CHECKOUT).keys()
    assert "vllm_neuron/py.typed" in files
    assert json.loads(run(install.python, "-c", DESCRIBE, cwd=install.folder)) == {
        "module": str(install.packages / "vllm_neuron" / "__init__.py"),
        "metadata": str(install.packages),
        "entry_points": dict.fromkeys(
            ("console_scripts", "vllm.platform_plugins", "vllm.general_plugins"), True
        ),
    }


def test_git_installs_what_the_wheel_does(wheel, git):
    assert package_files(git.packages) == package_files(wheel.packages)
    for name in "METADATA", "entry_points.txt":
        (first,), (second,) = (each.packages.glob(f"*.dist-info/{name}") for each in (git, wheel))
        assert first.read_text() == second.read_text()


@pytest.mark.slow
def test_the_wheel_serves(wheel, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(wheel.python))  # serve() runs the vllm beside it.
    flags = "--served-model-name", "m", "--dtype", "float32", "--max-model-len", "128"
    with serve(llama.path, "cpu", tmp_path, *flags, env={"PYTHONDONTWRITEBYTECODE": ""}) as server:
        for tokens in prompt(1), prompt(37):
            assert server.complete(tokens, 8) == llama.greedy(tokens, 8)
    # Python leaves bytecode beside what it imports, so it was this copy's worker that ran.
    assert list(wheel.packages.glob("vllm_neuron/v1/__pycache__/worker.*.pyc"))


def install(*words, script=CHECKOUT / "install.sh", **variables):
    variables = os.environ | {"PYTHON": sys.executable, "UV_COMPILE_BYTECODE": "0"} | variables
    return subprocess.run([script, *words], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"VLLM": "0.11.0"}, "no requirements/vllm-0.11.0.txt"),
        ({"SDK": "2.32"}, "no requirements/sdk-2.32.txt"),
        ({"PYTHON": "echo"}, "need Python 3.11 or 3.12"),
    ],
)
def test_the_installer_refuses_before_it_makes_anything(tmp_path, variables, message):
    done = install(tmp_path / "new", SDK_INDEX=tmp_path.as_uri(), **variables)
    assert done.returncode == 2 and message in done.stderr
    assert not list(tmp_path.iterdir())


def stand_in_index(folder):
    """A package index with the SDK's pinned names. They hold only the path of the stand-in."""
    for pin in (CHECKOUT / "requirements/sdk-2.28.txt").read_text().splitlines():
        if pin.startswith("#"):
            continue
        name, version = pin.replace("*", "999").split("==")
        stem = f"{name.replace('-', '_')}-{version}"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (folder / name).mkdir()
        (folder / name / "index.html").write_text(f'<a href="{stem}-py3-none-any.whl"></a>')
        with zipfile.ZipFile(folder / name / f"{stem}-py3-none-any.whl", "w") as file:
            if name == NXDI:
                file.writestr("sdk.pth", f"{sdk.FOLDER}\n{sdk.STAND_IN}\n")
                needs = (CHECKOUT / "requirements/child-nxdi.txt").read_text().splitlines()[1:]
                metadata += "".join(f"Requires-Dist: {each}\n" for each in needs)
            file.writestr(f"{stem}.dist-info/METADATA", metadata)
            file.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            file.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.slow
@pytest.mark.skipif(sdk.IS_REAL or sdk.NAME != "nxdi-0.8", reason="it installs the stand-in")
def test_the_quick_start_serves_with_no_variable(source, wheel_file, llama, tmp_path, monkeypatch):
    sdk.require(NXDI)
    (index := tmp_path / "index").mkdir()
    for name in "PYTHONPATH", "VLLM_NEURON_CPU_MODE", "VLLM", "MAKEFLAGS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SDK_INDEX", index.as_uri())
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")
    folder = source / ".venv/neuron-default"  # The Makefile's, so that it need not install twice.
    try:
        stand_in_index(index)
        done = install(folder, wheel_file)
        assert done.returncode == 0, done.stderr
        assert "has SDK 2.28, and not 2.31" in install(folder, SDK="2.31").stderr

        command = [folder / "bin/vllm-neuron", "doctor", "--json"]
        report = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
        well = " | ".join(each["detail"] for each in report["findings"] if each["status"] == "ok")
        for words in "SDK 2.28", "0.35.0", f"vllm-neuron {__version__}", "and transformers 5.":
            assert words in well, report

        flags = "--served-model-name", "m", "--dtype", "float32", "--max-model-len", "128"
        bare = "env", "-u", "VLLM_NEURON_CPU_MODE"
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(folder / "bin/python"))
            with serve(llama.path, "cpu", tmp_path, *flags, prefix=bare) as server:
                for tokens in prompt(1), prompt(37):
                    assert server.complete(tokens, 8) == llama.greedy(tokens, 8)
                assert f"on {NXDI} in" in server.log
                (child,) = server.descendants("ipc.child")
                assert child.cmdline()[0] == str(folder / "neuron-sdk/bin/python")

        # An image has an SDK already. Here it is the one from above, moved and without its mark.
        theirs = (folder / "neuron-sdk").rename(tmp_path / "theirs")
        (theirs / ".vllm-neuron-sdk").unlink()
        shutil.rmtree(index)
        done = install("0.35.0", folder, theirs, script=source / "docker/install.sh")
        assert done.returncode == 0, done.stderr
        make = (
            "make",
            "demo",
            "DEVICES=/dev/neuron0",
            f"MODEL={llama.path}",
            f"PYTHON={sys.executable}",
        )
        shown = run(*make, cwd=source)
        assert f"on {NXDI} in" in shown and "'The capital of France is' -> " in shown
        assert (folder / "neuron-sdk").resolve() == theirs
    finally:
        for each in folder, tmp_path / "theirs":
            shutil.rmtree(each, ignore_errors=True)
