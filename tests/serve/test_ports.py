"""On one host, nothing but the API listens beyond loopback, though no variable asks for that.

Each server runs in a network namespace that has no way out.
"""

import ipaddress
import socket
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.hosts import two_hosts
from tests.support.models import prompt
from tests.support.server import serve
from vllm_neuron.compat.versions import RELEASE

FLAGS = "--served-model-name m --dtype float32 --max-model-len 64".split()
STAGES = ["--pipeline-parallel-size", "2"] if RELEASE >= (0, 16) else []
REPLICAS = ["--data-parallel-size", "2", "--api-server-count", "2"]
WITH_REPLICAS = [pytest.mark.slow, pytest.mark.skipif(not STAGES, reason="it needs vLLM 0.16")]


def listening(host):
    """The address of each listening socket. The namespace holds only the server's processes."""
    lines = subprocess.check_output([*host.prefix, "ss", "-Hltn"], text=True).splitlines()
    names = [line.split()[3].rpartition(":")[0].strip("[]") for line in lines]
    return [ipaddress.ip_address(each.replace("*", "::").removeprefix("::ffff:")) for each in names]


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        pytest.param("llama", STAGES, id="stages"),
        pytest.param("mixtral", REPLICAS, id="replicas-with-experts", marks=WITH_REPLICAS),
        pytest.param("llama", REPLICAS + STAGES, id="replicas-of-stages", marks=WITH_REPLICAS),
    ],
)
def test_only_loopback(models, tmp_path, model_type, flags):
    model = models.get(model_type)
    with two_hosts() as (host, _):
        # As on an EC2 instance, the host's name resolves to its outward address.
        names = f"127.0.0.1 localhost\n{host.address} {socket.gethostname()}\n"
        (tmp_path / "hosts").write_text(names)
        host.run(f"mount --bind {tmp_path / 'hosts'} /etc/hosts")
        unset = [f"--unset={name}" for name in host.variables]
        plain = SimpleNamespace(prefix=[*host.prefix, "env", *unset], variables={})
        key = {"VLLM_API_KEY": "k"}
        with serve(model.path, "cpu", tmp_path, *FLAGS, *flags, host=plain, env=key) as server:
            for _ in range(8):  # Each new connection may reach another of the API's processes.
                answer = server.http.post("/invocations", headers={"Connection": "close"})
                assert answer.status_code == 401
            server.http.headers["Authorization"] = "Bearer k"
            assert server.complete(prompt(9), 4) == model.greedy(prompt(9), 4)
            addresses = listening(host)
    assert addresses and all(each.is_loopback for each in addresses), addresses
