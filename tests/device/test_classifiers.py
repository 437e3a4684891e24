"""Classifiers as static graphs, and how a step's prompts are batched."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks import pooling as benchmark
from tests.support import sdk
from tests.support.classifiers import classifier
from tests.support.devices import conforms, make_spec, opened
from vllm_neuron.checks.conformance import embeddings
from vllm_neuron.checks.conformance.checker import Checker, MismatchError
from vllm_neuron.cli import check
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.graph import builder, weights
from vllm_neuron.frameworks.static.graph.pooler_shapes import PoolerShapes
from vllm_neuron.frameworks.validation import audit
from vllm_neuron.model import activations
from vllm_neuron.settings import cache, pooling

KINDS = [
    ("bert", "sequence", 1),
    ("xlm-roberta", "sequence", 1),
    ("modernbert", "sequence", 1),
    ("distilbert", "sequence", 2),
    ("qwen3", "sequence", 1),
    ("llama", "sequence", 3),
    ("bert", "token", 5),
    ("distilbert", "token", 5),
    ("qwen3", "token", 2),
]


def spec_for(model, **changes):
    spec = make_spec(STATIC, model, **{"max_len": 70, "slots": 6} | changes)
    return replace(spec, model=pooling.expected(spec.model))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_classifier_equals_hugging_face_and_is_static(kind, tmp_path):
    model = classifier(tmp_path, *kind)
    audit(spec := spec_for(model))
    conforms(spec, model, embeddings.CASES)
    spec = replace(spec, cpu=False)
    builder.for_tracing(weights.fill(weights.empty_model(spec.target), spec.target), spec.target)


def test_an_encoder_that_embeds_is_static(models):
    spec = make_spec(STATIC, models.get("bert"), cpu=False)
    spec = replace(spec, model=replace(spec.model, pooling="mean"))
    module = builder.for_tracing(
        weights.fill(weights.empty_model(spec.target), spec.target), spec.target
    )
    inputs = next(iter(builder.examples(spec.target, None).values()))
    assert module(**inputs)[0].shape == (spec.slots, 64)


@pytest.mark.parametrize(
    ("kind", "tp"),
    [
        (KINDS[0], 1),
        *(pytest.param(each, 1, marks=pytest.mark.slow) for each in (*KINDS[1:4], KINDS[6])),
        pytest.param(KINDS[4], 2, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_traced_graphs(kind, tp, tmp_path):
    sdk.require_model_builder(in_process=False)
    model = classifier(tmp_path, *kind)
    # The first kind has token types, which must also cross the link to a child.
    python = sdk.child_python() if sdk.IN_CHILD or (kind, tp) == (KINDS[0], 1) else None
    spec = spec_for(model, cpu=False, tp=tp, max_len=40)
    conforms(spec, model, embeddings.CASES, cache=tmp_path / "cache", python=python)


@pytest.mark.slow
@pytest.mark.skipif(sdk.VLLM not in ("0.16.0", "0.35.0"), reason="one for each transformers")
def test_classifiers_lower(tmp_path, monkeypatch):
    if not sdk.IS_REAL:
        python = sdk.environment("xla", "-r requirements/xla.txt")
        if sdk.IN_CHILD:
            sdk.add_transformers_5(python)
        monkeypatch.setenv("VLLM_NEURON_PYTHON", str(python))
    specs = [spec_for(classifier(tmp_path, *kind), cpu=False, max_len=32) for kind in KINDS[:7]]
    assert [report["problems"] for report in check.lower([each.target for each in specs])] == [
        []
    ] * 7


def test_the_cases_catch_a_device_that_drops_token_types(tmp_path):
    model = classifier(tmp_path, "bert")
    with opened(spec := spec_for(model)) as device:
        submit = device.submit
        device.submit = lambda rows: submit([replace(row, second_text=()) for row in rows])
        with pytest.raises(MismatchError, match="is off by"):
            embeddings.embedded_batches(Checker(device, spec, model.hf))


def test_a_decoder_is_scored_before_its_trailing_padding_tokens(tmp_path):
    model, prompts = classifier(tmp_path, "llama", labels=3), [[5, 0, 7, 0, 0], [0, 0], [9, 8, 7]]
    with opened(spec_for(model)) as device:
        rows = [Row(slot, 0, each, Outputs.POOLED) for slot, each in enumerate(prompts)]
        for tokens, result in zip(prompts, device.submit(rows)(), strict=True):
            assert result.pooled[0] == pytest.approx(model.logits(tokens).numpy(), abs=1e-4)


def test_every_prompt_gets_one_row_that_is_wide_enough(llama):
    layout, chance = (
        PoolerShapes(make_spec(STATIC, llama, max_len=1000, slots=64).target),
        random.Random(0),
    )
    for count in range(65):
        rows = [
            Row(at, 0, [2] * chance.randint(1, 1000 // (1 + at % 9)), Outputs.POOLED)
            for at in range(count)
        ]
        calls = layout.calls(rows)
        assert sorted(row.slot for _, group in calls for row in group) == list(range(count))
        for batch, group in calls:
            assert len(group) <= batch.rows and max(row.end for row in group) <= batch.width


def test_most_positions_are_real_at_the_default_settings(llama):
    spec = make_spec(STATIC, llama, cpu=False, max_len=512)
    spec = cache.with_default_slots(replace(spec, model=replace(spec.model, pooling="last")), {})
    layout, lengths, computed = PoolerShapes(spec.target), benchmark.lengths(1024, 0.8), 0
    for first in range(0, len(lengths), spec.slots):
        rows = [Row(0, 0, [2] * each, Outputs.POOLED) for each in lengths[first:][: spec.slots]]
        computed += sum(batch.rows * batch.width for batch, _ in layout.calls(rows))
    assert sum(lengths) / computed > 0.7


@pytest.mark.parametrize(
    ("config", "values", "expected"),
    [
        ({}, [0.0], [0.5]),
        ({}, [0.0, 1.0986], [0.25, 0.75]),
        ({"problem_type": "multi_label_classification"}, [0.0, 1.0986], [0.5, 0.75]),
        ({"problem_type": "regression"}, [3.0], [3.0]),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, [3.0], [3]),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, [1.0], [0.7616]),
    ],
)
def test_the_checkpoints_activation(config, values, expected):
    found = activations.of_classifier(config)(torch.tensor(values))
    assert found.tolist() == pytest.approx(expected, abs=1e-4)
