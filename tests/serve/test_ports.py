"""On one host, nothing but the API listens beyond loopback, though no variable asks for that.

Each server runs in a network namespace that has no way out.
"""

import ipaddress
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support import sdk
from tests.support.hosts import two_hosts
from tests.support.models import prompt
from tests.support.server import serve
from vllm_neuron.compat.versions import RELEASE

FLAGS = "--served-model-name m --dtype float32 --max-model-len 64".split()
STAGES = ["--pipeline-parallel-size", "2"]
REPLICAS = ["--data-parallel-size", "2", "--api-server-count", "2"]
LISTING = ["ss", "--no-header", "--listening", "--tcp", "--numeric"]


@pytest.fixture
def host(tmp_path):
    """A host without the tests' loopback variables."""
    with two_hosts() as (first, _):
        # As on an EC2 instance, the host's name resolves to its outward address.
        names = f"127.0.0.1 localhost\n{first.address} {socket.gethostname()}\n"
        (tmp_path / "hosts").write_text(names)
        first.run(f"mount --bind {tmp_path / 'hosts'} /etc/hosts")
        unset = [f"--unset={name}" for name in first.variables]
        yield SimpleNamespace(prefix=[*first.prefix, "env", *unset], variables={})


def assert_only_loopback(listing):
    """``listing`` is the output of ss. The namespace holds only the engine's processes."""
    names = re.findall(r"(?m)^LISTEN +\d+ +\d+ +\[?(?:::ffff:)?(\S+?)\]?:\d+ ", listing)
    assert len(names) == listing.count("LISTEN") > 0
    assert all(each != "*" and ipaddress.ip_address(each).is_loopback for each in names), listing


@pytest.mark.skipif(not sdk.IS_V0, reason="only this release opens ports for a single worker")
def test_one_worker(llama, host):
    program = f"""
import subprocess, vllm
llm = vllm.LLM({llama.path!r}, max_model_len=64)
subprocess.run({LISTING})
"""
    command = [*host.prefix, sys.executable, "-c", program]
    assert_only_loopback(subprocess.check_output(command, text=True))


@pytest.mark.skipif(RELEASE < (0, 16), reason="pipelines need vLLM 0.16")
@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        pytest.param("llama", STAGES, id="stages"),
        pytest.param("mixtral", REPLICAS, id="replicas-with-experts", marks=pytest.mark.slow),
        pytest.param("llama", REPLICAS + STAGES, id="replicas-of-stages", marks=pytest.mark.slow),
    ],
)
def test_a_server(models, host, tmp_path, model_type, flags):
    model, key = models.get(model_type), {"VLLM_API_KEY": "k"}
    with serve(model.path, "cpu", tmp_path, *FLAGS, *flags, host=host, env=key) as server:
        for _ in range(8):  # Each new connection may reach another of the API's processes.
            answer = server.http.post("/invocations", headers={"Connection": "close"})
            assert answer.status_code == 401
        server.http.headers["Authorization"] = "Bearer k"
        assert server.complete(prompt(9), 4) == model.greedy(prompt(9), 4)
        assert_only_loopback(subprocess.check_output([*host.prefix, *LISTING], text=True))
