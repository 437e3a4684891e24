"""Every query that the chart ships, on a real Prometheus that scrapes a real server."""

import math
import re
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from tests.support import failing, manual, sdk
from tests.support.models import prompt
from tests.support.monitoring import ADAPTER, ALERTS, DASHBOARD, RULES, program
from tests.support.server import free_port, serve, wait_for
from vllm_neuron.frameworks.registry import NXDI

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sdk.IS_V0 or sdk.IS_REAL, reason="it needs V1, and the stand-in's faults"),
]
GRAFANA = {"$job": "vllm-neuron", "$model": "m", "$__rate_interval": "5m"}


@contextmanager
def prometheus(server, folder):
    """Yields a client of a Prometheus that has the manual's configuration, and a pod's labels."""
    config = yaml.safe_load(manual.blocks(manual.CHECKOUT / "docs/monitoring.md")[1][1])
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [
        {
            "targets": [server.url.removeprefix("http://")],
            "labels": {"namespace": "default", "pod": "a"},
        }
    ]
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    (folder / ALERTS.name).symlink_to(ALERTS)
    address = f"127.0.0.1:{free_port()}"
    flags = (
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    )
    process = subprocess.Popen([program("prometheus"), *flags], cwd=folder)
    try:
        with httpx.Client(base_url=f"http://{address}/api/v1") as client:
            yield client
    finally:
        process.kill()
        process.wait()


def test_every_query_finds_its_series_and_real_faults_raise_their_alerts(llama, tmp_path):
    sdk.require(NXDI)
    flags = "--served-model-name", "m", "--dtype", "float32", "--max-model-len", "128"
    env = {"VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path), "SDK_ON_CPU_WRONG": "masks"}
    with (
        serve(llama.path, "child", tmp_path, *flags, "--max-num-seqs", "3", env=env) as server,
        prometheus(server, tmp_path) as client,
    ):

        def ask(query):
            for name, value in GRAFANA.items():
                query = query.replace(name, value)
            with suppress(httpx.ConnectError):
                reply = client.get("query", params={"query": query})
                assert reply.status_code in (200, 503), reply.text  # It gives 503 while it starts.
                return reply.json()["data"]["result"] if reply.is_success else []

        def values(query):
            return [float(each["value"][1]) for each in ask(query)]

        # A rate needs a scrape before the traffic, and most series begin with the first request.
        given = prompt(70)
        server.complete(given, 4)
        wait_for(lambda: ask("neuron:fallbacks_total") and ask("http_requests_total"))
        server.descendants("ipc.child")[0].kill()
        for tokens in given + prompt(3), given + prompt(9):
            assert server.complete(tokens, 6) == llama.greedy(tokens, 6)
        body = {"model": "m", "prompt": prompt(5)} | failing.IMPOSSIBLE
        assert server.http.post("/v1/completions", json=body).status_code == 400

        # The last one is pending, as it waits five minutes.
        wanted = {"NeuronFallback", "NeuronDeviceRestarted", "NeuronRequestsFail"}
        wait_for(lambda: {each["metric"]["alertname"] for each in ask("ALERTS")} == wanted, 60)
        assert [each["metric"]["step"] for each in ask("neuron:fallbacks_total")] == ["host masks"]
        assert values("neuron:max_sequences") == [3]

        queries = [each["expr"] for panel in DASHBOARD["panels"] for each in panel["targets"]]
        for query in *queries, *ADAPTER.values():
            assert any(map(math.isfinite, values(query))), query
        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert [each["metric"][label] for each in ask(series)] == [
                GRAFANA["$" + variable["name"]]
            ]

        # A rule that is quiet may just have a wrong name in it. No request here has had a 5xx.
        for rule in RULES.values():
            for selector in re.findall(r"[\w:]+{.*?}", rule["expr"].replace("5xx", "4xx")):
                assert ask(selector), selector
        (group,) = client.get("rules").json()["data"]["groups"]
        assert {each["name"]: each["health"] for each in group["rules"]} == dict.fromkeys(
            RULES, "ok"
        )
