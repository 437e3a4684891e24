"""The check before a compile, which compares a small float32 copy with the model's own output."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from tests.device.test_stages import conforms as conforms_in_stages
from tests.support import sdk
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES, OWN_NAMES, tiny
from tests.support.devices import conforms, make_spec, opened
from tests.support.models import LLAMA_8B, SIZES, prompt
from vllm_neuron.checks.conformance import adapters, generation
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Lora, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.checks import equivalence
from vllm_neuron.frameworks.static.graph.layers import lora
from vllm_neuron.frameworks.static.graph.ops import KnownOperators
from vllm_neuron.frameworks.static.graph.parallel import stage
from vllm_neuron.frameworks.static.support import why_unsupported
from vllm_neuron.model import miniature
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.locality import Locality
from vllm_neuron.model.peft import adaptable

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="these are for transformers 4.57 and 5")
both_forms = pytest.mark.parametrize("cpu", [True, False], ids=["cpu-mode", "traced"])
SOME_OLDER = "llama4_text", "mixtral", "qwen2_moe"


@pytest.fixture
def changed_code():
    """For a test that changes our code, whose verdicts must not be remembered."""
    equivalence._require.cache_clear()
    yield
    equivalence._require.cache_clear()


def unsaved(model_type, max_len=4096, pooling=None, classifier=None, **config):
    """Its config.json has only these keys, as one that relies on its class's defaults."""
    checkpoint = Checkpoint("model", {"model_type": model_type, **config}, pooling=pooling)
    return Spec(STATIC, replace(checkpoint, classifier=classifier), "bfloat16", max_len, 8)


@pytest.mark.parametrize("model_type", ["llama", "granite", "olmo2"])
def test_a_window_that_the_models_code_ignores_is_not_applied(models, model_type):
    model = models.get(model_type, sliding_window=20)
    conforms(make_spec(STATIC, model, max_len=64), model, [generation.prompt_lengths])


@pytest.mark.parametrize(
    ("model_type", "config", "expected"),
    [
        ("mistral", {}, [Locality(window=4096)] * 32),
        ("mistral", {"sliding_window": None}, [Locality()] * 32),
        ("gemma3_text", {"sliding_window": 1024}, ([Locality(1024)] * 5 + [Locality()]) * 4),
        ("llama4_text", {}, ([Locality(chunk=8192)] * 3 + [Locality()]) * 12),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 700, "max_window_layers": 3},
            [Locality()] * 3 + [Locality(700)] * 29,
        ),
    ],
)
def test_each_layer_gets_the_window_of_its_own_mask(model_type, config, expected):
    spec = unsaved(model_type, 16384, num_hidden_layers=len(expected), **config)
    assert miniature.of(spec.model, spec.max_len, len(spec.stages)).true_localities == expected
    equivalence.require(spec.target)


def test_the_copy_of_a_70b_model_is_small():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    spec = unsaved("llama", 131072, **LLAMA_8B | sizes | {"num_hidden_layers": 80})
    made = miniature.of(spec.model, spec.max_len)
    assert meta_model(made.checkpoint).num_parameters() < 3e6 and made.length < 64
    assert len(made.true_localities) == 80


@both_forms
def test_a_limit_that_we_lack_is_refused_in_bfloat16_too(cpu):
    """Doge attends to only ``keep_window_size`` keys."""
    spec = replace(unsaved("doge", 1024, **SIZES, keep_window_size=512), cpu=cpu)
    with pytest.raises(UnsupportedError, match=r"DogeForCausalLM .* attention and cache"):
        equivalence.require(spec.target)


@pytest.mark.parametrize("model_type", ["mobilebert", "convbert", "funnel", "yoso"])
def test_a_classifier_that_padding_reaches_is_refused(model_type):
    config = transformers.AutoConfig.for_model(model_type, num_labels=3).to_dict()
    config |= {"block_sizes": [1, 2], "block_repeats": [1, 1]} if model_type == "funnel" else {}
    config |= {"conv_window": 3} if model_type == "yoso" else {}
    spec = unsaved(config.pop("model_type"), 128, "own", "sequence", **config)
    with pytest.raises(UnsupportedError, match=r"a padded prompt does not get .* differ by"):
        equivalence.require(replace(spec, cpu=True).target)


