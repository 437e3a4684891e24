"""Every list of vLLM's releases agrees with ``compat/releases.py``."""

import re
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from vllm_neuron.compat.releases import TESTED

ROOT = Path(__file__).parents[2]


def allowed():
    (line,) = re.findall(r'"(vllm[<>=!].*)"', (ROOT / "pyproject.toml").read_text())
    return Requirement(line).specifier


def test_a_plain_install_takes_no_newer_release_than_ci_tests():
    newest = max(map(Version, TESTED))
    major, minor, patch = newest.release
    for later in f"{major}.{minor}.{patch + 1}", f"{major}.{minor + 1}.0", f"{major + 1}.0.0":
        assert later not in allowed()
    for release in *TESTED, f"{newest}+cpu":
        assert release in allowed()


def releases_in(table):
    (rows,) = re.findall(rf"(?ms)^{table}=\(.*?^\)", (ROOT / ".ci/run").read_text())
    return set(re.findall(r'^  "(\d+\.\d+\.\d+) ', rows, re.MULTILINE))


def test_each_tested_release_has_its_pins_and_a_row_and_ci_runs_the_newest():
    pinned = {file.stem.removeprefix("vllm-") for file in ROOT.glob("requirements/vllm-*.txt")}
    assert pinned == releases_in("RUNS") | releases_in("RELEASE_RUNS") == set(TESTED)
    assert max(TESTED, key=Version) in releases_in("RUNS")
