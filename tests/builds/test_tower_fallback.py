"""A vision tower that does not compile, or computes wrongly, moves to the host."""

from contextlib import closing
from dataclasses import replace

import pytest

from tests.builds.test_fallbacks import Machine
from tests.device.test_any_model import compiled
from tests.support import sdk
from tests.support.pictures import seeing
from tests.support.sessions import Session
from vllm_neuron.device.spec import HOST_TOWER, SMALLER_TOWER
from vllm_neuron.errors import StartError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.static.graph import encoder

pytestmark = [
    pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's faults"),
    pytest.mark.skipif(sdk.IS_V0, reason="images need vLLM 0.13 or later"),
]
SIZES = {"takes_media": True, "max_len": 64, "slots": 1, "prefill_buckets": [32]}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def serve(machine, model, **places):
    """The Startup of a device whose answer about an image equals Hugging Face's."""
    with (
        machine.startup(compiled(model, **SIZES), {}, **places) as startup,
        closing(startup.open()) as device,
    ):
        session = Session(device, startup.spec, model)
        session.answer(session.add(0, (1, 2, 3)))
    return startup


def steps(startup):
    return [each.step for each in startup.report.fallbacks]


@pytest.mark.parametrize(
    ("model_type", "fault", "cause"),
    [
        ("smolvlm", "tower", "the tower and the host's disagree by"),
        ("qwen3_vl", "tower-nan", "not finite"),
        ("mistral3", "tower-raises", "status=1004"),
    ],
)
def test_a_wrong_tower_never_serves(machine, models, model_type, fault, cause):
    model = seeing(models, model_type)
    sound = serve(machine, model)
    assert not steps(sound)
    assert sound.report.check.differences["the tower and the host's"] < 1e-4
    machine.set("SDK_ON_CPU_WRONG", fault)
    doubted = serve(machine, model)
    assert steps(doubted) == [HOST_TOWER] and cause in doubted.report.fallbacks[0].cause
    assert not machine.compiled  # The decoder keeps its build.
    assert Footprint.of(doubted.spec).weights < Footprint.of(sound.spec).weights
    assert Footprint.of(doubted.spec).graphs < Footprint.of(sound.spec).graphs
    machine.set("SDK_ON_CPU_WRONG", "")
    assert steps(serve(machine, model)) == [HOST_TOWER]  # The cache remembers.


def test_a_tower_that_does_not_compile_is_not_tried_again(machine, models):
    model, named = seeing(models, "gemma3"), machine.folder / "named"
    machine.set("SDK_ON_CPU_COMPILE_FAILS", "vision_:70")
    assert steps(serve(machine, model, artifacts=named)) == [HOST_TOWER]
    for places in {}, {"artifacts": named, "cache": machine.folder / "empty"}:
        assert steps(serve(machine, model, **places)) == [HOST_TOWER]
        assert not machine.compiled
    machine.set("VLLM_NEURON_FALLBACKS", "0")
    with pytest.raises(StartError, match="VLLM_NEURON_FALLBACKS=0 rules out"):
        serve(machine, model)


def test_a_wrong_tower_in_a_named_folder_moves_to_the_host_too(machine, models):
    model, named = seeing(models, "llava"), machine.folder / "named"
    with machine.startup(compiled(model, **SIZES), {}, artifacts=named) as startup:
        startup.compile()
    machine.set("SDK_ON_CPU_WRONG", "tower")
    assert steps(serve(machine, model, artifacts=named)) == [HOST_TOWER]


def test_a_check_that_fails_with_random_weights_is_not_held_against_real_ones(machine, models):
    spec = compiled(model := seeing(models, "llava"), **SIZES)
    machine.set("SDK_ON_CPU_WRONG", "tower-nan")
    with machine.startup(replace(spec, model=replace(spec.model, is_random=True)), {}) as startup:
        startup.open().close()
    assert steps(startup) == [HOST_TOWER]
    machine.set("SDK_ON_CPU_WRONG", "")
    assert not steps(serve(machine, model))


def test_a_tower_that_is_too_large_keeps_its_small_graphs(machine, models, monkeypatch):
    """The host then encodes only the images that those cannot take."""
    model, spec = seeing(models, "qwen2_vl"), SIZES | {"max_len": 256}
    monkeypatch.setattr(encoder, "_MOST_PATCHES", (1024, 512))
    machine.set("SDK_ON_CPU_COMPILE_FAILS", "vision_256:NCC_EVRF007")
    with machine.startup(compiled(model, **spec), {}) as startup, closing(startup.open()) as device:
        session = Session(device, startup.spec, model)
        session.answer(session.add(0, (1, 8, 16)), more=1)
        session.answer(session.add(0, (2, 9, 15)), more=1)
    assert steps(startup) == [SMALLER_TOWER] and session.encoded == 1
