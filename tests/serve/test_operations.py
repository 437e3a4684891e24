"""What a fleet does with a running server: probes, profiles, sleep, and every other route."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.support import routes, sdk
from tests.support.models import prompt, tokenizer
from tests.support.server import assert_gone, serve, wait_for
from vllm_neuron.compat.versions import RELEASE
from vllm_neuron.patches.routes import REFUSED

# This takes the place of the closed runtime's two functions, and leaves a file at each call.
RUNTIME = r"""
#include <stdio.h>
#include <stdlib.h>
static int mark(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NEURON_RT_INSPECT_OUTPUT_DIR"), name);
    return fclose(fopen(path, "w"));
}
int nrt_inspect_begin(void) { return mark("begun"); }
int nrt_inspect_stop(void) { return mark("stopped"); }
"""
KEYS = ["none"] if sdk.IS_V0 else ["first", "none"]  # The tests' OpenAI client sends the last.
HAS_BUDGETS = RELEASE >= (0, 24)
OPENING, CLOSING = "<", "/>"
HAS_ANTHROPICS_BUDGETS = RELEASE >= (0, 35)
LENGTH = 2560 if HAS_ANTHROPICS_BUDGETS else 128  # The smallest such budget is 1,024 tokens.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    (folder / "traces").mkdir()
    if shutil.which("cc") and not sdk.IS_REAL:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libnrt.so.1"]
        subprocess.run(command, input=RUNTIME, text=True, check=True)
    return folder


@pytest.fixture(scope="module")
def server(llama, folder):
    flags = (
        f"--served-model-name m --dtype float32 --max-model-len {LENGTH} --max-num-seqs 2".split()
    )
    flags += ["--hf-overrides", json.dumps({"max_position_embeddings": 4096})]
    flags += [] if sdk.IS_V0 else ["--enable-tokenizer-info-endpoint"]
    flags += ["--enable-sleep-mode", "--enable-lora", "--max-lora-rank", "8"]
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    env["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
    # /server_info asks uv for the installed packages.
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env |= {} if sdk.IS_REAL else {"LD_LIBRARY_PATH": str(folder)}
    if sdk.IS_V0:
        env["VLLM_TORCH_PROFILER_DIR"] = str(folder / "traces")
    else:
        config = {"profiler": "torch", "torch_profiler_dir": str(folder / "traces")}
        flags += ["--profiler-config", json.dumps(config | {"torch_profiler_with_stack": False})]
    if HAS_BUDGETS:
        marks = {"reasoning_start_str": OPENING, "reasoning_end_str": CLOSING}
        flags += ["--reasoning-config", json.dumps(marks)]
    flags += ["--root-path", "/proxy", "--api-key", *KEYS]
    flags += ["--allowed-origins", '["http://localhost"]']
    where = "child" if sdk.is_present() and sdk.FRAMEWORK != sdk.TNX else "cpu"
    with serve(llama.path, where, folder, *flags, env=env) as running:
        running.http.headers["Authorization"] = f"Bearer {KEYS[0]}"
        yield running


def test_one_block_of_the_log_says_what_was_chosen_and_why(server):
    block = "\n".join(server.log.partition("] Loaded /")[2].splitlines()[1:9])
    rows = dict(re.findall(r"  (\w+): +(.*)", block))
    assert list(rows) == "model framework cores cache length sequences sampler graphs".split(), (
        block
    )
    assert rows["length"] == f"{LENGTH} tokens (as you set)"
    assert rows["sequences"] == "2 at once (as you set)"
    assert "float32 weights (" in rows["framework"] and rows["cache"].endswith(")")
    assert re.search("compiled|reused", rows["graphs"])


def test_a_profile(server, llama, folder):
    assert server.http.post("/start_profile").status_code == 200
    assert server.http.post("/start_profile").status_code in (
        200,
        409,
    )  # It depends on the release.
    assert server.complete(prompt(5), 4) == llama.greedy(prompt(5), 4)
    assert server.http.post("/stop_profile").status_code == 200
    (trace,) = wait_for(lambda: list(Path(folder, "traces").glob("replica0*.gz")))

    def unpacked():
        with suppress(EOFError):  # vLLM 0.9.2 answers before the file is complete.
            return gzip.decompress(trace.read_bytes())

    names = {each.get("name") for each in json.loads(wait_for(unpacked))["traceEvents"]}
    phases = "plan and launch", "submit to the device", "wait for the device", "choose tokens"
    assert {f"neuron: {each}" for each in phases} <= names
    if server.descendants("ipc.child") and (folder / "libnrt.so.1").exists():
        assert {"begun", "stopped"} <= {each.name for each in Path(folder, "traces").iterdir()}


@pytest.mark.parametrize("level", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sleep_frees_the_device_and_the_answers_come_back(server, llama, adapters, level):
    body = {"lora_name": f"a{level}", "lora_path": adapters[0].path}
    assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200
    tokens, holders = prompt(70), server.descendants("ipc.child")
    assert server.complete(tokens, 6) == llama.greedy(tokens, 6)
    assert server.http.post("/sleep", params={"level": level}).status_code == 200
    assert_gone(holders)
    assert server.http.get("/is_sleeping").json()["is_sleeping"]
    body = {"lora_name": f"asleep{level}", "lora_path": adapters[1].path}
    assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200
    assert not server.descendants("ipc.child")
    assert server.http.post("/start_profile").status_code == 200
    assert server.http.post("/wake_up").status_code == 200
    assert server.http.post("/stop_profile").status_code == 200
    for child in server.descendants("ipc.child"):
        assert "NEURON_RT_INSPECT_ENABLE" not in child.environ()
    assert server.complete(tokens, 6) == llama.greedy(tokens, 6)
    assert server.complete(tokens, 6, model=f"a{level}") == adapters[0].greedy(tokens, 6)
    assert server.complete(tokens, 6, model=f"asleep{level}") == adapters[1].greedy(tokens, 6)


def test_the_deep_health_check_runs_a_step_and_harms_no_cache(server, llama):
    if "/health_generate" not in routes.listed(server):
        pytest.skip("this release has no such route")
    assert server.complete(prompt(70), 3) == llama.greedy(prompt(70), 3)
    before = server.metric("neuron:sampled_rows_total")
    assert server.http.get("/health_generate").status_code == 200
    assert server.complete(prompt(70), 3) == llama.greedy(prompt(70), 3)
    wait_for(lambda: server.metric("neuron:sampled_rows_total") == before + 4, 10)


@pytest.mark.skipif(not HAS_BUDGETS, reason="this release has no thinking budgets")
def test_a_thinking_budget(server, llama):
    opening, closing = (tokenizer().encode(each) for each in (OPENING, CLOSING))
    tokens = prompt(6) + opening + prompt(2, "thought")
    expected = llama.greedy(tokens, 3) + closing
    expected += llama.greedy(tokens + expected, 4)
    assert server.complete(tokens, len(expected), thinking_token_budget=5) == expected


@pytest.mark.skipif(not HAS_ANTHROPICS_BUDGETS, reason="this release does not pass the budget on")
def test_a_thinking_budget_as_anthropic_spells_it(server):
    """The prompt's own thinking has used the budget up, so the answer starts with its end."""
    messages = [{"role": "user", "content": OPENING + "#" * 1024}]
    body = {"model": "m", "max_tokens": 1025, "messages": messages, "stop_sequences": [CLOSING]}
    body["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    answer = server.http.post("/v1/messages", json=body).json()
    assert answer["usage"]["output_tokens"] == len(tokenizer().encode(CLOSING)), answer


def test_every_route_is_accounted_for(server):
    """A route that a new release adds fails here, until it has been tried and listed."""
    known = [*routes.WORKING, *routes.TRIED_ELSEWHERE, *routes.IRRELEVANT, *REFUSED]
    found = routes.declared() | routes.listed(server).keys()
    assert len(found) > 25 and not sorted(found - set(known))
    assert len(known) == len(set(known))
    for path, file in routes.TRIED_ELSEWHERE.items():
        assert f'"{path.partition("{")[0]}' in Path(__file__).parents[2].joinpath(file).read_text()


def test_without_the_key_only_health_checks_the_version_and_metrics_answer(server):
    # The log also has the routes that the schema leaves out.
    logged = re.findall(r"Route: (/\S*), Methods: ([A-Z, ]*[A-Z])", server.log)
    known = {path: ["POST"] for path in (*routes.declared(), *REFUSED, "/later", "/healthy")}
    known |= {path: methods.split(", ") for path, methods in logged} | routes.listed(server)
    assert {"/invocations", "/openapi.json"} <= known.keys()
    with httpx.Client(base_url=server.url, follow_redirects=True, timeout=60) as stranger:
        for root in "", "/proxy":
            statuses = {
                (path, stranger.request(method, root + path).status_code)
                for path, methods in known.items()
                for method in methods
            }
            allowed = "/health", "/health_generate", "/ping", "/version", "/metrics", "/load"
            answering = {(path, status) for path, status in statuses if status != 401}
            assert answering == {(path, 200) for path in allowed if path in known}


def test_keys_and_preflights(server):
    def status(method, **headers):
        body = routes.WORKING["/invocations"]
        url = f"{server.url}/proxy/invocations"
        return httpx.request(method, url, json=body, headers=headers, timeout=60).status_code

    for key in KEYS:
        assert status("POST", Authorization=f"Bearer {key}") == 200
    for wrong in "Bearer", "Bearer non", "Basic none", "none":
        assert status("POST", Authorization=wrong) == 401
    preflight = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    assert status("OPTIONS", **preflight) == 200
    assert status("POST", **preflight) == status("OPTIONS") == 401


def test_the_routes_that_work(server, llama):
    listed, failures = routes.listed(server), {}
    for path, body in routes.WORKING.items():
        for method in listed.get(path, ()):
            # The server drops the connection after an error, which would hide the next answer.
            options = {"headers": {"Connection": "close"}, "follow_redirects": True}
            response = server.http.request(method, path, json=body, **options)
            if response.status_code != 200:
                failures[path] = response.text
    assert not failures
    assert server.complete(prompt(9), 4) == llama.greedy(prompt(9), 4)


@pytest.mark.skipif(sdk.IS_V0, reason="this release has none of them")
def test_the_routes_that_are_refused(server, llama):
    for path, remedy in REFUSED.items():
        response = server.http.post(path, json={"new_data_parallel_size": 2})
        assert response.status_code == 400 and remedy in response.json()["error"]["message"]
    assert server.complete(prompt(9), 4) == llama.greedy(prompt(9), 4)


@pytest.mark.skipif(sdk.IS_V0, reason="this release has no such routes")
def test_a_stored_response_is_read_and_cancelled(server):
    body = {"model": "m", "input": "one", "max_output_tokens": 100, "background": True}
    name = server.http.post("/v1/responses", json=body).json()["id"]
    assert server.http.post(f"/v1/responses/{name}/cancel").status_code == 200
    assert server.http.get(f"/v1/responses/{name}").json()["status"] == "cancelled"


def test_adapters_come_and_go_by_vllms_routes_and_by_sagemakers(server, llama, adapters):
    tokens, adapter = prompt(8), adapters[1]
    body = {"lora_name": "b", "lora_path": adapter.path}
    assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200
    assert server.complete(tokens, 4, model="b") == adapter.greedy(tokens, 4)
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "b"}).status_code == 200
    if "/adapters" in routes.listed(server):
        assert server.http.post("/adapters", json={"name": "b", "src": adapter.path}).is_success
        assert server.complete(tokens, 4, model="b") == adapter.greedy(tokens, 4)
        assert server.http.delete("/adapters/b").is_success
    assert "b" not in [each.id for each in server.client.models.list()]


@pytest.mark.slow  # vLLM offers these routes only for a few architectures.
@pytest.mark.skipif(RELEASE < (0, 35), reason="this release has no such routes")
def test_decisions(models, tmp_path):
    predicate = {"type": "predicate", "instructions": "two"}
    choice = {"type": "choice", "instructions": "two", "criteria": {"a": "three", "b": "four"}}
    # Each label must be one token, which takes a real tokenizer.
    flags = "--served-model-name", "m", "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"
    with serve(models.get("qwen3", vocab_size=49152).path, "cpu", tmp_path, *flags) as server:
        body = {"model": "m", "input": "one", "questions": [predicate]}
        decided = server.http.post("/v1/decisions", json=body)
        chosen = server.http.post(
            "/v1/systemone", json={"state": "one", "questions": {"q": choice}}
        )
    assert decided.is_success and chosen.is_success, decided.text + chosen.text
    assert 0 < decided.json()["answers"][0]["probability"] < 1
    assert sum(chosen.json()["answers"]["q"]["probabilities"].values()) == pytest.approx(1)
