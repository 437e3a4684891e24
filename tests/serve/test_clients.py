"""Many HTTP clients at once, some of them bad."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import sdk
from tests.support.models import VOCABULARY, prompt
from tests.support.server import serve

BAD = [
    {"prompt": [5] * 80},
    {"prompt": [5, VOCABULARY + 7]},
    {"prompt": [5, -3]},
    {"prompt": ""},
    {"temperature": -1},
    {"temperature": "inf"},
    {"logit_bias": {"99999": 5}},
    {"allowed_token_ids": [VOCABULARY]},
    {"logprobs": 500},
    {"model": "another"},
    *[{"vllm_xargs": {"nnsight_mediator": "a pickle"}}] * (not sdk.IS_V0),
]
WHERE = "neuron" if sdk.is_present() else "cpu"
HAS_CHILD = WHERE == "neuron" and sdk.IN_CHILD


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(llama, folder):
    flags = ["--served-model-name", "m", "--max-model-len", "64", "--max-num-seqs", "4"]
    flags += ["--dtype", "float32"]
    flags += ["--block-size", "16", "--enable-auto-tool-choice", "--tool-call-parser", "pythonic"]
    env = {}
    if not HAS_CHILD:
        flags += ["--worker-cls", "tests.support.hanging.HangingWorker"]
        paths = os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])
        env = {"VLLM_NEURON_STEP_TIMEOUT": "20", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with serve(llama.path, WHERE, folder, *flags, env=env) as running:
        yield running


def test_sixteen_clients_with_hang_ups_and_bad_requests(server, llama):
    def client(index):
        answers = []
        for turn in range(3):
            body = {"model": "m", "prompt": prompt(4 + index, turn), "max_tokens": 40}
            if (index + turn) % 3 == 0:
                streamed = body | {"stream": True, "ignore_eos": True}
                with server.http.stream("POST", "/v1/completions", json=streamed) as response:
                    assert next(response.iter_lines()).startswith("data:")
            bad = body | BAD[(index + 3 * turn) % len(BAD)] | {"stream": turn == 1}
            response = server.http.post("/v1/completions", json=bad)
            assert 400 <= response.status_code < 500, (bad, response.text)
            answers.append((body["prompt"], server.complete(body["prompt"], 5 + index)))
        return answers

    with ThreadPoolExecutor(16) as pool:
        for index, answers in enumerate(pool.map(client, range(16))):
            for given, tokens in answers:
                assert tokens == llama.greedy(given, 5 + index)
    assert server.is_healthy()


def test_echo_with_logprobs(server, llama):
    given = prompt(12)
    choice = server.client.completions.create(
        model="m", prompt=given, echo=True, logprobs=1, max_tokens=1, temperature=0
    ).choices[0]
    expected = llama.logits(given).log_softmax(-1)[range(11), given[1:]].tolist()
    assert choice.logprobs.token_logprobs[1:12] == pytest.approx(expected, abs=1e-4)


def test_a_tool_call_beside_a_plain_request(server, llama):
    schema = {
        "type": "object",
        "properties": {"c": {"enum": ["red"]}},
        "required": ["c"],
        "additionalProperties": False,
    }
    from tests.support.models import tokenizer

    with ThreadPoolExecutor() as pool:
        plain = pool.submit(server.complete, prompt(9), 50)
        reply = server.client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": "hi"}],
            tools=[{"type": "function", "function": {"name": "paint", "parameters": schema}}],
            tool_choice={"type": "function", "function": {"name": "paint"}},
            temperature=0,
            # A random model would fill its turn with the white space that JSON allows.
            logit_bias=dict.fromkeys(map(str, tokenizer().encode('{":}')), 50),
        )
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"c": "red"}
    assert plain.result() == llama.greedy(prompt(9), 50)


@pytest.mark.skipif(HAS_CHILD, reason="a child that hangs is restarted")
def test_a_hung_device_ends_the_server_with_the_cause_and_a_status(server, folder):
    def ask(stream):
        body = {"model": "m", "prompt": prompt(5), "stream": stream}
        return server.http.post("/v1/completions", json=body, timeout=90)

    (folder / "hang").touch()
    with ThreadPoolExecutor() as pool:
        for response in pool.map(ask, (False, True)):
            assert response.status_code >= 500 or response.text.startswith('data: {"error"')
    assert not server.is_healthy()
    assert server.process.wait(90) > 0
    assert "Timeout (0:00:20)!" in server.log and "in _within_step_timeout" in server.log
    assert "in hanging_submit" in server.log


@pytest.mark.skipif(not HAS_CHILD, reason="the test above has ended the server")
def test_a_fatal_error_ends_the_server_with_a_status(server):
    engine = max(
        server.descendants(),
        key=lambda each: each.memory_info().rss * (each.ppid() == server.process.pid),
    )
    engine.kill()
    assert server.process.wait(90) > 0
