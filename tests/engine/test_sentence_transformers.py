"""Folders that today's sentence-transformers saves give that library's answers, or are refused."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support import sdk, sentence_models
from tests.support.engines import configure, engine
from tests.support.models import Model
from tests.support.sentence_models import QUERY, TEXTS
from vllm_neuron.compat import versions
from vllm_neuron.settings.resolve import spec_of

classifies = pytest.mark.skipif(sdk.IS_V0, reason="needs vLLM 0.13 or later")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    python = sdk.environment(
        "sentence-transformers",
        "-r requirements/transformers-5.txt scikit-learn",
        "--no-deps -r requirements/sentence-transformers.txt",
    )
    root = tmp_path_factory.mktemp("sentence-transformers")
    command = [python, "-I", sentence_models.__file__, root, Path(torch.__file__).parents[1]]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return root


def model(folder):
    return Model(folder, torch.nn.Identity())


def assert_as_library(ours, saved, name):
    expected = json.loads((saved / "answers.json").read_text())[name]
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "longest"), [("mean", 48), ("last", 128), ("dense", 128), ("lower-case", 64)]
)
def test_embeddings(saved, name, longest):
    with engine(model(saved / name), max_model_len=None) as running:
        outputs = running.llm.embed(TEXTS)
    assert_as_library([each.outputs.embedding for each in outputs], saved, name)
    assert running.spec.max_len == longest


@classifies
@pytest.mark.parametrize("name", ["identity", "sigmoid", "chat-pairs"])
def test_scores(saved, name):
    if name == "chat-pairs" and versions.RELEASE < (0, 35):
        with pytest.raises(ValueError, match="modality_config"):
            configure(model(saved / name))
        return
    with engine(model(saved / name), max_model_len=None) as running:
        outputs = running.llm.score(QUERY, TEXTS)
    assert_as_library([each.outputs.score for each in outputs], saved, name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("max", "pooling_mode=max"),
        ("joined", r"pooling_mode=cls\+mean"),
        ("layer-norm", "LayerNorm module"),
        ("residual", "use_residual"),
        ("default-prompt", "default_prompt_name"),
        ("prompt-left-out", "include_prompt"),
        ("chat", "modality_config"),
        pytest.param("chat-specials", "modality_config", marks=classifies),
        ("no-specials", "add_special_tokens"),
        ("pooled-scores", "module_output_name=scores"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(saved, name, cause):
    with pytest.raises(ValueError, match=cause):
        configure(model(saved / name))


@pytest.mark.parametrize(
    "file",
    ["1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"],
)
def test_a_setting_of_a_later_release_is_refused(saved, tmp_path, file):
    path = shutil.copytree(saved / "mean", tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"whitening": True}))
    with pytest.raises(ValueError, match="whitening=True"):
        configure(model(tmp_path / "model"))


def test_the_client_may_take_over_the_default_prompt(saved):
    without = {"sentence_transformers": {"default_prompt_name": None}}
    with engine(model(saved / "default-prompt"), max_model_len=64, hf_overrides=without) as running:
        outputs = running.llm.embed([f"query {each}" for each in TEXTS])
    assert_as_library([each.outputs.embedding for each in outputs], saved, "default-prompt")


@classifies
def test_the_users_pooling_comes_before_the_checkpoints(saved):
    from vllm.config import PoolerConfig

    config = configure(model(saved / "mean"), pooler_config=PoolerConfig(pooling_type="CLS"))
    assert spec_of(config).model.pooling == "cls"
