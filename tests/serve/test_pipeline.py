"""A pipeline on one host serves as a single stage does, and recovers when a device is lost."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch

from tests.device.test_attention_backends import GEMMA
from tests.support import sdk
from tests.support.engines import variables
from tests.support.models import prompt
from tests.support.server import assert_gone, serve, wait_for
from vllm_neuron.compat.versions import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (0, 16), reason="pipelines need vLLM 0.16")
FLAGS = """
    --served-model-name m --dtype float32 --max-model-len 128 --max-num-seqs 4 --block-size 16
    --max-num-batched-tokens 32 --num-gpu-blocks-override 12 --enable-lora --max-lora-rank 8
    --enable-prompt-tokens-details --pipeline-parallel-size 2 --tensor-parallel-size 2
""".split()


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    """Its stages were compiled beforehand, and no variable names their framework."""
    folder = tmp_path_factory.mktemp("pipeline")
    env = variables("static") | {
        "VLLM_NEURON_FRAMEWORK": "",
        "VLLM_NEURON_PYTHON": sdk.child_python(),
        "VLLM_CACHE_ROOT": sdk.fresh_cache(folder),
        "NEURON_COMPILED_ARTIFACTS": str(folder / "builds"),
        "NEURON_RT_VISIBLE_CORES": "4-7",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    }
    command = [Path(sys.executable).with_name("vllm-neuron"), "compile", llama.path, *FLAGS]
    done = subprocess.run(
        [*command, "--json"], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [Path(each).name for each in json.loads(done.stdout)["builds"]] == ["stage-0", "stage-1"]
    env |= {"VLLM_NEURON_DISABLE_WARMUP_COMPILE": "1"}
    with serve(llama.path, "static", folder, *FLAGS, env=env) as running:
        yield running


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def post(server, **body):
    return server.http.post("/v1/completions", json={"model": "m", "temperature": 0} | body)


def test_the_start(server):
    assert sorted(re.findall(r"This stage has NeuronCores (\S+)\.", server.log)) == ["4-5", "6-7"]
    assert "on torch-neuronx" in server.log and "into a pipeline" in server.log
    assert server.log.count("passed the check at start") == 1


def test_chunks_and_preemption(server, llama):
    prompts = [prompt(length, length) for length in (3, 70, 45, 90, 17, 33, 61)]
    answers = at_once(lambda each: server.complete(each, 30), prompts)
    assert answers == [llama.greedy(each, 30) for each in prompts]
    assert server.metric("vllm:num_preemptions_total") > 0


def test_a_prefix_hit(server, llama):
    for tail in 1, 2:
        tokens = prompt(48, "shared") + prompt(5, tail)
        assert server.complete(tokens, 4) == llama.greedy(tokens, 4)
    usage = post(server, prompt=tokens, max_tokens=1).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 48


def test_options(server, llama):
    def penalise(output, logits):
        for token in set(output):
            logits[token] -= 1.5
        return logits

    seeded = {"temperature": 0.9, "top_p": 0.9, "seed": 5}
    alone = server.complete(prompt(6), 12, **seeded)
    sampled, penalised, biased, chosen, scored, hopeless = at_once(
        lambda ask: ask(),
        [
            lambda: server.complete(prompt(6), 12, **seeded),
            lambda: server.complete(prompt(7), 12, presence_penalty=1.5),
            lambda: server.complete(prompt(8), 3, logit_bias={"9": 100}),
            lambda: post(server, prompt="a", structured_outputs={"choice": ["yes no", "no yes"]}),
            lambda: post(server, prompt=prompt(40), max_tokens=1, echo=True, logprobs=0),
            lambda: post(
                server, prompt="a", allowed_token_ids=[5], structured_outputs={"choice": ["yes"]}
            ),
        ],
    )
    assert sampled == alone != llama.greedy(prompt(6), 12)
    assert penalised == llama.greedy(prompt(7), 12, penalise)
    assert biased == [9, 9, 9]
    assert chosen.json()["choices"][0]["text"] in ("yes no", "no yes")
    expected = llama.logits(prompt(40)).log_softmax(-1)[range(39), prompt(40)[1:]].tolist()
    found = scored.json()["choices"][0]["logprobs"]["token_logprobs"][1:40]
    assert found == pytest.approx(expected, abs=1e-3)
    assert hopeless.status_code == 400


def test_adapters_and_one_that_overflows(server, llama, adapters, tmp_path):
    shutil.copytree(adapters[0].path, huge := tmp_path / "huge")
    tensors = safetensors.torch.load_file(file := huge / "adapter_model.safetensors")
    safetensors.torch.save_file({name: each * 1e30 for name, each in tensors.items()}, file)
    models = {"m": llama, "a": adapters[0], "b": adapters[1]}
    for name, path in ("a", adapters[0].path), ("b", adapters[1].path), ("huge", str(huge)):
        body = {"lora_name": name, "lora_path": path}
        assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200
    missing = {"lora_name": "missing", "lora_path": str(tmp_path)}
    assert server.http.post("/v1/load_lora_adapter", json=missing).status_code >= 400

    def ask(name):
        if name == "huge":
            return post(server, model=name, prompt=prompt(9))
        return server.complete(prompt(20), 25, model=name)

    *answers, failed = at_once(ask, [*models, "huge"])
    assert answers == [model.greedy(prompt(20), 25) for model in models.values()]
    assert failed.status_code == 500 and "not finite" in failed.text


def test_a_lost_device_is_restarted(server, llama):
    prompts = [prompt(length, "lost") for length in (4, 9, 14)]
    before = server.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda each: server.complete(each, 45), prompts)
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > before + 3)
        (first_stage,) = server.descendants("Worker_PP0")
        (child,) = first_stage.children()
        child.kill()
        assert list(answers) == [llama.greedy(each, 45) for each in prompts]
    assert server.metric("neuron:device_restarts_total") == 1


@pytest.mark.slow
def test_sleep_frees_every_stage(server, llama):
    holders = server.descendants("ipc.child")
    assert len(holders) == 2 and server.http.post("/sleep").status_code == 200
    assert_gone(holders)
    assert server.http.post("/wake_up").status_code == 200
    assert server.complete(prompt(9), 6) == llama.greedy(prompt(9), 6)
    if RELEASE >= (0, 35):
        assert server.http.get("/health_generate").status_code == 200


def test_a_dead_stage_ends_an_idle_server(server):
    server.descendants("Worker_PP0")[0].kill()
    assert server.process.wait(30) != 0


@pytest.mark.slow
def test_windows_free_their_blocks_and_a_lost_device_is_restarted(models, tmp_path):
    model = models.get("gemma2", **GEMMA, sliding_window=12)
    flags = """
        --served-model-name m --max-model-len 128 --max-num-seqs 4 --block-size 8
        --max-num-batched-tokens 16 --num-gpu-blocks-override 60 --pipeline-parallel-size 2
    """.split()
    prompts = [prompt(length, "windows") for length in (40, 55, 9, 70)]
    env = {"VLLM_NEURON_PYTHON": sdk.child_python()}
    with (
        serve(model.path, "cpu", tmp_path, *flags, env=env) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        answers = pool.map(lambda each: server.complete(each, 50), prompts)
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > 3)
        server.descendants("Worker_PP0")[0].children()[0].kill()
        assert list(answers) == [model.greedy(each, 50) for each in prompts]
        assert server.metric("neuron:device_restarts_total") == 1
        assert server.metric("vllm:num_preemptions_total") > 0
