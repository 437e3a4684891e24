"""Images through the core and the static graphs, against Hugging Face's whole model."""

from dataclasses import replace

import pytest

from tests.device.test_any_model import compiled
from tests.support import sdk
from tests.support.devices import NGRAM, make_spec, opened
from tests.support.pictures import FAMILIES, IMAGE, seeing
from vllm_neuron.core.media import Media
from vllm_neuron.core.options import Options
from vllm_neuron.core.sequence import Work
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import Mode
from vllm_neuron.errors import MediaError
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.towers.registry import tower_of

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="images need vLLM 0.13 or later")
SIZES = {"takes_images": True, "max_len": 160, "slots": 3, "prefill_buckets": [6, 16]}
IN_CI = "gemma3", "smolvlm", "mistral3", "qwen2_5_vl", "qwen3_vl"


class Session:
    """Plays the scheduler for a few sequences, and holds each token to Hugging Face's logits."""

    def __init__(self, device, spec, model):
        self.rows, self._model, self._tower = [], model, tower_of(spec.model)
        submit = device.submit
        device.submit = lambda rows: (self.rows.extend(rows), submit(rows))[1]
        self.stepper, self._items, self._done = Stepper(device, spec), {}, {}

    def add(self, first_block, *images, hit=None):
        """``hit`` is another sequence, with how many of its blocks the scheduler shares."""
        tokens, items = self._model.prompt(*images)
        options = Options(logprobs=2, logit_bias={IMAGE: -1e4})
        sequence = self.stepper.admit(tokens, len(tokens), options)
        sequence.media = Media(items, len(tokens), self._tower) if items else None
        sequence.blocks = list(range(first_block, first_block + 10))
        other, shared = hit or (sequence, 0)
        sequence.blocks[:shared] = other.blocks[:shared]
        self._items[sequence], self._done[sequence] = items, 16 * shared
        return sequence

    def step(self, *sequences, chunk=999):
        works = [
            Work(each, self._done[each], min(self._done[each] + chunk, len(each.tokens)))
            for each in sequences
        ]
        outcomes = self.stepper.finish(self.stepper.launch(works))
        for work, outcome in zip(works, outcomes, strict=True):
            self._done[work.sequence] = work.end
            for reported in outcome.logprobs:
                logits = self._model.logits(work.sequence.tokens[:-1], self._items[work.sequence])
                expected = logits[-1].log_softmax(-1)[reported.tokens].tolist()
                assert reported.values == pytest.approx(expected, abs=2e-3)
        return outcomes

    def answer(self, *sequences, chunk=999):
        while any(len(each.tokens) < each.prompt_len + 3 for each in sequences):
            assert not any(each.error for each in self.step(*sequences, chunk=chunk))

    @property
    def encoded(self):
        return sum(row.mode is Mode.ENCODE for row in self.rows)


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
        assert session.encoded == 3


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
        submit, faults = device.submit, [RuntimeError("The device is lost.")]

        def lose_once(rows):
            if faults:
                raise faults.pop()
            return submit(rows)

        device.submit = lose_once
        assert session.step(sequence)[0].tokens
        assert session.stepper.timed_device.stats.restarts == session.encoded == 1
        tokens, items = list(sequence.tokens), session._items[sequence]
        for _ in range(3):
            tokens.append(int(model.logits(tokens, items)[-1, :IMAGE].argmax()))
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


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3", "qwen2_5_vl"])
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
