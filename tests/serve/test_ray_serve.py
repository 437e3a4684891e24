"""examples/ray_serve.py, on a cluster that can reach nothing."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import ray_cluster, sdk
from tests.support.engines import variables
from tests.support.models import prompt
from tests.support.server import assert_gone, wait_for
from vllm_neuron.compat import versions
from vllm_neuron.machine.cores import parse as parse_cores

pytestmark = pytest.mark.skipif(versions.RELEASE < (0, 16), reason="the example needs vLLM 0.16")
EXAMPLE = Path(__file__).parents[2] / "examples/ray_serve.py"
FLAGS = ["--served-model-name", "m", "--dtype", "float32", "--max-model-len", "64"]


def deploy(cluster, model, where, folder, replicas, cores):
    command = [sys.executable, EXAMPLE, model.path, f"--replicas={replicas}", f"--cores={cores}"]
    return cluster.serve(folder / "serve.log", *command, *FLAGS, env=variables(where))


def engine_of(replica):
    (engine,) = (each for each in replica.children() if "EngineCore" in " ".join(each.cmdline()))
    return engine


def test_two_replicas_hold_their_own_cores(llama, tmp_path):
    # Without this, the process's title would overwrite the variables that the test reads.
    env = {"SPT_NOENV": "1", "VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path)}
    with (
        ray_cluster.cluster(4, env) as cluster,
        deploy(cluster, llama, "neuron", tmp_path, replicas=2, cores=2) as server,
    ):
        wait_for(lambda: "Application 'default' is ready" in server.log)
        engines = [engine_of(each) for each in cluster.actors("ServeReplica")]
        cores = [sorted(parse_cores(each.environ()["NEURON_RT_VISIBLE_CORES"])) for each in engines]
        assert sorted(cores) == [[0, 1], [2, 3]]
        assert server.log.count("which can take an hour") == 1

        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda n: server.complete(prompt(n), 20), range(1, 17)))
        assert answers == [llama.greedy(prompt(n), 20) for n in range(1, 17)]
        served = r"pid=(\d+)\).* POST /v1/completions 200"
        wait_for(lambda: len(set(re.findall(served, server.log))) == 2, 20)

        chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
        whole = server.client.chat.completions.create(max_tokens=8, **chat)
        chunks = server.client.chat.completions.create(max_tokens=8, stream=True, **chat)
        streamed = "".join(each.choices[0].delta.content or "" for each in chunks)
        assert streamed == whole.choices[0].message.content
        refused = server.http.post("/v1/completions", json={"model": "m", "prompt": prompt(65)})
        assert refused.status_code == 400, refused.text
        assert cluster.attempts_to_leave() == 0


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["engine", "replica"])
def test_a_dead_replica_frees_its_cores_for_a_new_one(llama, tmp_path, victim):
    with (
        ray_cluster.cluster(1) as cluster,
        deploy(cluster, llama, "cpu", tmp_path, replicas=1, cores=1) as server,
    ):
        (replica,) = cluster.actors("ServeReplica")
        engine = engine_of(replica)
        (engine if victim == "engine" else replica).kill()
        assert_gone([replica, engine], 60)
        wait_for(server.is_healthy, 300)
        assert server.complete(prompt(5), 8) == llama.greedy(prompt(5), 8)
