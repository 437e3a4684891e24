"""All of a GraphSpec is in its key. A null is a value, which may differ from a missing key."""

from dataclasses import fields, replace

import pytest

from tests.builds.specs import CONFIG, DRAFT, MODEL, PAGING, SPECS
from tests.support import sdk
from vllm_neuron.builds import key
from vllm_neuron.device.spec import (
    HOST_TOWER,
    Adopted,
    GraphSpec,
    Lora,
    Paging,
    Part,
    Role,
    Speculation,
)
from vllm_neuron.errors import differences
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.model.checkpoint import Checkpoint, DraftHead
from vllm_neuron.model.config import load_config
from vllm_neuron.model.locality import Locality
from vllm_neuron.model.text_config import overridden


def key_of(**changes):
    sdk.require()
    return key.of_graphs(replace(SPECS["static"], **changes).target, lambda folder: "weights")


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


WHOLE = GraphSpec(NXDI, MODEL, "bfloat16", 4096, 8, paging=PAGING, lora=Lora(1, 8), stages=[1, 1])
OTHER_VALUES = {
    GraphSpec: {
        "framework": STATIC, "model": DRAFT, "dtype": "float32", "max_len": 2048, "slots": 4,
        "tp": 2, "cpu": True, "sampling": "host", "paging": None, "prefill_buckets": [128],
        "decode_buckets": [128], "scoring_width": 8, "lora": None, "quantization": "s8",
        "cache_dtype": "fp8", "overrides": {"fused_qkv": True}, "taps": ["model.norm"],
        "takes_media": True, "takes_prompt_embeds": True, "adopted": Adopted(True, False),
        "fallbacks": frozenset({"a new step"}), "newer_transformers": True, "stages": [],
        "stage": 0, "role": Role.TOWER, "lookahead": 3, "fused_draft": DRAFT,
        "suppressed_count": 1, "divides_cache": True, "draft_head": DraftHead(),
        "states_per_slot": 3,
    },
    Paging: {
        "block_size": 16, "num_blocks": 500, "chunk": 256, "groups": (Locality(window=8),),
        "snapshots": 2,
    },
    Lora: {"max_loras": 2, "max_rank": 16, "target_modules": ["q_proj"], "max_expert_rank": 4},
}  # fmt: skip


def test_every_field_changes_the_key(monkeypatch):
    sdk.require()
    survey = replace(installed.current(), newer_transformers="5.99.0")
    monkeypatch.setattr(installed, "current", lambda: survey)

    def variants(value):
        others = OTHER_VALUES[type(value)]
        return [replace(value, **{each.name: others[each.name]}) for each in fields(value)]

    parts = [WHOLE, *variants(WHOLE)]
    parts += [replace(WHOLE, paging=each) for each in variants(WHOLE.paging)]
    parts += [replace(WHOLE, lora=each) for each in variants(WHOLE.lora)]
    parts += [replace(WHOLE, role=each) for each in Role if each not in (Role.MODEL, Role.TOWER)]
    assert len({key.of_graphs(part, str).digest for part in parts}) == len(parts)


def test_static_graphs_do_not_follow_the_scheduler_or_the_sampling_mode():
    other = key_of(paging=replace(PAGING, chunk=4096), sampling="host")
    assert other.digest == key_of(paging=PAGING).digest


def test_what_only_the_host_needs_reaches_no_part():
    spec = replace(SPECS["static"], takes_media=True, speculation=Speculation("ngram", 3))
    drafting = replace(spec, speculation=Speculation("draft_model", 3, DRAFT))
    other = replace(drafting, preloaded_adapters={"a": "/a"}).after(HOST_TOWER)
    assert other.target == spec.target
    assert other.parts()[Part.DRAFT] == drafting.parts()[Part.DRAFT]