@pytest.mark.skipif(not sdk.IN_CHILD, reason="CTRL needs transformers 5")
def test_stages_hand_over_a_copy_and_are_compared_with_the_whole(models, monkeypatch, changed_code):
    """CTRL scales its embeddings in place."""
    model = models.get("ctrl", **OWN_NAMES, dff=96)
    spec = make_spec(STATIC, model, max_len=48, slots=3, stages=[1, 1])
    conforms_in_stages(spec, model, [generation.staggered_batches])
    equivalence._require.cache_clear()
    copying = stage._NoEmbedding.forward
    monkeypatch.setattr(
        stage._NoEmbedding, "forward", lambda self, ids: (copying(self, ids), self._given.hidden)[1]
    )
    with pytest.raises(UnsupportedError, match=r"cannot run apart .* --pipeline-parallel-size"):
        equivalence.require(spec.target)


@both_forms
@pytest.mark.parametrize(
    "model_type", [*NEWER_ARCHITECTURES, *SOME_OLDER] if sdk.IN_CHILD else ARCHITECTURES
)
def test_every_layer_that_takes_an_adapter_applies_it(models, model_type, cpu):
    spec = make_spec(STATIC, tiny(models, model_type), cpu=cpu, lora=Lora(1, 4), max_len=48)
    assert len(adaptable(spec.model, None)) > 3
    equivalence.require(spec.target)


def test_a_layer_that_skips_its_adapter_is_refused(llama, monkeypatch, changed_code):
    def all_but_down(layer, inputs, output, adding=lora._add_adapter):
        return output if layer.in_features < layer.out_features else adding(layer, inputs, output)

    monkeypatch.setattr(lora, "_add_adapter", all_but_down)
    with pytest.raises(UnsupportedError, match=r"apply an adapter .* target_modules"):
        equivalence.require(make_spec(STATIC, llama, lora=Lora(1, 4)).target)
    equivalence.require(make_spec(STATIC, llama, lora=Lora(1, 4, ["q_proj"])).target)


def test_llama_4_takes_adapters_on_all_but_its_router(models):
    model = tiny(models, "llama4_text")
    assert not [name for name in adaptable(model.checkpoint, None) if "router" in name]
    conforms(make_spec(STATIC, model, lora=Lora(2, 8), max_len=64), model, adapters.CASES)


def test_is_causal_false_lets_every_token_see_every_other(models):
    model = models.get("qwen2")
    config = json.loads(Path(model.path, "config.json").read_text()) | {"is_causal": False}
    checkpoint = replace(model.checkpoint, config=config)
    spec = replace(make_spec(STATIC, model, max_len=64), model=replace(checkpoint, pooling="mean"))
    rows = [Row(slot, 0, prompt(length), Outputs.POOLED) for slot, length in enumerate((5, 40))]
    with opened(spec) as device:
        results = device.submit(rows)()
    for row, result in zip(rows, results, strict=True):
        ids, everywhere = torch.tensor([row.tokens]), torch.zeros(1, 1, row.end, row.end)
        states = model.hf.model(input_ids=ids, attention_mask=everywhere)[0][0].detach()
        assert result.pooled[0] == pytest.approx(states.mean(0).numpy(), abs=1e-4)
    assert "is_causal" in why_unsupported(replace(spec, model=checkpoint).target)


def test_a_window_that_must_be_even_is_no_cause_to_refuse():
    config = {"attention_window": [64, 64], "num_hidden_layers": 2, "num_labels": 3}
    equivalence.require(
        replace(unsaved("longformer", 500, "own", "sequence", **config), cpu=True).target
    )


def test_a_gather_of_many_places_is_left_as_it_is():
    """DeBERTa has one. Comparing each place with every other would take gigabytes."""
    values, places = torch.rand(2, 64, 512), torch.randint(512, (2, 64, 64))
    with torch.profiler.profile() as profile, KnownOperators():
        assert values.gather(-1, places).equal(values.take_along_dim(places, -1))
    assert "aten::where" not in {each.name for each in profile.events()}
