"""Finds AWS's libraries: installed, or as source under ~/.cache/vllm-neuron/sdk/<name>/."""

import importlib.metadata
import os
import runpy
import sys
from pathlib import Path

import pytest

from vllm_neuron.device.spec import NXDI, TNX
from vllm_neuron.frameworks import installed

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
IS_REAL = installed.version(FRAMEWORK) is not None and installed.is_installed(FRAMEWORK)


def activate():
    """Put the set and the stand-in on this process's path and on its children's."""
    os.environ.update(LOOPBACK)
    if IS_REAL or not FOLDER.is_dir():
        return
    paths = [str(FOLDER), str(STAND_IN)]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    sys.path[:0] = paths
    runpy.run_path(str(STAND_IN / "sitecustomize.py"))


def require(framework=FRAMEWORK):
    if framework != FRAMEWORK:
        pytest.skip(f"this run tests {NAME}; TEST_SDK chooses another set")
    if not installed.is_installed(framework):
        pytest.skip(f"{framework} is neither installed nor in {FOLDER}")
