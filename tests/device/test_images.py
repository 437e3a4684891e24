"""Images and video through the core and the static graphs, against Hugging Face's whole model."""

from dataclasses import replace

import numpy as np
import pytest

from tests.device.test_any_model import compiled
from tests.support import sdk
from tests.support.devices import NGRAM, make_spec, opened
from tests.support.pictures import FAMILIES, START, seeing
from tests.support.sessions import Session
from vllm_neuron.core.media import Media
from vllm_neuron.core.pooling import Prompt
from vllm_neuron.core.sequence import Work
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import ROTARY
from vllm_neuron.errors import MediaError
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.towers.registry import tower_of

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="images need vLLM 0.13 or later")
SIZES = {"takes_media": True, "max_len": 160, "slots": 3, "prefill_buckets": [6, 16]}
IN_CI = "gemma3", "smolvlm", "mistral3", "qwen2_5_vl", "qwen3_vl", "llama4", "gemma4", "qwen3_5"


@pytest.mark.parametrize(
    ("model_type", "tp"),
    [
        pytest.param(name, tp, marks=[pytest.mark.slow] * bool(tp and name not in IN_CI))
        for name in FAMILIES
        for tp in (0, 2)
    ],
)
def test_family(models, model_type, tp):
    """Chunks and a prefix hit end inside an image, and text shares the batch."""
    model, sizes = seeing(models, model_type), SIZES | {"paged": True}
    spec = compiled(model, tp=tp, **sizes) if tp else make_spec(STATIC, model, **sizes)
    with opened(spec) as device:
        session = Session(device, spec, model)
        first, text = session.add(0, (1, 3, 5), (2, 4, 2)), session.add(10)
        session.answer(first, text, chunk=15)
        session.stepper.release(text)
        same = session.add(10, (1, 3, 5), (3, 1, 1), hit=(first, 1))
        session.answer(same, first)
        session.lose_device()
        session.step(same, again := session.preempt(first), chunk=15)
        session.answer(same, again, more=5)
        assert session.encoded == 3 and session.stepper.timed_device.stats.restarts == 1


@pytest.mark.parametrize("model_type", [each for each in FAMILIES if each.startswith("qwen")])
def test_video(models, model_type):
    """Chunks and a prefix hit end inside a video, and an image follows one."""
    model = seeing(models, model_type)
    with opened(spec := make_spec(STATIC, model, paged=True, **SIZES)) as device:
        session = Session(device, spec, model)
        first, other = session.add(0, (1, 1, 7, 3), (2, 2, 2)), session.add(10, (3, 5, 2, 2))
        session.answer(first, other, text := session.add(20), chunk=15)
        session.stepper.release(text)
        session.lose_device()
        session.answer(session.preempt(other), first, more=4)
        session.answer(session.add(20, (1, 1, 7, 3), (4, 2, 1, 1), hit=(first, 2)))
        assert session.encoded == 4


def test_text_after_a_long_video_follows_its_last_moment(models):
    """Qwen2.5-VL was trained so. transformers 5 has it follow the frames' longer side."""
    model = seeing(models, "qwen2_5_vl")
    tokens, items = model.prompt((1, 1, 2, 5))
    items[0].inputs["second_per_grid_ts"], items[0].vectors = np.float32(0.4), np.zeros((10, 64))
    embedded = Media(items, len(tokens), tower_of(model.checkpoint)).embedded(14, 26, None)
    times = [0, 0, 1, 1, 3, 3, 4, 4, 6, 6]  # It counts 4 positions a second.
    assert (embedded.mm_positions[:, ROTARY.start] - 14).tolist() == [*times, 7, 8]


@pytest.mark.parametrize(
    ("model_type", "tp"), [("qwen3_vl", 2), ("qwen2_5_vl", 0), ("gemma3", 0), ("gemma4", 0)]
)
def test_embeddings(models, model_type, tp):
    """Prompts with different images share a call with text, and one that is faulty fails alone."""
    model = seeing(models, model_type)
    sizes = {"takes_media": True, "max_len": 64, "slots": 4, "prefill_buckets": [64]}
    spec = compiled(model, tp=tp, **sizes) if tp else make_spec(STATIC, model, **sizes)
    spec = replace(spec, model=replace(spec.model, pooling="mean"))
    cases = [model.prompt(*each) for each in ([(1, 3, 5), (2, 2, 2)], [], [(3, 2, 4)], [(4, 1, 2)])]
    tower = tower_of(spec.model)
    with opened(spec) as device:
        prompts = [Prompt(ids, media=Media(items, len(ids), tower)) for ids, items in cases]
        cases[-1][1][0].positions = cases[-1][1][0].positions[1:]
        outputs = Stepper(device, spec).embed(prompts)
    assert isinstance(outputs[3], MediaError)
    for output, case in zip(outputs[:3], cases, strict=False):
        expected = model.output(model.hf.model, *case).last_hidden_state.mean(1)
        assert output == pytest.approx(expected.numpy(), abs=1e-4)


def test_the_same_tokens_with_another_image_are_no_prefix_hit(models):
    model = seeing(models, "llava")
    with opened(spec := make_spec(STATIC, model, paged=True, **SIZES)) as device:
        session = Session(device, spec, model)
        session.answer(first := session.add(0, (1, 1, 1)))
        session.stepper.release(first)
        session.answer(session.add(10, (2, 1, 1), hit=(first, 1)))


def test_images_outlast_a_lost_device_and_go_with_drafts(models):
    model = seeing(models, "qwen2_vl")
    with opened(spec := make_spec(STATIC, model, speculation=NGRAM, **SIZES)) as device:
        session = Session(device, spec, model)
        session.answer(sequence := session.add(0, (1, 2, 3)))
        session.lose_device()
        assert session.step(sequence)[0].tokens
        assert session.stepper.timed_device.stats.restarts == session.encoded == 1
        tokens, items = list(sequence.tokens), session._items[sequence]
        for _ in range(3):
            tokens.append(int(model.logits(tokens, items)[-1, :START].argmax()))
        end = len(sequence.tokens)
        work = Work(sequence, end - 1, end, drafts=tokens[-3:-1])
        assert session.stepper.finish(session.stepper.launch([work]))[0].tokens == tokens[-3:]


def test_an_image_that_does_not_fill_its_places_fails_alone(models):
    model = seeing(models, "mistral3")
    with opened(spec := make_spec(STATIC, model, **SIZES)) as device:
        session = Session(device, spec, model)
        sound, faulty = session.add(0, (1, 2, 2)), session.add(10, (2, 2, 2))
        session._items[faulty][0].inputs = model.image(2, 1, 3)[0]
        outcomes = session.step(faulty, sound)
    assert isinstance(outcomes[0].error, MediaError) and outcomes[1].tokens


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl"])
def test_pixels_that_the_tower_cannot_take_are_told_beforehand(models, model_type):
    model = seeing(models, model_type)
    tower, (image, places) = tower_of(model.checkpoint), model.image(1, 2, 3)
    assert tower.fits(image, places) and not tower.fits(image, places + 1)
    assert not tower.fits(image | {"pixel_values": image["pixel_values"][..., 1:]}, places)


def test_a_tower_whose_weights_are_missing_is_refused(models, tmp_path):
    from vllm_neuron.frameworks.validation import audit

    spec = make_spec(STATIC, seeing(models, "llava"), **SIZES)
    whole = spec.model.whole_config
    whole = whole | {"vision_config": whole["vision_config"] | {"num_hidden_layers": 4}}
    with pytest.raises(ValueError, match=r"layers\.3.*for its vision tower"):
        audit(replace(spec, model=replace(spec.model, whole_config=whole)))
