"""config.json means the same under every transformers, whichever release wrote it."""

import json
import math

import pytest
import torch
import transformers

from tests.support.models import SIZES
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights import loader
from vllm_neuron.settings.checkpoint import read_checkpoint

THETA, FACTOR, ORIGINAL, HEAD_DIM = 500.0, 4.0, 512, 16
YARN = {"factor": FACTOR, "original_max_position_embeddings": ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SAVED = {
    "by 4": {"rope_theta": THETA, "rope_scaling": None},
    "by 4, scaled": {"rope_theta": THETA, "rope_scaling": LINEAR},
    "by 5": {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}},
    "by 5, scaled": {"rope_parameters": LINEAR | {"rope_theta": THETA}},
}
SPELLINGS = {
    "type": {"rope_scaling": YARN | {"type": "yarn"}},
    "rope_type": {"rope_scaling": YARN | {"rope_type": "yarn"}},
    "parameters": {"rope_parameters": YARN | {"rope_type": "yarn"}},
    "parameters with type": {"rope_parameters": YARN | {"type": "yarn", "rope_theta": THETA}},
}


def plain_frequencies(theta):
    return theta ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)


def yarn_frequencies():
    """From the paper: the waves that turn under once are stretched, and those over 32 are not."""

    def pair_that_turns(times):
        return HEAD_DIM / 2 * math.log(ORIGINAL / (2 * math.pi * times), THETA)

    low, high = math.floor(pair_that_turns(32)), math.ceil(pair_that_turns(1))
    share = ((torch.arange(HEAD_DIM // 2) - low) / (high - low)).clamp(0, 1)
    return plain_frequencies(THETA) * (1 - share + share / FACTOR)


def written(folder, config, changes=None):
    (folder / "config.json").write_text(json.dumps(config))
    return read_checkpoint(str(folder), changes=changes)


def frequencies(checkpoint):
    """Each table of RoPE's frequencies in the model."""
    model = loader.empty_model(checkpoint, torch.float32)
    names = dict(model.named_buffers())
    return [each for name, each in names.items() if "inv_freq" in name and "original" not in name]


def assert_yarn(checkpoint):
    rotary = loader.empty_model(checkpoint, torch.float32).model.rotary_emb
    torch.testing.assert_close(rotary.inv_freq, yarn_frequencies())
    assert rotary.attention_scaling == pytest.approx(1 + 0.1 * math.log(FACTOR))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("saved", SAVED)
def test_yarn_through_overrides(tmp_path, saved, spelling):
    changes = SPELLINGS[spelling]
    for model_type in "llama", "qwen2", "mistral":
        assert_yarn(written(tmp_path, {"model_type": model_type} | SIZES | SAVED[saved], changes))
    whole = {"model_type": "qwen2_5_vl", "text_config": SIZES | SAVED[saved], "vision_config": {}}
    ((key, settings),) = changes.items()
    as_on_the_card = {key: settings | {"mrope_section": [2, 3, 3]}}
    for each in changes, {"text_config": as_on_the_card}:
        assert_yarn(written(tmp_path, whole, each))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("saved", ["by 4", "by 5"])
def test_yarn_added_to_config_json_by_hand(tmp_path, saved, spelling):
    config = {"model_type": "qwen2"} | SIZES | SAVED[saved] | SPELLINGS[spelling]
    if "rope_theta" not in str(config):  # The edit has replaced the key that held it.
        config["rope_theta"] = THETA
    assert_yarn(written(tmp_path, config))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_yarn_leaves_the_sliding_layers_alone(tmp_path, spelling):
    by_layer = {
        "full_attention": LINEAR | {"rope_theta": THETA},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
    gemma = SIZES | {"model_type": "gemma3_text", "head_dim": HEAD_DIM}
    gemma["layer_types"] = ["sliding_attention", "full_attention"]
    for saved in (
        SAVED["by 4, scaled"] | {"rope_local_base_freq": 50.0},
        {"rope_parameters": by_layer},
    ):
        tables = frequencies(written(tmp_path, gemma | saved, SPELLINGS[spelling]))
        expected = [yarn_frequencies(), plain_frequencies(50.0)]
        torch.testing.assert_close(sorted(tables, key=lambda each: each[-1]), expected)


@pytest.mark.parametrize("saved", SAVED)
def test_an_override_may_change_the_base_or_remove_the_scaling(tmp_path, saved):
    config, changes = {"model_type": "llama"} | SIZES | SAVED[saved], {"rope_theta": 70.0}
    (table,) = frequencies(written(tmp_path, config, changes))
    torch.testing.assert_close(table, plain_frequencies(70.0) / (2 if "scaled" in saved else 1))
    (table,) = frequencies(written(tmp_path, config, {"rope_scaling": None}))
    torch.testing.assert_close(table, plain_frequencies(THETA))


@pytest.mark.parametrize(
    ("saved", "spelling"),
    [("by 4", "type"), ("by 4, scaled", "rope_type"), ("by 5", "type"), ("by 4", "parameters")],
)
def test_an_override_that_always_worked_keeps_its_builds_key(tmp_path, saved, spelling):
    config = {"model_type": "llama"} | SIZES | SAVED[saved]
    assert written(tmp_path, config, SPELLINGS[spelling]).config == config | SPELLINGS[spelling]


def test_infinity_as_transformers_5_writes_it():
    config = {"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]}
    assert list(load_config(Checkpoint("m", config)).time_step_limit) == [0, math.inf]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "of_next_year"}, "does not know the model type 'of_next_year'"),
        ({"model_type": "qwen3", "layer_types": ["novel"]}, "cannot read the config.json of m"),
    ],
)
def test_an_unreadable_config_gets_one_sentence_with_a_remedy(config, message):
    with pytest.raises(UnsupportedError, match=message) as refusal:
        load_config(Checkpoint("m", config))
    assert "\n" not in str(refusal.value)
    assert ("vLLM 0.35 with transformers 5" in str(refusal.value)) == (
        transformers.__version__ < "5"
    )
