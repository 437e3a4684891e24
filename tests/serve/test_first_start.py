"""A first start with default flags, on a compiler and a device that go wrong."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import sdk
from tests.support.engines import variables
from tests.support.models import prompt
from tests.support.server import Server, free_port, serve, wait_for
from vllm_neuron.device.spec import HOST_SAMPLING, SLOT_CACHE
from vllm_neuron.frameworks.registry import NXDI

pytestmark = pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's faults")

PROJECT = Path(__file__).parents[2]
CRASH, WRONG = "SDK_ON_CPU_COMPILE_FAILS", "SDK_ON_CPU_WRONG"
SLOTS, KERNEL, HOST = "prefix caching and chunked", "attention kernel is off", "The host samples"


@pytest.mark.parametrize(
    ("fault", "flags", "gives_up"),
    [
        ({CRASH: "paged,kernel,exact,sampler"}, [], [SLOTS, KERNEL, HOST]),
        pytest.param({CRASH: "paged"}, [], [SLOTS], marks=pytest.mark.slow),
        # The default paged cache prefills in chunks that are too short for the kernel.
        pytest.param({CRASH: "kernel"}, [], [KERNEL] * sdk.IS_V0, marks=pytest.mark.slow),
        pytest.param(
            {CRASH: "kernel"}, ["--no-enable-prefix-caching"], [KERNEL], marks=pytest.mark.slow
        ),
        pytest.param({CRASH: "exact,sampler"}, [], [HOST], marks=pytest.mark.slow),
        pytest.param({WRONG: "tokens"}, [], [HOST], marks=pytest.mark.slow),
    ],
    ids=["all", "paged", "kernel", "kernel-slots", "sampler", "wrong-ids"],
)
def test_it_equals_hugging_face_and_compiles_once(models, tmp_path, fault, flags, gives_up):
    sdk.require(NXDI)
    # vLLM runs a float32 checkpoint in half precision, whose tokens are not Hugging Face's.
    flags = [*flags, "--served-model-name", "m", "--dtype", "float32"]
    model, graphs = models.get("llama", max_position_embeddings=4096), tmp_path / "graphs"
    env = fault | {"VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path), "SDK_ON_CPU_GRAPH_LOG": graphs}
    expected = {each for each in gives_up if not (sdk.IS_V0 and each == SLOTS)}
    for is_first in True, False:
        graphs.write_text("")
        with serve(model.path, "neuron", tmp_path, *flags, env=env) as server:
            for tokens in prompt(5), prompt(700), prompt(700) + prompt(9):
                assert server.complete(tokens, 6) == model.greedy(tokens, 6)
            assert {each for each in (SLOTS, KERNEL, HOST) if each in server.log} == expected
            for text, step in (SLOTS, SLOT_CACHE), (HOST, HOST_SAMPLING):
                assert server.metric("neuron:fallbacks_total", step=step) == (text in expected)
        assert bool(graphs.read_text()) == is_first


def test_compile_falls_back_and_cache_show_tells_it(llama, tmp_path):
    sdk.require(NXDI)
    env = os.environ | variables("neuron") | {"VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path)}

    def run(*words):
        command = [Path(sys.executable).with_name("vllm-neuron"), *words]
        return subprocess.check_output(command, env=env | {CRASH: "exact,sampler"}, text=True)

    report = json.loads(run("compile", llama.path, "--max-model-len", "64", "--json"))
    steps = ["host masks", "plain graphs", "host sampling"]
    assert [each["step"] for each in report["fallbacks"]] == steps
    shown = run("cache", "show", Path(report["builds"][0]).name)
    assert f"Fallback: {HOST}" in shown and "NCC_IXCG856" in shown


@pytest.mark.skipif(sdk.VLLM < "0.16" or sdk.IS_V0, reason="this release sets no limit")
@pytest.mark.parametrize(("chosen", "seconds"), [(None, 86400), ("50", 50)])
def test_api_servers_wait_for_a_long_compile(chosen, seconds):
    name = "VLLM_ENGINE_READY_TIMEOUT_S"
    env = {key: value for key, value in os.environ.items() if key != name}
    code = f"import vllm.v1.engine.core_client as client; print(client.{name})"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=env | ({name: chosen} if chosen else {}), text=True
    )
    assert output.split()[-1] == str(seconds)


@pytest.mark.slow
def test_make_demo_and_make_serve_in_a_read_only_folder(tmp_path):
    """The environment is not activated, so its programs are not on PATH."""
    sdk.require(NXDI)
    # A mount of its own is read-only for root too.
    script = 'mount --bind -o ro "$0" "$0" && cd "$0" && ! touch written && exec "$@"'
    read_only = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, PROJECT]
    if not shutil.which("unshare") or subprocess.run([*read_only, "true"]).returncode:
        pytest.skip("no mount namespace can be made here")
    env = os.environ | variables("neuron") | {"VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path)}
    env["PATH"] = os.defpath
    del env["VLLM_ENABLE_V1_MULTIPROCESSING"], env["VLLM_NEURON_CPU_MODE"]
    make = [*read_only, "make", f"VLLM={sdk.VLLM}"]
    shown = subprocess.check_output([*make, "demo"], env=env, text=True)
    assert f"on {NXDI} in" in shown and "'The capital of France is' -> ' Paris" in shown
    port, log = free_port(), tmp_path / "log"
    with log.open("w") as output:
        command = [*make, "serve", f"ARGS=--host 127.0.0.1 --port {port}"]
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    server = Server(process, port, log)
    try:
        wait_for(lambda: server.is_healthy() or process.poll() is not None, 1500)
        body = {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
        answer = server.http.post("/v1/completions", json=body).json()
        assert answer["choices"][0]["text"].startswith(" Paris")
        assert f"on {NXDI} in" in server.log
    finally:
        for each in server.descendants():
            each.kill()
        process.wait()
