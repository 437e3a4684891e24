"""The commands know a checkpoint's format from its small files, before any weights are there."""

import json

import pytest

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.settings.checkpoint import read_checkpoint


@pytest.fixture
def modelopt(llama, tmp_path):
    def make(algorithm):
        llama.hf.config.save_pretrained(folder := tmp_path / algorithm)
        described = {"quantization": {"quant_algo": algorithm}}
        (folder / "hf_quant_config.json").write_text(json.dumps(described))
        return folder

    return make


def test_plan_takes_a_known_format_and_the_flag_that_names_it(run, modelopt):
    def plan(algorithm, *flags):
        return run("plan", modelopt(algorithm), "--instance", "inf2.xlarge", *flags, twice=False)

    report = plan("NVFP4", "--quantization", "modelopt_fp4")
    assert report["status"] == 0 and report["chosen"]["weight_type"] == "bfloat16"
    report = plan("NVFP4", "--quantization", "awq")
    assert report["status"] == 2 and "stored as ModelOpt's NVFP4" in str(report)
    report = plan("W4A8_AWQ")
    assert report["status"] == 2 and "ModelOpt's W4A8_AWQ" in str(report)


def test_a_draft_is_read_like_a_target(modelopt):
    assert read_checkpoint(str(modelopt("FP8"))).stored_format["method"] == "modelopt"
    with pytest.raises(UnsupportedError, match="INT4_AWQ format"):
        read_checkpoint(str(modelopt("INT4_AWQ")))
