"""One server with its device in a child: adapters over HTTP, metrics, crashes, and the end."""

import itertools
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import sdk
from tests.support.models import prompt
from tests.support.server import assert_gone, serve, wait_for
from vllm_neuron.frameworks.registry import NXDI

HAS_LORA = sdk.FRAMEWORK == NXDI
MOMENTS = (
    ["adapter", "context_encoding", "any", "token_generation"] if HAS_LORA else ["graph", "any"]
)
pytestmark = pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's faults")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recovery")


@pytest.fixture(scope="module")
def server(llama, adapters, folder):
    flags = ["--served-model-name", "m", "--dtype", "float32", "--max_model_len", "200"]
    flags += ["--max-num-seqs", "8", "--device", "neuron", "--use-v2-block-manager"]
    flags += ["--override-neuron-config", '{"skip_warmup": true}' if HAS_LORA else "{}"]
    if HAS_LORA:
        flags += ["--enable-lora", "--max-loras", "1", "--max-lora-rank", "8", "--lora-modules"]
        flags += [f"a={adapters[0].path}", f"c={adapters[2].path}"]
    env = {
        "SDK_ON_CPU_DIES_AT": str(folder / "moment"),
        "SDK_ON_CPU_COMPILE_LOG": str(folder / "compiles"),
        "VLLM_CACHE_ROOT": sdk.fresh_cache(folder),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    }
    with serve(llama.path, "child", folder, *flags, env=env) as running:
        running.compiles = (folder / "compiles").read_text()
        yield running


def test_metrics(server):
    server.complete(prompt(5), 4)
    server.complete(prompt(7), 3, logit_bias={"5": 1})
    # V0 sees that a request has ended one step late.
    rows = 9 if sdk.IS_V0 else 7
    wait_for(lambda: server.metric("neuron:sampled_rows_total") == rows)
    on_host = 3 + sdk.IS_V0 if HAS_LORA else rows
    assert server.metric("neuron:sampled_rows_total", where="host") == on_host
    assert server.metric("neuron:graph_calls_total", graph="prefill") == 2
    assert server.metric("neuron:graph_calls_total", graph="decode", bucket="128") >= 5
    assert server.metric("neuron:positions_total", graph="prefill", kind="real") == 12
    assert server.metric("neuron:positions_total", graph="prefill", kind="padding") >= 256 - 12
    assert server.metric("neuron:builds_total", source="compiled") == 1
    for share in "device", "host":
        assert server.metric(f"neuron:{share}_step_seconds_sum") > 0


@pytest.mark.skipif(not HAS_LORA, reason="TNX has no LoRA")
def test_an_adapter_is_loaded_and_unloaded_over_http(server, llama, adapters, folder):
    def post(route, **body):
        return server.http.post(f"/v1/{route}", json=body)

    missing = post("load_lora_adapter", lora_name="x", lora_path=str(folder / "nowhere"))
    assert missing.status_code >= 400 and "missing" in missing.text
    assert post("load_lora_adapter", lora_name="b", lora_path=adapters[1].path).status_code == 200
    models = {"m": llama, "a": adapters[0], "b": adapters[1]}
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda name: server.complete(prompt(ord(name)), 9, model=name), models)
    assert list(answers) == [model.greedy(prompt(ord(name)), 9) for name, model in models.items()]
    assert post("unload_lora_adapter", lora_name="b").status_code == 200
    assert post("completions", model="b", prompt=[5]).status_code == 404


@pytest.mark.parametrize("kills", [len(MOMENTS), pytest.param(20, marks=pytest.mark.slow)])
def test_kills_under_sixteen_clients_lose_nothing(server, llama, adapters, folder, kills):
    models = {"m": llama} | ({"a": adapters[0], "c": adapters[2]} if HAS_LORA else {})
    started, finished, answers = threading.Barrier(17, timeout=600), threading.Event(), []
    before = server.metric("neuron:device_restarts_total")

    def client(index):
        name = list(models)[index % len(models)]
        options = {"temperature": 1.0, "seed": index} if index % 4 == 3 else {}
        given, count = prompt(130) + prompt(1 + index), 6 + index
        alone = server.complete(given, count, model=name, **options)
        started.wait()
        while not finished.is_set():
            answers.append((index, server.complete(given, count, model=name, **options)))
        return alone if options else models[name].greedy(given, count)

    with ThreadPoolExecutor(16) as pool:
        expected = pool.map(client, range(16))
        try:
            started.wait()
            for number, moment in enumerate(itertools.islice(itertools.cycle(MOMENTS), kills), 1):
                if moment == "any":
                    time.sleep(random.Random(number).random())
                    server.descendants("ipc.child")[0].kill()
                else:
                    (folder / "moment").write_text(moment)
                if moment == "adapter":
                    body = {"lora_name": f"fresh-{kills}-{number}"}
                    path = shutil.copytree(adapters[1].path, folder / body["lora_name"])
                    server.http.post("/v1/load_lora_adapter", json=body | {"lora_path": str(path)})
                    tokens = server.complete(prompt(3), 4, model=body["lora_name"])
                    assert tokens == adapters[1].greedy(prompt(3), 4)
                wait_for(
                    lambda n=number: server.metric("neuron:device_restarts_total") == before + n,
                    300,
                )
                steps = server.metric("neuron:host_step_seconds_count")
                wait_for(lambda n=steps: server.metric("neuron:host_step_seconds_count") > n + 9)
        finally:
            finished.set()
        expected = list(expected)
    assert len(answers) >= 16
    assert [index for index, tokens in answers if tokens != expected[index]] == []
    assert server.is_healthy() and "died of SIGKILL" in server.log
    assert (folder / "compiles").read_text() == server.compiles


def test_repeated_failure_ends_the_server(server, folder):
    (folder / "moment").write_text("load always")
    family = server.descendants()
    server.descendants("ipc.child")[0].kill()
    response = server.http.post("/v1/completions", json={"model": "m", "prompt": [5]})
    assert "choices" not in response.text and not server.is_healthy()
    assert server.process.wait(90) > 0
    assert "The device failed 4 times in a row" in server.log
    assert_gone(family)
