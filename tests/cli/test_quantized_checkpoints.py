"""A quantized checkpoint is refused from its small files, before any weights are downloaded."""

import json
from types import SimpleNamespace

import pytest

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.settings.checkpoint import describe


@pytest.fixture
def modelopt(llama, tmp_path):
    llama.hf.config.save_pretrained(folder := tmp_path / "modelopt")
    described = {"quantization": {"quant_algo": "NVFP4"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    return folder


def test_plan_refuses_modelopt(run, modelopt):
    report = run("plan", modelopt, "--instance", "inf2.xlarge", twice=False)
    assert report["status"] == 2 and "ModelOpt's NVFP4" in str(report)


def test_a_quantized_draft_is_refused(llama, modelopt, tmp_path):
    settings = SimpleNamespace(hf_token=None, trust_remote_code=False)
    awq = llama.checkpoint.config | {"quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(awq))
    for folder, name in (modelopt, "NVFP4"), (tmp_path, "awq"):
        with pytest.raises(UnsupportedError, match=f"{name} format"):
            describe(str(folder), None, settings)
