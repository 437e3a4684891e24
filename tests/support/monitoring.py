"""The files for Prometheus and Grafana that the chart ships, and the programs that test them."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support import chart

_FOLDER = chart.CHART / "monitoring"
ALERTS = _FOLDER / "alerts.yaml"
(_GROUP,) = yaml.safe_load(ALERTS.read_text())["groups"]
RULES = {each["alert"]: each for each in _GROUP["rules"]}
DASHBOARD = json.loads((_FOLDER / "dashboard.json").read_text())
# Each metric's query, as prometheus-adapter fills it in for the pods of one namespace.
ADAPTER = {
    each["name"]["as"]: re.sub(
        r"<<\.(\w+)>>",
        lambda found: {"GroupBy": "pod", "LabelMatchers": 'namespace="default"'}[found[1]],
        each["metricsQuery"],
    )
    for each in yaml.safe_load((_FOLDER / "adapter.yaml").read_text())["rules"]["custom"]
}


def program(name):
    """Returns the path of prometheus or promtool."""
    if not (path := chart.find("prometheus")):
        pytest.skip("Prometheus is not installed, and apt does not know it")
    return Path(path).with_name(name)
