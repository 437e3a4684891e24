"""Finds AWS's libraries: installed, or as source under ~/.cache/vllm-neuron/sdk/<name>/."""

import fcntl
import functools
import importlib.metadata
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.registry import NXDI, TNX

HOME = Path.home() / ".cache" / "vllm-neuron"
STAND_IN = Path(__file__).parents[1] / "sdk_on_cpu"
LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "JAX_PLATFORMS": "cpu",
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
}

VLLM = importlib.metadata.version("vllm")
IS_V0 = VLLM == "0.9.2"
# Two sets cannot share a process, so a run tests one.
NAME = os.environ.get("TEST_SDK") or ("nxdi-0.5" if IS_V0 else "nxdi-0.8")
FRAMEWORK = TNX if NAME == "tnx" else NXDI
FOLDER = HOME / "sdk" / NAME
# The newest vLLM's torch and transformers cannot host the libraries, so they run in a child.
IN_CHILD = tuple(map(int, VLLM.split(".")[:2])) > (0, 16)
IS_REAL = installed.version(FRAMEWORK) is not None and installed.is_installed(FRAMEWORK)


def activate():
    """Put the set and the stand-in on this process's path and on its children's."""
    os.environ.update(LOOPBACK)
    if IS_REAL or IN_CHILD or not FOLDER.is_dir():
        return
    os.environ["PYTHONPATH"] = os.pathsep.join([str(FOLDER), str(STAND_IN)])
    _activate_here()


@functools.cache
def _activate_here():
    sys.path[:0] = [str(FOLDER), str(STAND_IN)]
    # Some tests import the libraries themselves, which works only in an activated environment.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    runpy.run_path(str(STAND_IN / "sitecustomize.py"))


def fresh_cache(folder):
    """A VLLM_CACHE_ROOT with no builds. What vLLM is slow to learn of its models is kept."""
    root, learnt = Path(folder, "cache"), HOME / "test-cache" / VLLM
    for each in root, learnt:
        each.mkdir(parents=True, exist_ok=True)
    (root / "modelinfos").symlink_to(learnt)
    return str(root)


def is_present():
    return IS_REAL or FOLDER.is_dir() or "TEST_PYTHON" in os.environ


def require(framework=FRAMEWORK, in_process=False):
    if framework != FRAMEWORK:
        pytest.skip(f"this run tests {NAME}; TEST_SDK chooses another set")
    if not is_present():
        absence = f"{framework} is neither installed nor in {FOLDER}"
        if os.environ.get("TEST_REQUIRE_SDK", "") not in ("", "0"):
            pytest.fail(f"{absence}, and TEST_REQUIRE_SDK is set", pytrace=False)
        pytest.skip(absence)
    if in_process and IN_CHILD:
        pytest.skip(f"{framework} runs in a child beside vLLM {VLLM}")


def require_model_builder(in_process=True):
    require(NXDI)
    if NAME == "nxdi-0.5":
        pytest.skip("SDK 2.25 has no ModelBuilder of this kind")
    if in_process and IN_CHILD:  # Unlike NxDI, NxD on the stand-in works under transformers 5.
        if IS_REAL or "TEST_PYTHON" in os.environ:
            pytest.skip(f"the real NxD runs in a child beside vLLM {VLLM}")
        _activate_here()


def environment(name, *installs):
    """The python of an environment beside this one. Each install is arguments for uv pip."""
    folder = HOME / "children" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    variables = {"UV_NATIVE_TLS": "true", **os.environ}
    uv = functools.partial(subprocess.run, check=True, env=variables, cwd=STAND_IN.parents[1])
    with (folder.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "bin/python").exists():
            uv([sys.executable, "-m", "uv", "venv", "-q", "--clear", "-p", sys.executable, folder])
        for each in installs:
            uv([sys.executable, "-m", "uv", "pip", "install", "-q", "-p", folder, *each.split()])
    return folder / "bin" / "python"


def add_transformers_5(python):
    root = STAND_IN.parents[1]
    command = [root / "docker/add-transformers-5.sh", Path(sys.executable).with_name("uv"), python]
    subprocess.run(command, check=True, cwd=root, env={"UV_NATIVE_TLS": "true", **os.environ})


@functools.cache
def child_python():
    """An interpreter that has the SDK, and neither vLLM nor this package. TEST_PYTHON names one."""
    require()
    if IS_REAL or "TEST_PYTHON" in os.environ:
        return os.environ.get("TEST_PYTHON", sys.executable)
    python = environment(NAME, f"-r requirements/child-{NAME.partition('-')[0]}.txt")
    (packages,) = python.parents[1].glob("lib/python*/site-packages")
    (packages / "sdk.pth").write_text(f"{FOLDER}\n{STAND_IN}\n")
    if IN_CHILD and FRAMEWORK == NXDI:
        add_transformers_5(python)
    return str(python)
