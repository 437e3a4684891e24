"""The Dockerfile's own entry point and health check, as processes around a real server."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import chart, sdk
from tests.support.engines import variables
from tests.support.models import prompt
from tests.support.server import START_SECONDS, Server, assert_gone, free_port, wait_for

DOCKERFILE = (Path(__file__).parents[2] / "docker" / "Dockerfile").read_text()
SIZES = {"dtype": "float32", "max-model-len": "128", "max-num-seqs": "2"}
FLAGS = [f"--{name}={value}" for name, value in SIZES.items()]


def instruction(name):
    """The command of an instruction, with this interpreter in place of the image's."""
    python, *words = json.loads(re.search(rf"^ *{name} (\[.*\])$", DOCKERFILE, re.MULTILINE)[1])
    assert python == "/opt/vllm/bin/python"
    return [sys.executable, *words]


def as_a_user():
    """A prefix under which even root must respect the permissions of files."""
    if os.getuid():
        return []
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
        return None
    return prefix


def environment_in(folder, where):
    """Its temporary folder stands for the container's, which holds the server's address."""
    (folder / "tmp").mkdir(parents=True)
    made = os.environ | variables(where) | {"TMPDIR": str(folder / "tmp")}
    made |= {"VLLM_CACHE_ROOT": sdk.fresh_cache(folder), "HF_HUB_OFFLINE": "1"}
    del made["VLLM_ENABLE_V1_MULTIPROCESSING"]
    return made | {"SAGEMAKER_MODEL_PATH": str(folder / "model")}


def check_health(environment):
    return subprocess.run(instruction("CMD"), env=environment, capture_output=True, text=True)


