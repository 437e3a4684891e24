"""One server on two hosts."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.hosts import LINK, two_hosts
from tests.support.models import prompt
from tests.support.server import launched, serve, wait_for
from vllm_neuron.compat.versions import RELEASE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(RELEASE < (0, 16), reason="several hosts need vLLM 0.16"),
]
FLAGS = "--served-model-name m --dtype float32 --max-model-len 1024 --nnodes 2".split()
PROMPTS = [prompt(length, length) for length in (1, 5, 12, 30, 44, 9)]


@contextmanager
def two_servers(model, where, folder, *flags):
    """Yields the first host's server, the second's, and the second host."""
    (folder / "second").mkdir()
    with two_hosts() as (first, second):
        flags = *FLAGS, *flags, "--master-addr", first.address
        own = "--node-rank", "1", "--headless"
        with (
            launched(model.path, where, folder / "second", *flags, *own, host=second) as follower,
            serve(model.path, where, folder, *flags, "--api-server-count=1", host=first) as server,
        ):
            with ThreadPoolExecutor(len(PROMPTS)) as pool:
                answers = list(pool.map(lambda each: server.complete(each, 16), PROMPTS))
            assert answers == [model.greedy(each, 16) for each in PROMPTS]
            yield server, follower, second


def assert_fails_promptly(server, follower, fault, seconds):
    body = {"model": "m", "prompt": [5], "max_tokens": 1000, "n": 8, "ignore_eos": True}
    before = server.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(server.http.post, "/v1/completions", json=body)
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > before)
        fault()
        started = time.monotonic()
        try:
            assert response.result(seconds).status_code >= 500
            for each in server, follower:
                assert each.process.wait(started + seconds - time.monotonic()) != 0
        finally:
            server.process.kill()


def test_the_last_stage_dies(llama, tmp_path):
    flags = "--pipeline-parallel-size", "2"
    with two_servers(llama, "cpu", tmp_path, *flags) as (server, follower, _):
        assert_fails_promptly(server, follower, follower.descendants("Worker_PP1")[0].kill, 45)


def test_a_host_vanishes(llama, tmp_path):
    flags = "--pipeline-parallel-size", "2"
    with two_servers(llama, "cpu", tmp_path, *flags) as (server, follower, host):
        assert_fails_promptly(server, follower, lambda: host.run(f"ip link set {LINK} down"), 75)


def test_four_stages_of_two_cores_stop_together(models, tmp_path):
    flags = "--pipeline-parallel-size", "4", "--tensor-parallel-size", "2", "--max-model-len", "64"
    model = models.get("llama", num_hidden_layers=5)
    with two_servers(model, "static", tmp_path, *flags) as (server, follower, _):
        for log in server.log, follower.log:
            assert log.count("This stage has 2 of the free NeuronCores.") == 2
        server.process.terminate()
        assert server.process.wait(30) == follower.process.wait(30) == 0


@pytest.mark.parametrize(
    ("where", "flags"),
    [
        ("cpu", []),
        ("cpu", ["--pipeline-parallel-size", "2"]),
        ("neuron", ["-tp", "2", "--max-model-len", "64"]),
    ],
    ids=["one-stage", "two-stages", "two-cores"],
)
def test_a_replica_on_each_host(llama, tmp_path, where, flags):
    flags = *flags, "--data-parallel-size", "2", "--data-parallel-address", "10.99.0.1"
    with two_servers(llama, where, tmp_path, *flags) as (server, *_):
        assert all(server.metric("neuron:sampled_rows_total", engine=each) for each in "01")
