"""The alerts and the autoscaler's queries, on made-up series under `promtool test rules`."""

import re
import subprocess

import pytest
import yaml

from tests.support.monitoring import ADAPTER, ALERTS, RULES, program

JOB = 'job="vllm-neuron"'
A, B = (f'{JOB}, instance="{name}"' for name in "ab")
ENDED = 'vllm:request_success_total{{{}, model_name="m", finished_reason="{}"}}'.format
# For each alert: the series, which have a value a minute; the minutes at which it must be quiet; a
# minute at which it fires; and its labels then. Server b is always well.
CASES = [
    ("NeuronNoServer", {f"up{{{A}}}": "0x40", f"up{{{B}}}": "1x20 0x19"}, [20, 24], 27, JOB),
    ("NeuronNoServer", {f"up{{{A}}}": "1x9 stale", 'up{job="other"}': "1x30"}, [9, 13], 16, JOB),
    ("NeuronServerDown", {f"up{{{A}}}": "0x99", f"up{{{B}}}": "0x60 1x38"}, [60, 89], 91, A),
    (
        "NeuronFallback",
        {f'neuron:fallbacks_total{{{A}, step="slot cache"}}': "_x5 1x200"},
        [4],
        200,
        f'{A}, step="slot cache"',
    ),
    (
        "NeuronDeviceRestarted",
        {
            f"neuron:device_restarts_total{{{A}}}": "0x9 1x60",
            f"neuron:device_restarts_total{{{B}}}": "3x9 0x60",  # A new server counts from 0.
        },
        [9, 45],
        11,
        A,
    ),
    (
        "NeuronRequestsFail",
        {ENDED(A, "stop"): "0+200x60", ENDED(A, "error"): "0+1x30 40+10x29"},
        [30, 34],
        45,
        f'{JOB}, model_name="m"',
    ),
    (
        "NeuronServerErrors",
        {
            f'http_requests_total{{{A}, status="4xx"}}': "0+200x60",
            f'http_requests_total{{{A}, status="5xx"}}': "0+1x30 40+10x29",
        },
        [30, 34],
        45,
        JOB,
    ),
    (
        "NeuronRequestsWait",
        {f'vllm:num_requests_waiting{{{A}, model_name="m"}}': "9x10 0 2x30"},
        [10, 20],
        28,
        f'{JOB}, model_name="m"',
    ),
    (
        "NeuronCacheTooSmall",
        {
            f"vllm:num_preemptions_total{{{A}}}": "0x20 1+1x40",
            f"vllm:num_preemptions_total{{{B}}}": "0x20 50x40",  # One burst is no trouble.
        },
        [20, 30],
        40,
        A,
    ),
]


def passes(folder, series, **checks):
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    tests = [{"interval": "1m", "input_series": inputs, **checks}]
    (file := folder / "test.yaml").write_text(
        yaml.dump({"rule_files": [str(ALERTS)], "tests": tests})
    )
    done = subprocess.run([program("promtool"), "test", "rules", file], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_every_alert_has_a_case_and_is_in_the_manual():
    assert {case[0] for case in CASES} == RULES.keys()
    page = (ALERTS.parents[4] / "docs" / "monitoring.md").read_text()
    assert re.findall(r"(?m)^\| `(Neuron\w+)`", page) == list(RULES)


@pytest.mark.parametrize(("name", "series", "quiet", "firing", "labels"), CASES)
def test_an_alert_fires_only_when_it_should(tmp_path, name, series, quiet, firing, labels):
    labels = dict(re.findall(r'(\w+)="(.*?)"', labels))
    texts = {
        key: re.sub(r"{{ \$labels\.(\w+) }}", lambda found: labels[found[1]], text)
        for key, text in RULES[name]["annotations"].items()
    }
    fired = {"exp_labels": labels | RULES[name]["labels"], "exp_annotations": texts}
    checks = [
        {"alertname": name, "eval_time": f"{minute}m", "exp_alerts": [fired] * (minute == firing)}
        for minute in (*quiet, firing)
    ]
    passes(tmp_path, series, alert_rule_test=checks)


def test_the_load_is_that_of_the_batch_or_the_cache(tmp_path):
    names = "vllm:num_requests_running", "neuron:max_sequences", "vllm:kv_cache_usage_perc"
    pods = {  # The values of those series for each engine, and the load.
        "full-batch": ([(8, 8, 0.125)], 1),
        "full-cache": ([(2, 8, 0.875)], 0.875),
        "two-engines": ([(8, 8, 0.25), (4, 8, 0.25)], 0.75),
        "before-its-first-step": ([(0, "_", 0)], 0),
        "on-vllm-0.9.2": ([(4, 8, "_")], 0.5),
    }
    series = {
        f'{name}{{namespace="default", pod="{pod}", engine="{engine}"}}': f"{value}x5"
        for pod, (engines, _) in pods.items()
        for engine, values in enumerate(engines)
        for name, value in zip(names, values, strict=True)
    }
    loads = [{"labels": f'{{pod="{pod}"}}', "value": load} for pod, (_, load) in pods.items()]
    check = {"expr": ADAPTER["vllm_load"], "eval_time": "4m", "exp_samples": loads}
    passes(tmp_path, series, promql_expr_test=[check])
