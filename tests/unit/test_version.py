"""Everything that is deployed has the package's version, so that an upgrade replaces it."""

import re
import shutil
import subprocess
import sys

import yaml

from tests.support.chart import CHECKOUT, container, pods, render
from vllm_neuron import __version__


def versions(root):
    def load(name):
        return [*yaml.safe_load_all((root / "docker" / name).read_text())]

    ((chart,), (compose,)) = load("helm/vllm-neuron/Chart.yaml"), load("compose.yaml")
    plain = pods(load("kubernetes/compile.yaml") + load("kubernetes/serve.yaml"))
    images = [
        each["image"] for each in (*map(container, plain.values()), *compose["services"].values())
    ]
    images += re.findall(r"your-registry/\S+:\S+", (root / "docs/walkthrough.md").read_text())
    assert len(images) == 6
    label = re.search(r"image\.version=(\S+)", (root / "docker/Dockerfile").read_text())[1]
    tags = [each.partition(":")[2].removesuffix("-cpu") for each in images]
    return {chart["version"], chart["appVersion"], label, *tags}


def test_no_file_has_another_version():
    assert versions(CHECKOUT) == {__version__}, "Run `make version`."


def test_make_version_reaches_them_all(tmp_path):
    for name in "docker", "docs":
        shutil.copytree(CHECKOUT / name, tmp_path / name)
    (tmp_path / "vllm_neuron.py").write_text('__version__ = "12.3.45"')
    command = ["make", "--file", CHECKOUT / "Makefile", "version", f"PYTHON={sys.executable}"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert versions(tmp_path) == {"12.3.45"}


def test_an_upgrade_with_values_that_name_no_tag_gets_this_version():
    for pod in pods(render("--is-upgrade")).values():
        assert container(pod)["image"] == f"registry.invalid/vllm-neuron:{__version__}"
