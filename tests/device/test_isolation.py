"""On every real Device, a request that overflows or crashes it fails alone. This needs no vLLM."""

import copy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.core.fake_engine import FakeEngine, Request
from tests.device.test_stages import pipeline
from tests.support import sdk
from tests.support.devices import NGRAM, make_spec, opened
from tests.support.models import prompt, save
from vllm_neuron.checks import startup
from vllm_neuron.core.options import Options
from vllm_neuron.core.pooling import Prompt
from vllm_neuron.core.recovery import RequestError
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Speculation
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.frameworks.registry import NXDI, STATIC

POISON = 511


def with_embedding(llama, value):
    """The model never says POISON, whose embedding is ``value``."""
    hf = copy.deepcopy(llama.hf)
    hf.model.embed_tokens.weight.data[POISON] = value
    hf.lm_head.weight.data[POISON] = 0
    return save(hf, Path(f"{llama.path}-embedding-{value}"))


@pytest.fixture(scope="module")
def poisoned(llama):
    return with_embedding(llama, torch.inf)


def innocent(length, count=8):
    return Request([token % POISON for token in prompt(length)], Options(max_tokens=count))


def run(engine, *requests, steps=1000):
    engine.waiting += requests
    for _ in range(steps):
        if not engine.is_idle:
            engine.step(128)


def assert_greedy(model, *requests):
    for each in requests:
        assert (each.error, each.output) == (
            None,
            model.greedy(each.prompt, each.options.max_tokens),
        )


def assert_prefix_outlasts_an_overflow(model, engine, device):
    shared = innocent(128).prompt
    first, bad, last = (
        Request([*shared, *rest], Options(max_tokens=4)) for rest in ([5], [6, POISON, 7], [8])
    )
    run(engine, first)
    run(engine, bad)
    rows, submit = [], device.submit
    device.submit = lambda given: (rows.extend(given), submit(given))[1]
    run(engine, last)
    assert "is not finite" in str(bad.error) and rows[0].start == len(shared)
    assert_greedy(model, first, last)


@pytest.mark.parametrize(
    ("framework", "changes"),
    [
        (STATIC, {}),
        (STATIC, {"paged": True, "speculation": NGRAM}),
        (STATIC, {"paged": True, "cpu": False}),
        (NXDI, {"paged": True, "tp": 2}),
        (sdk.FRAMEWORK, {}),
        (NXDI, {"speculation": "fused"}),
    ],
    ids=["cpu", "cpu-paged-ngram", "static", "nxdi-paged-tp2", "slots", "nxdi-fused"],
)
def test_an_overflow_reaches_no_other_request(poisoned, framework, changes):
    if changes.get("cpu") is False:
        sdk.require_model_builder()
    if changes.get("speculation") == "fused":
        changes = {"speculation": Speculation("draft_model", 3, poisoned.checkpoint, fused=True)}
    spec = make_spec(framework, poisoned, **changes)
    with opened(spec) as device:
        engine = FakeEngine(device, spec, overlaps=not spec.speculation)
        neighbours = [innocent(5, 12), innocent(21, 12)]
        run(engine, *neighbours, steps=3)
        # It is long, so that a short prompt in its place overwrites only a part of it.
        bad = Request([*innocent(130).prompt, POISON, 7], Options(max_tokens=4))
        run(engine, bad)
        later = [innocent(125 + slot) for slot in range(spec.slots)]
        run(engine, *later)
        if spec.paging:
            assert_prefix_outlasts_an_overflow(poisoned, engine, device)
    assert not bad.output and "is not finite" in str(bad.error)
    assert_greedy(poisoned, *neighbours, *later)


def test_the_child_keeps_the_prefix_cache_through_an_overflow(poisoned):
    spec = make_spec(STATIC, poisoned, paged=True)
    with opened(spec, python=sys.executable) as device:
        assert_prefix_outlasts_an_overflow(poisoned, FakeEngine(device, spec, True), device)


@pytest.mark.skipif(sdk.IS_V0, reason="pipelines need vLLM 0.16")
def test_a_pipeline_keeps_the_prefix_cache_unless_a_stage_has_failed(poisoned):
    spec = make_spec(STATIC, poisoned, paged=True, stages=[1, 1])
    with pipeline(spec) as device:
        assert_prefix_outlasts_an_overflow(poisoned, FakeEngine(device, spec, True), device)
        # Nobody takes this step's error, as when the step before it has given NaN.
        device.submit([Row(0, 0, [10**6], Outputs.LOGITS, blocks=[1])])
        with pytest.raises(DeviceLostError, match="lost the blocks"):
            device.clear_cache([1])
        device.clear_cache()
        device.clear_cache([1])


def test_an_overflow_in_float16_is_an_error_on_every_route(llama):
    spec = make_spec(STATIC, with_embedding(llama, 1e5), dtype="float16")
    routes = [{}, {"temperature": 1.0}, {"logprobs": 1}, {"prompt_logprobs": 0}]
    requests = [Request([5, POISON, 9], Options(max_tokens=6, **each)) for each in routes]
    with opened(spec) as device:
        run(FakeEngine(device, spec, overlaps=True), *requests)
    assert all(not each.output and "overflows float16" in str(each.error) for each in requests)


def test_an_embedding_that_is_not_finite_fails_alone(poisoned):
    spec = replace(make_spec(STATIC, poisoned), model=replace(poisoned.checkpoint, pooling="last"))
    with opened(spec) as device:
        good, bad = Stepper(device, spec).embed([Prompt([5, 6, 7]), Prompt([5, POISON])])
    expected = poisoned.hf.model(torch.tensor([[5, 6, 7]]))[0][0, -1]
    assert good[0] == pytest.approx(expected.detach().numpy(), abs=1e-4)
    assert isinstance(bad, RequestError)


@pytest.mark.parametrize("error", [DeviceLostError, RuntimeError])
def test_a_request_that_always_crashes_the_device_fails_alone(poisoned, error):
    spec = make_spec(STATIC, poisoned, paged=True)
    with opened(spec) as device:
        submit = device.submit

        def crash_on_poison(rows):
            if any(POISON in row.tokens for row in rows):
                raise error("The runtime failed.")
            return submit(rows)

        device.submit = crash_on_poison
        engine, neighbours = FakeEngine(device, spec, overlaps=True), [innocent(5), innocent(21)]
        run(engine, *neighbours, steps=2)
        bad = [Request([7, POISON, 9 + index], Options(max_tokens=4)) for index in range(5)]
        run(engine, *bad)
    assert all("crashes the device every time" in str(each.error) for each in bad)
    assert_greedy(poisoned, *neighbours)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_check_at_start_finds_a_copy_that_ignores_its_offset(llama, monkeypatch, is_wrong):
    with opened(spec := make_spec(STATIC, llama, paged=True, max_len=64)) as device:
        if is_wrong:
            clear = device.runtime.clear_blocks
            monkeypatch.setattr(device.runtime, "clear_blocks", lambda blocks: clear([0]))
        report = startup.check(device, spec)
    assert bool(report.clearing_fault) == is_wrong and not report.logits_fault
