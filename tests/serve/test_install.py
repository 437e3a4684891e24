"""A wheel and a git URL, installed outside the checkout, give the whole working package."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import sdk
from tests.support.models import prompt
from tests.support.server import serve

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
def wheel(source, tmp_path_factory):
    built = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--python", sys.executable, "--out-dir", built, cwd=source)
    (file,) = built.glob("*.whl")
    return Install(tmp_path_factory.mktemp("wheel"), file)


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
