"""What --speculative-config makes of MTP and EAGLE-3 heads."""

import json
import shlex

import pytest

from tests.cli.test_commands import command
from tests.support import heads, sdk
from tests.support.engines import Request, configure, engine, variables
from tests.support.models import prompt
from tests.support.published import CHECKPOINTS
from vllm_neuron.cli.plan import plan
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="these are for vLLM 0.13 and later")


@pytest.mark.parametrize("method", ["mtp", "glm4_moe_mtp", "qwen3_5_mtp"])
def test_every_spelling_of_mtp(models, method):
    model = models.get("glm4_moe", **heads.GLM)
    spec = spec_of(configure(model, speculative_config={"method": method}))
    assert spec.has_draft_head and (spec.speculation.method, spec.lookahead) == ("mtp", 1)


def test_mtp_from_another_checkpoint_is_refused(models, llama):
    config = {"method": "deepseek_mtp", "model": llama.path, "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="read from the served checkpoint"):
        configure(models.get("glm4_moe", **heads.GLM), speculative_config=config)


def test_a_head_in_the_speculators_format_names_its_method_and_its_drafts(llama):
    model = heads.eagle3(llama, "speculators", [0, 1])
    spec = spec_of(configure(model, speculative_config={"model": model.head_path}))
    assert spec.framework == STATIC and spec.has_draft_head and spec.lookahead == 3
    assert spec.target.draft_head.has_embeddings


@pytest.mark.parametrize(("caches", "expected"), [(None, NXDI), (True, STATIC)])
def test_eagle3_leaves_nxdi_only_for_prefix_caching(models, caches, expected):
    model = heads.eagle3(models.get("llama", num_hidden_layers=7))
    arguments = {"speculative_config": model.speculative_config(2), "max_model_len": 64}
    unnamed = {"VLLM_NEURON_FRAMEWORK": ""}
    spec = spec_of(configure(model, "static", unnamed, enable_prefix_caching=caches, **arguments))
    assert (spec.framework, bool(spec.paging)) == (expected, bool(caches))
    assert spec.has_draft_head == bool(caches) != spec.is_eagle


@pytest.mark.slow
@pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
def test_plan_counts_the_head(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")
    (tmp_path / "config.json").write_text(json.dumps(CHECKPOINTS["Qwen/Qwen3.5-27B"]))
    flag = ["--speculative-config", '{"method": "qwen3_5_mtp", "num_speculative_tokens": 3}']
    words = [str(tmp_path), "-tp", "12"]
    plain, drafting = (plan(words + each, "inf2.24xlarge").data for each in ([], flag))
    assert flag[1] in shlex.split(drafting["command"])
    ours, theirs = (each["degrees"][-1]["weight_bytes_per_core"] for each in (drafting, plain))
    assert ours > theirs


@pytest.mark.slow
@pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
def test_a_named_build_holds_the_head(models, tmp_path):
    model = heads.mtp(models, "qwen3_5", is_good=True)
    config = {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}
    named = {"NEURON_COMPILED_ARTIFACTS": str(tmp_path / "build")}
    flags = "--dtype", "float32", "--max-model-len", "64", "--max-num-seqs", "4"
    flags += "--speculative-config", json.dumps(config)
    report = command("compile", model.path, *flags, cwd=tmp_path, **variables("static"), **named)
    assert report["status"] == 0, report
    named["VLLM_NEURON_DISABLE_WARMUP_COMPILE"] = "1"
    with engine(model, "static", named, max_model_len=64, speculative_config=config) as running:
        assert running.spec.has_draft_head
        running.assert_greedy(*running.run(Request(prompt(5))))
    with (
        pytest.raises(Exception, match="draft_head"),
        engine(model, "static", named, max_model_len=64),
    ):
        pass
