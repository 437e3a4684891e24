import json

import pytest
from typer.testing import CliRunner

from vllm_neuron.cli import app


@pytest.fixture
def run(monkeypatch, tmp_path):
    """A command's JSON, and its exit status. The form for people must run too."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")

    def invoke(*words, twice=True):
        words = list(map(str, words))
        result = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
        document = json.loads(result.stdout)
        if twice:
            plain = CliRunner().invoke(app, words, catch_exceptions=False)
            assert plain.exit_code == result.exit_code
            document["text"] = plain.output
        return document | {"status": result.exit_code}

    return invoke
