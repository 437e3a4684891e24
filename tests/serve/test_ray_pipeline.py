"""A pipeline under vLLM's Ray executor, on a cluster that can reach nothing."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import ray_cluster
from tests.support.engines import variables
from tests.support.models import prompt
from tests.support.ray_head import HTTP_PORT
from tests.support.server import assert_gone, wait_for
from vllm_neuron.compat import versions
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine.cores import parse as parse_cores

if versions.RELEASE < (0, 16):
    pytest.skip("a pipeline needs vLLM 0.16", allow_module_level=True)

from vllm_neuron.patches import ray_executor

PROMPTLY = 30
DEVELOPING = {"VLLM_SERVER_DEV_MODE": "1"}  # This adds the route /collective_rpc.


def command(model, cores=2):
    """CPU mode takes only one core for a stage."""
    return [
        *(Path(sys.executable).with_name("vllm"), "serve", model.path, "--served-model-name=m"),
        *("--host=127.0.0.1", f"--port={HTTP_PORT}", "--dtype=float32", "--max-model-len=256"),
        *("--pipeline-parallel-size=2", f"--tensor-parallel-size={cores}", "--max-num-seqs=4"),
        "--distributed-executor-backend=ray",
        "--worker-extension-cls=tests.support.ray_stage.Probe",
    ]


def stages_of(server):
    return server.http.post("/collective_rpc", json={"method": "describe_process"}).json()[
        "results"
    ]


def cores_of(stages):
    return sorted(
        sorted(parse_cores(each["variables"]["NEURON_RT_VISIBLE_CORES"])) for each in stages
    )


def assert_greedy(server, model):
    lengths = 1, 3, 17, 40, 90, 5, 130, 8
    with ThreadPoolExecutor(len(lengths)) as pool:
        answers = list(pool.map(lambda n: server.complete(prompt(n), 24), lengths))
    assert answers == [model.greedy(prompt(n), 24) for n in lengths]


def assert_fails_promptly(server, processes):
    assert server.process.wait(PROMPTLY) != 0, server.log[-6000:]
    assert_gone(processes, PROMPTLY)


def kill_under_load(server, processes, victim):
    body = {"model": "m", "prompt": prompt(4), "max_tokens": 250, "ignore_eos": True, "n": 8}
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(3)]
        wait_for(lambda: server.metric("vllm:num_requests_waiting") > 16)
        processes[victim].kill()
        assert all(each.result(PROMPTLY).status_code >= 500 for each in answers)
    assert_fails_promptly(server, processes)


def test_two_stages_on_their_own_cores_until_one_dies(llama, tmp_path):
    env = variables("static") | DEVELOPING
    # The server itself sees too few cores, and they are not the cluster's.
    env |= {
        "NEURON_RT_VISIBLE_CORES": "7",
        "NEURON_RT_NUM_CORES": "1",
        "NEURON_RT_LOG_LEVEL": "INFO",
    }
    # Nodes for GPU jobs often have this, and would leave the stages to choose their own cores.
    of_nodes = {"RAY_EXPERIMENTAL_NOSET_NEURON_RT_VISIBLE_CORES": "1"}
    with (
        ray_cluster.cluster(4, of_nodes) as cluster,
        cluster.serve(tmp_path / "server.log", *command(llama), env=env) as server,
    ):
        assert_greedy(server, llama)
        # The masks and the logprobs are arrays, which Ray lends out of a few buffers.
        body = {"model": "m", "prompt": "Hi", "max_tokens": 40, "logprobs": 5}
        body["structured_outputs"] = {"regex": "[ab]{30}"}
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
        assert re.fullmatch("[ab]{30}", choice["text"])

        stages = stages_of(server)
        assert cores_of(stages) == [[0, 1], [2, 3]]
        for each in stages:
            assert each["variables"]["NEURON_RT_LOG_LEVEL"] == "INFO"
            assert each["variables"]["VLLM_NEURON_FRAMEWORK"] == env["VLLM_NEURON_FRAMEWORK"]
            assert "NEURON_RT_NUM_CORES" not in each["variables"]
        assert cluster.attempts_to_leave() == 0
        kill_under_load(server, [psutil.Process(each["pid"]) for each in stages], victim=0)


@pytest.mark.slow
@pytest.mark.parametrize("event", ["idle", "unused", "busy", "terminated", "killed"])
def test_the_server_and_its_stages_end_together(llama, tmp_path, event):
    env = variables("cpu") | DEVELOPING
    with (
        ray_cluster.cluster(2) as cluster,
        cluster.serve(tmp_path / "server.log", *command(llama, 1), env=env) as server,
    ):
        processes = [psutil.Process(each["pid"]) for each in stages_of(server)]
        if event != "unused":  # vLLM 0.16 compiles Ray's graph at the first request.
            assert server.complete(prompt(5), 8) == llama.greedy(prompt(5), 8)
            time.sleep(2)  # The step that frees the request follows its answer.
        if event == "busy":
            kill_under_load(server, processes, victim=1)
        elif event in ("idle", "unused"):
            processes[event == "idle"].kill()
            assert_fails_promptly(server, processes)
        elif event == "terminated":
            server.process.terminate()
            assert server.process.wait(PROMPTLY) in (0, -15)
        else:
            server.process.kill()
        assert_gone(processes, PROMPTLY)


@pytest.mark.slow
def test_a_stage_that_cannot_load_fails_the_start(llama, tmp_path):
    """The last stage waits for the first as it loads, and must not keep the server waiting."""
    flags = *command(llama, 1), "--worker-cls=tests.support.ray_stage.FirstStageFails"
    with ray_cluster.cluster(2) as cluster:
        status, log = cluster.run(tmp_path / "server.log", *flags, env=variables("cpu"))
        assert status != 0 and "This stage cannot load." in log, log[-6000:]
        assert_gone(cluster.actors("RayWorker"), PROMPTLY)


@pytest.mark.slow
def test_in_the_users_placement_group(llama, tmp_path):
    program = [sys.executable, "-m", "tests.support.ray_stage", llama.path, json.dumps(prompt(9))]
    # The group takes every core, so a second group could never be placed.
    with ray_cluster.cluster(4) as cluster:
        status, log = cluster.run(tmp_path / "program.log", *program, env=variables("static"))
    assert status == 0, log[-6000:]
    result = json.loads(re.search("RESULT (.*)", log)[1])
    assert result["tokens"] == llama.greedy(prompt(9), 8)
    assert cores_of(result["stages"]) == [[0, 1], [2, 3]]


@pytest.mark.slow
def test_a_cluster_with_too_few_cores_is_refused(llama, tmp_path):
    with ray_cluster.cluster(3) as cluster:
        status, log = cluster.run(tmp_path / "server.log", *command(llama), env=variables("static"))
    assert status != 0 and "2 stages need 2 neuron_cores each" in log, log[-6000:]


def nodes(*counts):
    return {
        str(at): {
            "Resources": {"neuron_cores": float(n)} if n else {},
            "NodeManagerAddress": f"h{at}",
        }
        for at, n in enumerate(counts)
    }


def test_a_stage_needs_its_cores_on_one_node():
    bundles = ray_executor._bundles_for(nodes(0, 12, 8), "1", 2, 8)
    assert bundles == [{"neuron_cores": 8, "node:h1": 0.001}, {"neuron_cores": 8}]
    assert ray_executor._bundles_for(nodes(0, 16), None, 2, 8) == [{"neuron_cores": 8}] * 2
    with pytest.raises(UnsupportedError, match="nodes have 0, 12, 12"):
        ray_executor._bundles_for(nodes(12, 0, 12), None, 3, 8)
    with pytest.raises(UnsupportedError, match="own node, which has 0"):
        ray_executor._bundles_for(nodes(0, 16), "0", 2, 8)


@pytest.mark.parametrize(
    ("counts", "indices"),
    [([0], ""), ([0, 2], ""), ([1, 2, 2], ""), ([1, 2, 2], "0,1"), ([2, 2], "1,2")],
)
def test_a_placement_group_that_cannot_hold_the_stages(counts, indices, monkeypatch):
    monkeypatch.setitem(vars(ray_executor.envs), "VLLM_RAY_BUNDLE_INDICES", indices)
    with pytest.raises(UnsupportedError, match="2 stages need a bundle of 2 neuron_cores each"):
        ray_executor._check_bundles([{"CPU": 1, "neuron_cores": n} for n in counts], 2, 2)


def test_a_variable_that_contradicts_the_stages_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_RAY_PER_WORKER_GPUS", "0.5")
    with pytest.raises(UnsupportedError, match=r"VLLM_RAY_PER_WORKER_GPUS is '0\.5', but why"):
        ray_executor._fix("VLLM_RAY_PER_WORKER_GPUS", 2, "why")


@pytest.mark.slow
def test_without_ray_only_its_executor_is_refused(llama):
    """This makes configurations and no engine, so nothing would start even if Ray were found."""
    program = f"""if True:
        import sys
        sys.modules["ray"] = None
        from vllm import EngineArgs
        for backend in "mp", "ray":
            sizes = dict(pipeline_parallel_size=2, distributed_executor_backend=backend)
            EngineArgs(model={llama.path!r}, **sizes).create_engine_config()
            print("Accepted", backend)
    """
    env = os.environ | variables("cpu")
    result = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True
    )
    assert re.findall(r"Accepted (\w+)", result.stdout) == ["mp"], result.stderr
    assert "pip install ray" in result.stderr