@contextmanager
def container(words, environment, port, folder):
    with (folder / "server.log").open("w") as output:
        process = subprocess.Popen(
            [*(as_a_user() or []), *instruction("ENTRYPOINT"), *words],
            env=environment,
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    server = Server(process, port, folder / "server.log")
    try:
        wait_for(lambda: process.poll() is not None or server.is_healthy(), START_SECONDS)
        assert process.poll() is None, server.log[-6000:]
        # Signals go to the container's first process, so that must have become vLLM.
        assert "vllm_neuron.container" not in psutil.Process(process.pid).cmdline()
        assert check_health(environment).returncode == 0
        yield server
        family = server.descendants()
        process.terminate()
        assert process.wait(30) == 0  # SageMaker waits for 30 s.
        assert_gone(family)
        stopped = check_health(environment)
        assert stopped.returncode == 1
        assert f"port {port}" in stopped.stderr
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_sagemaker_serves_prebuilt_graphs_from_a_read_only_folder(llama, tmp_path):
    packed = shutil.copytree(llama.path, tmp_path / "packed")
    build = {"NEURON_COMPILED_ARTIFACTS": str(packed / "neuron-build")}
    compiled = subprocess.run(
        [Path(sys.executable).with_name("vllm-neuron"), "compile", packed, *FLAGS],
        env=environment_in(tmp_path / "builder", "neuron") | build,
        capture_output=True,
        text=True,
    )
    assert compiled.returncode == 0, compiled.stderr[-6000:]
    # The endpoint is another machine: it has an empty cache, and the model at another path.
    shutil.rmtree(tmp_path / "builder")
    model = packed.rename(tmp_path / "model")
    for path in contents(model):
        path.chmod(path.stat().st_mode & ~0o222)
    before = contents(model)

    port, name = free_port(), "-a $(touch made) `touch made`; 'b'"
    environment = environment_in(tmp_path, "neuron") | {
        "SM_VLLM_HOST": "127.0.0.1",
        "SAGEMAKER_BIND_TO_PORT": str(port),
        "SM_VLLM_DTYPE": "float32",
        "SM_VLLM_SERVED_MODEL_NAME": name,
        "SM_VLLM_RETURN_TOKENS_AS_TOKEN_IDS": "true",
        "SM_VLLM_OVERRIDE_GENERATION_CONFIG": '{"max_new_tokens": 6}',
        "SM_VLLM_TRUST_REMOTE_CODE": "false",
        "SM_VLLM_REVISION": "",
    }
    with container(["serve"], environment, port, tmp_path) as server:
        assert server.http.get("/ping").status_code == 200
        body = {"prompt": prompt(20), "max_tokens": 9, "temperature": 0, "ignore_eos": True}
        answer = server.http.post("/invocations", json=body | {"logprobs": 0}).json()
        wanted = [f"token_id:{each}" for each in llama.greedy(prompt(20), 6)]
        assert (answer["model"], answer["choices"][0]["logprobs"]["tokens"]) == (name, wanted)

        chat = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
        events = server.http.post("/invocations", json=chat).text
        assert "chat.completion.chunk" in events
        assert events.endswith("data: [DONE]\n\n")
        # No variable gave the length, so it is the build's.
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 128
        assert server.metric("neuron:builds_total", source="compiled") == 0
    assert not list((tmp_path / "cache").rglob("vllm-neuron.json"))
    assert contents(model) == before
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("closed", ["", "config.json"])
def test_a_model_that_the_user_cannot_read(closed, tmp_path):
    if (prefix := as_a_user()) is None:
        pytest.skip("root reads every file, and setpriv cannot change that here")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").touch()
    (tmp_path / "model" / closed).chmod(0)
    command = [*prefix, *instruction("ENTRYPOINT"), "serve"]
    done = subprocess.run(command, env=environment_in(tmp_path, "cpu"), capture_output=True)
    (tmp_path / "model" / closed).chmod(0o700)
    assert done.returncode == 2
    assert b"--build-arg RUN_AS=0" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("form", ["flags", "config"])
def test_other_arguments_are_those_of_vllm_serve(form, llama, tmp_path):
    port = free_port()
    flags = SIZES | {"host": "127.0.0.1", "port": port, "served-model-name": "m"}
    (tmp_path / "flags.yaml").write_text(json.dumps(flags | {"model": llama.path}))
    words = [llama.path, *(f"--{name}={value}" for name, value in flags.items())]
    words = words if form == "flags" else ["--config", str(tmp_path / "flags.yaml")]
    # Only `serve` reads SageMaker's variables, and this one would be refused.
    environment = environment_in(tmp_path, "cpu") | {"SM_VLLM_UNKNOWN": "1", "VLLM_API_KEY": "k"}
    with container(words, environment, port, tmp_path) as server:
        body = {"model": "m", "prompt": prompt(5), "max_tokens": 1}
        assert server.http.post("/v1/completions", json=body).status_code == 401
        assert server.http.post("/invocations", json=body).status_code == 401
        server.http.headers["Authorization"] = "Bearer k"
        assert server.complete(prompt(5), 8) == llama.greedy(prompt(5), 8)


@pytest.mark.slow
@pytest.mark.skipif(sdk.VLLM != "0.35.0", reason="the chart's defaults are for the neuron image")
def test_the_charts_job_builds_what_its_server_needs_and_the_server_drains(llama, tmp_path):
    flags = SIZES | {"max-model-len": 512, "served-model-name": "m"}
    pods = chart.pods(chart.render(model=llama.path, flags=flags))
    job, pod = pods["compile"], pods["server"]
    environment = environment_in(tmp_path, "neuron")  # Its cache stands for the shared volume.
    program, *words = chart.container(job)["command"] + chart.arguments_of(job)
    compiled = subprocess.run(
        [Path(sys.executable).with_name(program), *words],
        env=environment | chart.variables_of(job),
        capture_output=True,
        text=True,
    )
    assert compiled.returncode == 0, compiled.stderr[-6000:]

    port = free_port()
    words = [*chart.arguments_of(pod), "--host=127.0.0.1", f"--port={port}"]
    with container(words, environment | chart.variables_of(pod), port, tmp_path) as server:
        assert server.complete(prompt(9), 8) == llama.greedy(prompt(9), 8)
        assert server.metric("neuron:builds_total", source="local") > 0
        assert server.metric("neuron:builds_total", source="compiled") == 0
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(server.complete, prompt(9), 500)
            wait_for(lambda: server.metric("vllm:num_requests_running"))
            assert not answer.done()
            server.process.terminate()
            assert len(answer.result()) == 500
        server.process.wait(30)
