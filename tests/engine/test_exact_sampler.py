"""Ordinary requests are sampled on the device, from exactly Hugging Face's distribution."""

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from tests.engine.test_options import grammar
from tests.support import engines, sdk
from tests.support.engines import PAGED, Request, metric, params
from tests.support.models import prompt
from vllm_neuron.device.interface import LAST_SAMPLED
from vllm_neuron.frameworks.registry import NXDI

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.3},
    {"temperature": 1.2, "top_p": 0.7},  # This keeps hundreds of tokens, so some draws fall back.
    {"temperature": 0.9, "min_p": 0.1, "frequency_penalty": -0.4, "presence_penalty": 1.0},
]


@pytest.fixture(
    scope="module",
    params=[("neuron", 1), ("neuron", 2), ("static", 2)],
    ids=["neuron", "neuron-tp2", "static-tp2"],
)
def engine(request, llama):
    where, tp = request.param
    engines.only_on(NXDI, where)
    # Four sequences of the first test do not fit in this cache together.
    sizes = {"max_model_len": 128, "num_gpu_blocks_override": 14, "tensor_parallel_size": tp}
    with engines.engine(llama, where, **PAGED, **sizes) as running:
        yield running


def chances_by_hugging_face(logits, history, output, settings):
    ids, scores = torch.tensor([history]), logits[None].clone()
    scores = transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))(
        ids, scores
    )
    times = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=len(logits))
    scores -= times * settings.get("frequency_penalty", 0)
    scores -= (times > 0) * settings.get("presence_penalty", 0)
    scores /= settings["temperature"]
    warpers = {
        "min_p": transformers.MinPLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    for name in filter(settings.get, warpers):
        scores = warpers[name](settings[name])(ids, scores)
    return scores[0].double().softmax(-1).numpy()


def quantiles(model, request, settings, chance):
    """Where each token falls in its distribution. For an exact sampler these are uniform."""
    logits = model.logits(request.prompt + request.tokens)[len(request.prompt) - 1 :]
    for index, token in enumerate(request.tokens):
        output = request.tokens[:index]
        chances = chances_by_hugging_face(logits[index], request.prompt + output, output, settings)
        assert chances[token] > 0, settings
        yield chances[chances > chances[token]].sum() + chance.random() * chances[token]


def test_the_distribution_holds_through_hits_preemption_and_a_lost_device(engine, monkeypatch):
    device, count = engine.worker.model_runner.stepper.device, iter(range(10**6))
    submit = device.submit

    def fail_now_and_then(rows):
        if next(count) in (25, 110):
            raise RuntimeError("The device is lost.")
        return submit(rows)

    monkeypatch.setattr(device, "submit", fail_now_and_then)
    names = "neuron:device_restarts_total", "vllm:num_preemptions_total"
    before = [*map(metric, names), *(sampled_rows(each) for each in ("device", "host"))]
    settings = SETTINGS * 3
    requests = engine.run(
        *(
            Request(prompt(32) + prompt(3 + seed, seed), params(48, seed=seed, **each), seed)
            for seed, each in enumerate(settings)
        )
    )
    after = [*map(metric, names), *(sampled_rows(each) for each in ("device", "host"))]
    restarts, preemptions, on_device, on_host = np.subtract(after, before)
    assert restarts == 2 and (preemptions or sdk.IS_V0)
    assert any(each.output.num_cached_tokens for each in requests)
    assert 0 < on_host < 0.04 * on_device
    chance = np.random.default_rng(0)
    found = [
        list(quantiles(engine.model, *pair, chance))
        for pair in zip(requests, settings, strict=True)
    ]
    for first in range(len(SETTINGS)):
        assert stats.kstest(np.ravel(found[first :: len(SETTINGS)]), "uniform").pvalue > 1e-3
    assert stats.kstest(np.ravel(found), "uniform").pvalue > 1e-3

    # A bias of zero changes nothing, except that the host has to sample.
    for seed in 2, 3, 4:
        alone = params(20, seed=seed, logit_bias={5: 0.0}, **settings[seed])
        assert (
            engine.run(Request(requests[seed].prompt, alone))[0].tokens
            == requests[seed].tokens[:20]
        )


def sampled_rows(where):
    return metric("neuron:sampled_rows_total", where=where)


def test_steps_overlap_from_the_prefill_on(engine):
    if not getattr(engine.llm.llm_engine.vllm_config.scheduler_config, "async_scheduling", False):
        pytest.skip("this release launches a step only after the last has ended")
    narrow = [SETTINGS[0], SETTINGS[2], SETTINGS[4], {"logprobs": 5}]
    engine.run(*(Request(prompt(9, n), params(6, **each), 2 * n) for n, each in enumerate(narrow)))
    decodes = [row for row in engine.rows if not row.is_prefill]
    assert len(decodes) >= 20 and all(row.tokens == [LAST_SAMPLED] for row in decodes)
    assert not any(row.outputs.logits for row in engine.rows)


def test_the_device_samples_a_json_schema_as_the_host_does(engine):
    if not engine.worker.model_runner.stepper.device.capabilities.applies_masks:
        assert sdk.IS_V0
        pytest.skip("NxDI 0.5 gets no graphs that apply masks")
    schema = {"type": "array", "items": {"enum": ["red", "green", 7, None]}, "minItems": 9}

    def run(**options):
        options |= grammar(json=schema) | {"ignore_eos": False}
        settings = [{}, {"seed": 1, **SETTINGS[2]}, {"seed": 2, **SETTINGS[4]}]
        before = [sampled_rows(each) for each in ("device", "host")]
        plain, *masked = engine.run(
            Request(prompt(6), params(4)),
            *(
                Request(prompt(5 + n, n), params(10, **each, **options), n)
                for n, each in enumerate(settings)
            ),
        )
        engine.assert_greedy(plain)
        after = [sampled_rows(each) for each in ("device", "host")]
        return [each.tokens for each in masked], np.subtract(after, before).tolist()

    tokens, counts = run()
    assert counts == [34, 0] and len(set(map(tuple, tokens))) == 3
    if getattr(engine.llm.llm_engine.vllm_config.scheduler_config, "async_scheduling", False):
        decodes = [row for row in engine.rows if row.outputs.kept and not row.is_prefill]
        assert len(decodes) >= 27 and all(row.tokens == [LAST_SAMPLED] for row in decodes)
    # A bias of zero changes nothing, except that the host has to sample.
    assert run(logit_bias={5: 0.0}) == (tokens, [4, 30])


def test_a_row_that_needs_the_host_copies_only_its_own_logits(engine, monkeypatch):
    if sdk.IN_CHILD or sdk.IS_REAL:
        pytest.skip("needs the stand-in in this process")
    from nxdi_on_cpu.runtime import DeviceTensor

    copied, copy = [], DeviceTensor.cpu
    monkeypatch.setattr(
        DeviceTensor, "cpu", lambda self: (copied.append(self.numel()), copy(self))[1]
    )
    rare = Request(prompt(7), params(6, logit_bias=dict.fromkeys([3, 4, 5], 100)))
    engine.run(rare, *(Request(prompt(5, n), params(6, **SETTINGS[2])) for n in range(3)))
    share = 512 // engine.spec.tp
    assert set(rare.tokens) <= {3, 4, 5}
    assert max(copied) == share and 6 <= copied.count(share) / engine.spec.tp <= 7
