"""A real `vllm serve` on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import variables

START_SECONDS = 3600 if Path("/dev/neuron0").exists() else 420  # A real compile is slow.


class Server:
    def __init__(self, process, port, log, path=None):
        """``path`` is a Unix socket, through which a server on another host is reached."""
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        # By default both sides drop an idle connection after 5 s, and a request can fall between.
        limits = httpx.Limits(keepalive_expiry=1)
        transport = httpx.HTTPTransport(uds=path, limits=limits)
        self.http = httpx.Client(base_url=self.url, timeout=900, transport=transport)
        self._log = log

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def is_healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def descendants(self, word=""):
        """Those with ``word`` in their command line."""
        found = []
        with suppress(psutil.NoSuchProcess):
            for each in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    found += [each] if word in " ".join(each.cmdline()) else []
        return found

    def metric(self, name, **labels):
        families = text_string_to_metric_families(
            self.http.get("/metrics", follow_redirects=True).text
        )
        samples = (each for family in families for each in family.samples if each.name == name)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def complete(self, tokens, count, **options):
        """Token ids, which the server spells out in its logprobs."""
        body = {"model": "m", "prompt": tokens, "max_tokens": count, "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": 0, "return_tokens_as_token_ids": True}
        response = self.http.post("/v1/completions", json=body | options)
        assert response.status_code == 200, response.text
        spelt = response.json()["choices"][0]["logprobs"]["tokens"]
        return [int(each.removeprefix("token_id:")) for each in spelt]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def launched(model, where, folder, *flags, env=None, host=None, prefix=()):
    """Starts `vllm serve`, and does not wait for it.

    ``host`` is one of ``two_hosts``, and ``prefix`` is put before the command.
    """
    port, log, path = free_port(), folder / "server.log", host and str(folder / "http")
    environment = os.environ | variables(where) | (host.variables if host else {}) | (env or {})
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *flags]
    address = ["--uds", path] if host else ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*(host.prefix if host else prefix), *command, *address],
            env=environment,
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Server(process, port, log, path)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serve(model, where, folder, *flags, seconds=START_SECONDS, **surroundings):
    with launched(model, where, folder, *flags, **surroundings) as server:
        deadline = time.monotonic() + seconds
        while not server.is_healthy():
            assert server.process.poll() is None and time.monotonic() < deadline, server.log[-6000:]
            time.sleep(0.3)
        yield server
        family = server.descendants()
        server.process.terminate()
        assert_gone(family)


def assert_gone(processes, seconds=40):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(is_alive, processes)), seconds)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found
