"""A null is a value, which may mean something else than a key that is left out."""

from dataclasses import replace

import pytest

from tests.builds.specs import CONFIG, SPECS
from tests.support import sdk
from vllm_neuron.builds import key
from vllm_neuron.errors import differences
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.overriding import overridden


def key_of(**changes):
    sdk.require()
    return key.of_graphs(replace(SPECS["static"], **changes), lambda folder: "weights")


@pytest.mark.parametrize(
    ("model_type", "name"), [("mistral", "sliding_window"), ("gemma2", "attn_logit_softcapping")]
)
def test_a_null_in_the_config(model_type, name):
    config = CONFIG | {"model_type": model_type}
    default, null = Checkpoint("m", config), Checkpoint("m", overridden(config, {name: None}))
    assert getattr(load_config(default), name) and getattr(load_config(null), name) is None
    one, other = key_of(model=default), key_of(model=null)
    assert one.digest != other.digest
    assert f"config.{name}" in differences(one.fields, other.fields)


def test_a_null_among_the_overrides():
    assert key_of().digest != key_of(overrides={"on_device_sampling_config": None}).digest


def test_the_graphs_have_room_for_as_many_tokens_as_are_suppressed():
    digests = [key_of(suppressed_tokens=each).digest for each in ([], [3], [4], [3, 4])]
    assert digests[1] == digests[2] and len(set(digests)) == 3
