"""One server with every feature on: mixed traffic, failing requests, and SIGTERM at the end."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import failing, routes, sdk
from tests.support.failing import IMPOSSIBLE, NO_TOKEN_LEFT, OVERFLOWING_TOKEN
from tests.support.features import SERVER, TRAFFIC, engine_arguments
from tests.support.models import prompt
from tests.support.server import assert_gone, serve, wait_for

REPLICAS = ["0", "1"] if "replicas" in SERVER else ["0"]
ROUTES = {
    "/v1/completions": {"prompt": prompt(5)},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}]},
}


def flags_of(arguments):
    flags = ["--served-model-name", "m"]
    for name, value in arguments.items():
        flags.append("--" + name.replace("_", "-"))
        if value is not True:
            flags.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return flags


@pytest.fixture(scope="module")
def server(llama, adapters, tmp_path_factory):
    flags = flags_of(engine_arguments(SERVER))
    flags += ["--lora-modules", *(f"a{index}={adapters[index].path}" for index in (0, 1))]
    huge = shutil.copytree(adapters[0].path, tmp_path_factory.mktemp("adapter") / "huge")
    tensors = load_file(file := huge / "adapter_model.safetensors")
    save_file({name: each * 1e30 for name, each in tensors.items()}, file)
    flags.append(f"huge={huge}")
    if "replicas" in SERVER:
        flags += ["--api-server-count", "1"]  # Each one more would import vLLM again.
    # Forked engines need not import vLLM again.
    env = {"VLLM_NEURON_PYTHON": sys.executable, "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with serve(llama.path, "cpu", tmp_path_factory.mktemp("server"), *flags, env=env) as running:
        yield running


def grammar(regex):
    return {"guided_regex": regex} if sdk.IS_V0 else {"structured_outputs": {"regex": regex}}


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert lines[-1] == "[DONE]"
    return [json.loads(line) for line in lines[:-1]]


@pytest.mark.skipif(sdk.IS_V0, reason="vLLM 0.9.2 warns that it uses its older engine")
def test_a_healthy_start_warns_of_nothing(server):
    alarming = re.compile(r"(?i)warn|error|fail|deprecat|triton|no cuda|not valid")
    # The first two warnings are real, and the last line lists all of vLLM's settings.
    excused = re.compile("Found ulimit|lora_requests_info|engine .* with config")
    lines = server.log.partition("Application startup complete")[0].splitlines()
    assert not [each for each in lines if alarming.search(each) and not excused.search(each)]
    assert server.log.count("Resolved architecture") == 1 and "max model len" not in server.log


def test_every_feature_on_each_replica(server, llama, adapters):
    def ask(case, replica):
        body = {"model": "m" if case.adapter is None else f"a{case.adapter}", "prompt": case.prompt}
        body |= {"logprobs": 0, "return_tokens_as_token_ids": True} | case.options
        body |= grammar(case.regex) if case.regex else {}
        headers = {"X-data-parallel-rank": replica}
        response = server.http.post("/v1/completions", json=body, headers=headers)
        assert response.status_code == 200, response.text
        return case, response.json()["choices"]

    with ThreadPoolExecutor(len(TRAFFIC) * len(REPLICAS)) as pool:
        answers = [pool.submit(ask, case, replica) for case in TRAFFIC for replica in REPLICAS]
    for case, choices in (each.result() for each in answers):
        assert len(choices) == case.options.get("n", 1)
        for reported in (choice["logprobs"] for choice in choices):
            tokens = [int(each.removeprefix("token_id:")) for each in reported["tokens"]]
            model = llama if case.adapter is None else adapters[case.adapter]
            case.check(model, tokens, reported["token_logprobs"])
    assert len(server.descendants("ipc.child")) == len(REPLICAS)
    counters = ["vllm:num_preemptions_total"]
    if not sdk.IS_V0:
        counters += ["vllm:prefix_cache_hits_total", "vllm:spec_decode_num_accepted_tokens_total"]
    for replica in REPLICAS:
        labels = {} if sdk.IS_V0 else {"engine": replica}
        assert all(server.metric(name, **labels) for name in counters)
        # The prompts are longer than a chunk, so each takes several calls.
        prefills = server.metric("neuron:graph_calls_total", graph="prefill", **labels)
        assert prefills > len(TRAFFIC)


def test_failed_requests_learn_why_and_their_neighbours_finish(server, llama):
    regexes = failing.FAILS_AT_ONCE, failing.FAILS_LATER
    ways = [grammar(regex) | failing.ONLY_DIGITS for regex in regexes]
    ways += [] if failing.SPECULATION_REFUSES_IT else [IMPOSSIBLE]
    bodies = [
        (route, {"model": "m", "max_tokens": 9, "n": n, "stream": stream} | given | options)
        for route, given in ROUTES.items()
        for options in ways
        for n in (1, 2)
        for stream in (False, True)
    ]

    def ask(index):
        route, body = bodies[index]
        headers = {"X-Request-Id": f"job{index}_parallel_sample_7"}
        return server.http.post(route, json=body, headers=headers)

    with ThreadPoolExecutor(len(bodies) + 3) as pool:
        neighbours = {n: pool.submit(server.complete, prompt(n), 30) for n in (3, 4, 5)}
        responses = list(pool.map(ask, range(len(bodies))))
    for (route, body), response in zip(bodies, responses, strict=True):
        if response.status_code == 200:  # It had begun to stream.
            assert body["stream"], (route, body, response.text)
            assert NO_TOKEN_LEFT in events(response)[-1]["error"]["message"]
        else:
            assert response.status_code == 400 and NO_TOKEN_LEFT in response.text, response.text
    for length, answer in neighbours.items():
        assert answer.result() == llama.greedy(prompt(length), 30)
    assert server.is_healthy()
    wait_for(lambda: not server.metric("vllm:num_requests_running"), 30)


def test_output_that_is_not_finite_is_the_servers_fault(server, llama):
    for route, given in ROUTES.items():
        for stream in False, True:
            response = server.http.post(route, json={"model": "huge", "stream": stream} | given)
            assert response.status_code == (400 if sdk.IS_V0 else 500), response.text
            assert "not finite" in response.text
    assert server.complete(prompt(9), 4) == llama.greedy(prompt(9), 4)


def test_sigterm_under_load_ends_every_request_and_then_the_server(server):
    clients, samples, tokens = 16, 32, 100  # Far more than fits in the time that they are given.

    def ask(index):
        route, given = list(ROUTES.items())[index % 2]
        body = {"model": "m", "n": samples, "max_tokens": tokens, "ignore_eos": True} | given
        return server.http.post(route, json=body | {"stream": index % 4 > 1}, timeout=60)

    def in_the_engine():
        return sum(server.metric(f"vllm:num_requests_{each}") for each in ("running", "waiting"))

    family = server.descendants()
    with ThreadPoolExecutor(clients) as pool:
        responses = pool.map(ask, range(clients))
        wait_for(lambda: in_the_engine() > (clients - 1) * samples, 60)
        server.process.terminate()
        endings = []
        for response in responses:
            is_stream = response.headers["content-type"].startswith("text/event-stream")
            last = (events(response) if is_stream else [response.json()])[-1]
            if "error" in last:
                assert last["error"]["code"] >= 500 and last["error"]["message"], last
                endings.append("error")
            else:  # 0.35 aborts what is still running.
                endings.append(last["choices"][-1]["finish_reason"])
    assert set(endings) <= {"length", "abort", "error"} and set(endings) != {"length"}
    assert server.process.wait(30) == 0
    assert_gone(family)


@pytest.mark.slow  # It needs a server of its own.
def test_a_failed_embedding_learns_why(llama, tmp_path):
    flags = flags_of({"dtype": "float32", "max_model_len": 64} | failing.EMBED)
    prompts = [[5, OVERFLOWING_TOKEN] if index % 2 else prompt(2 + index) for index in range(8)]
    with serve(failing.overflowing(llama).path, "cpu", tmp_path, *flags) as server:

        def ask(given):
            return server.http.post("/v1/embeddings", json={"model": "m", "input": given})

        with ThreadPoolExecutor(len(prompts)) as pool:
            responses = list(pool.map(ask, prompts))
        if "/v2/embed" in routes.listed(server):
            cohere = server.http.post("/v2/embed", json={"model": "m", "texts": ["one"]}).json()
            expected = ask("one").json()["data"][0]["embedding"]
            assert cohere["embeddings"]["float"][0] == pytest.approx(expected, abs=1e-4)
        assert server.is_healthy()
    for given, response in zip(prompts, responses, strict=True):
        if OVERFLOWING_TOKEN in given:
            assert response.status_code == (400 if sdk.IS_V0 else 500)
            assert "not finite" in response.text
        else:
            state = llama.hf.model(torch.tensor([given]))[0][0, -1]
            expected = (state / state.norm()).tolist()
            assert response.json()["data"][0]["embedding"] == pytest.approx(expected, abs=1e-4)
