"""The Helm chart as real Helm renders it, and what a kubelet would make of its containers."""

import functools
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "docker" / "helm" / "vllm-neuron"
REQUIRED = {"image": {"repository": "registry.invalid/vllm-neuron"}, "model": "a/model"}


class RefusedError(Exception):
    """Helm refused the values."""


class _Quoting(yaml.SafeDumper):
    """PyYAML would leave a text such as 1e3 bare, and Helm would read a number."""


_Quoting.add_representer(
    str, lambda d, text: d.represent_scalar("tag:yaml.org,2002:str", text, '"')
)


@functools.cache
def find(program):
    """The Makefile installs it if it can. HELM or PROMETHEUS names another."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    command = ["make", "--silent", program]
    path = subprocess.check_output(command, cwd=CHECKOUT, env=variables, text=True).strip()
    return path and str(CHECKOUT / path if "/" in path else path)


def render(*options, release="demo", **values):
    """Returns the chart's objects. Helm's `template` command contacts no cluster."""
    if not (helm := find("helm")):
        pytest.skip("neither helm nor micromamba is installed, so the chart is not tested")
    done = subprocess.run(
        [helm, "template", release, CHART, "--values", "-", *options],
        input=yaml.dump(REQUIRED | values, Dumper=_Quoting),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RefusedError(done.stderr)
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def the(objects, kind):
    (found,) = of_kind(objects, kind)
    return found


def pods(objects):
    """Returns each pod template under the name of its container: compile, server or follower."""
    found = [each["spec"]["template"] for each in objects if each["kind"] in ("Job", "Deployment")]
    for each in of_kind(objects, "LeaderWorkerSet"):
        group = each["spec"]["leaderWorkerTemplate"]
        found += [group["leaderTemplate"], group["workerTemplate"]]
    return {container(pod)["name"]: pod for pod in found}


def container(pod):
    (found,) = pod["spec"]["containers"]
    return found


def expand(text, variables):
    """Kubernetes reads $$ as $, and replaces $(NAME) if there is such a variable."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda match: "$" if match[0] == "$$" else variables.get(match[1], match[0]),
        text,
    )


def variables_of(pod, **injected):
    """Returns the container's variables that have a value in the manifest itself."""
    variables = dict(injected)
    for each in container(pod)["env"]:
        if "value" in each:
            variables[each["name"]] = expand(each["value"], variables)
    return variables


def arguments_of(pod, **injected):
    return [expand(each, variables_of(pod, **injected)) for each in container(pod)["args"]]
