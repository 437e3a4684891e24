"""A model that is cut into stages answers as the whole one does."""

import pickle
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from tests.support import memory, sdk
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES, tiny
from tests.support.devices import make_spec, opened
from tests.support.models import prompt
from vllm_neuron.checks.conformance import adapters, exact, generation
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import PLAIN_GRAPHS, Lora
from vllm_neuron.errors import DeviceLostError, UnsupportedError
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.checks import equivalence
from vllm_neuron.model import stages
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.weights import loader
from vllm_neuron.pipeline.device import Calls, PipelineDevice
from vllm_neuron.pipeline.stage import Stage

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="pipelines need vLLM 0.16")
TYPES = [*NEWER_ARCHITECTURES, "llama", "gemma3_text"] if sdk.IN_CHILD else list(ARCHITECTURES)
REFUSED = {"gemma4_text": "read the cache of earlier ones"}


@contextmanager
def pipeline(spec):
    """Calls are pickled between stages, as between hosts."""
    made = []

    def passing_to(index):
        return lambda call: made[index].inbox.put(pickle.loads(pickle.dumps(call)))

    calls = Calls(passing_to(0))
    with ExitStack() as stack:
        for part in spec.by_stage():
            stage = Stage(
                "A stage", calls.answer if part.is_last_stage else passing_to(part.stage + 1)
            )
            stage.device = stack.enter_context(opened(part))
            stack.callback(stage.stop, 10)
            stage.start()
            made.append(stage)
        yield PipelineDevice(calls, stage.device, spec.steps_in_flight)


def conforms(spec, model, cases):
    with pipeline(spec) as device:
        checker = Checker(device, spec, model.hf)
        for case in cases:
            case(checker)
    assert checker.compared > 10


@pytest.mark.parametrize("model_type", TYPES)
def test_architecture(models, model_type):
    model = tiny(models, model_type)
    if model_type in REFUSED:
        with pytest.raises(UnsupportedError, match=REFUSED[model_type]):
            stages.balanced(meta_model(model.checkpoint), 2)
        return
    counts = stages.balanced(meta_model(model.checkpoint), 2)
    spec = make_spec(STATIC, model, max_len=48, slots=3, stages=counts)
    conforms(spec, model, [generation.staggered_batches, generation.every_position])


@pytest.mark.parametrize(
    "changes",
    [
        {"max_len": 700, "slots": 3},
        {"cpu": False, "tp": 2, "paged": True, "max_len": 160, "lora": Lora(2, 8)},
        {"cpu": False, "max_len": 64, "dtype": "bfloat16", "fallbacks": {PLAIN_GRAPHS}},
    ],
    ids=["cpu", "two-cores-paged-adapters", "plain-bfloat16"],
)
def test_three_uneven_stages(models, changes):
    model = models.get("llama", num_hidden_layers=4, tie_word_embeddings=True)
    if "cpu" in changes:
        sdk.require_model_builder()
    spec = make_spec(STATIC, model, stages=[1, 2, 1], **changes)
    conforms(spec, model, [*generation.CASES, *adapters.CASES * bool(spec.lora)])


@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", "qwen3_next"] if sdk.IN_CHILD else ["qwen3_moe"]
)
def test_experts_on_two_cores(models, model_type):
    sdk.require_model_builder()
    model = tiny(models, model_type)
    counts = stages.balanced(meta_model(model.checkpoint), 2)
    spec = make_spec(STATIC, model, cpu=False, tp=2, max_len=48, stages=counts)
    conforms(spec, model, [generation.staggered_batches, exact.exact_draws])


def test_a_stage_reads_and_holds_only_its_share(models, monkeypatch):
    model = models.get("llama", num_hidden_layers=10)
    counts = stages.balanced(meta_model(model.checkpoint), 3)
    spec = make_spec(STATIC, model, max_len=16, slots=1, stages=counts)
    equivalence.require(spec.target)  # The random weights of its small copy are not counted.
    whole, read, values = 4 * model.hf.num_parameters(), [], loader._values
    monkeypatch.setattr(loader, "_values", lambda *a: (read.append(values(*a)), read[-1])[1])
    assert sum(counts) == 10 and counts[1] > counts[0]  # The first also has the embeddings.
    for part in spec.by_stage():
        with opened(part) as device:
            assert 0.28 < memory.held_on_host(device) / whole < 0.38
    assert sum(each.nbytes for each in read) == whole


def test_too_many_stages(llama):
    with pytest.raises(UnsupportedError, match="2 layers, too few for 3 stages"):
        stages.balanced(meta_model(llama.checkpoint), 3)


def test_a_failed_stage_refuses_the_steps_behind_it_until_the_cache_is_cleared(llama):
    with pipeline(make_spec(STATIC, llama, stages=[1, 1])) as device:
        good = Row(0, 0, prompt(5), Outputs.LOGITS)
        steps = [device.submit([row]) for row in (replace(good, slot=1, tokens=[10**6]), good)]
        for step, cause in zip(
            steps, ("failed: index out of range", "lost its cache"), strict=True
        ):
            with pytest.raises(DeviceLostError, match=cause):
                step()
        device.clear_cache()
        (result,) = device.submit([good])()
        assert result.logits[0] == pytest.approx(llama.logits(good.tokens)[-1].numpy(), abs=1e-3)
