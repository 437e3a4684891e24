"""Audio through the core and the static graphs, against Hugging Face's whole model."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.device.test_any_model import compiled
from tests.support import sdk, sounds
from tests.support.devices import NGRAM, conforms, make_spec, opened
from tests.support.sessions import Session
from vllm_neuron import frameworks
from vllm_neuron.cli import comparing
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Lora
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.validation import audit

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="audio needs vLLM 0.16 or later")
SIZES = {"takes_media": True, "max_len": 160, "slots": 3, "prefill_buckets": [6, 16]}


def spec_for(model, tp, **changes):
    sizes = SIZES | changes
    spec = compiled(model, tp=tp, **sizes) if tp else make_spec(STATIC, model, **sizes)
    audit(spec)
    return spec


@pytest.mark.parametrize("tp", [0, 1])
def test_whisper(models, tp):
    """The clips' prompts have the same tokens. Slots pass from one clip to another."""
    model = sounds.whisper(models)
    with opened(spec := spec_for(model, tp)) as device:
        session = Session(device, spec, model)
        first, second = session.add(0, (1,)), session.add(0, (2,))
        session.answer(first, second)
        assert first.tokens != second.tokens
        again = session.preempt(first)
        session.answer(third := session.add(0, (3,)), second, again, more=4)
        session.lose_device()
        session.answer(third, second, again, more=6)
        session.stepper.release(second)
        session.answer(session.add(0, (1,)), third)
        assert session.encoded == 3 and session.stepper.timed_device.stats.restarts == 1


def test_a_row_without_a_clip_does_not_hear_the_last_one(models):
    model = sounds.whisper(models)
    with opened(spec := spec_for(model, 0)) as device:
        silent = Row(0, 0, [5, 6], Outputs.LOGITS)
        before = device.submit([silent])()[0].logits.copy()
        session = Session(device, spec, model)
        session.answer(session.add(0, (1,)))
        assert (device.submit([silent])()[0].logits == before).all()


@pytest.mark.parametrize("tp", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_whispers_decoder_conforms(models, tp):
    spec = spec_for(sounds.whisper(models), tp, speculation=NGRAM)
    conforms(spec, SimpleNamespace(hf=comparing._reference(spec)))


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"tp": 2, "cpu": False}, "--data-parallel-size"),
        ({"lora": Lora(1, 4)}, "merge yours"),
        ({"takes_media": False}, "cannot draft"),
    ],
)
def test_what_whisper_cannot_do_is_refused(models, changes, remedy):
    spec = replace(spec_for(sounds.whisper(models), 0), **changes)
    assert remedy in frameworks.get(STATIC).why_unsupported(spec.target)


@pytest.mark.parametrize(("tp", "is_first_layout"), [(0, False), (0, True), (2, False)])
def test_audio_in_a_prompt(models, tp, is_first_layout):
    """One clip takes two calls. Chunks and a prefix hit end inside it, beside text."""
    model = sounds.qwen_asr(models)
    model = sounds.as_qwen_first_saved_it(model) if is_first_layout else model
    with opened(spec := spec_for(model, tp, paged=True, max_len=176)) as device:
        session = Session(device, spec, model)
        first, other = session.add(0, (1, 905)), session.add(10, (2, 37), (3, 300))
        session.answer(first, other, text := session.add(20), chunk=40)
        session.stepper.release(text)
        session.lose_device()
        session.answer(session.preempt(other), first, more=4)
        session.answer(session.add(20, (1, 905), hit=(first, 2)))
        assert session.encoded == 3
