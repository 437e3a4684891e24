"""A hybrid of recurrent and attention layers through the engine, under transformers 5."""

import pytest

from tests.support import engines, sdk
from tests.support.architectures import tiny
from tests.support.engines import Request, metric, params
from tests.support.models import prompt
from vllm_neuron.builds import key
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
UNNAMED = {"VLLM_NEURON_FRAMEWORK": ""}


@pytest.mark.parametrize("where", ["cpu", "static"])
def test_chunks_preemption_and_a_lost_device(models, where, log, monkeypatch):
    sizes = {"max_model_len": 128, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 24}
    model = tiny(models, "qwen3_next")
    with engines.engine(model, where, UNNAMED, **engines.PAGED, **sizes) as running:
        assert "Prefix caching is off" in log.text
        assert running.spec.newer_transformers == (where == "static")
        device, calls = running.worker.model_runner.stepper.device, iter(range(10**6))
        submit = device.submit

        def lose_once(rows):
            if next(calls) == 20:
                raise RuntimeError("The device is lost.")
            return submit(rows)

        monkeypatch.setattr(device, "submit", lose_once)
        names = "neuron:device_restarts_total", "vllm:num_preemptions_total"
        before = list(map(metric, names))
        requests = running.run(
            *(Request(prompt(32) + prompt(5 + at, at), params(30), 2 * at) for at in range(4))
        )
        restarts, preemptions = (
            metric(each) - old for each, old in zip(names, before, strict=True)
        )
        assert restarts == 1 and preemptions
        running.assert_greedy(*requests)

        # Top-p keeps hundreds of tokens here, so the host samples some of them.
        wide = {"temperature": 1.5, "top_p": 0.6, "seed": 1}
        scored = Request(prompt(30), params(40, prompt_logprobs=0))
        sampled, _ = running.run(Request(prompt(9), params(40, **wide)), scored)
        running.assert_greedy(scored)
        assert (
            sum(row.start == 0 and row.tokens[0] == scored.prompt[0] for row in running.rows) == 1
        )
        (on_host,) = running.run(Request(prompt(9), params(40, logit_bias={5: 0.0}, **wide)))
        assert sampled.tokens == on_host.tokens


def test_speculation_is_switched_off(models, log):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    sizes = {"max_model_len": 64, "speculative_config": ngram}
    with engines.engine(tiny(models, "granitemoehybrid"), **sizes) as running:
        assert "Speculation is off" in log.text and not running.spec.speculation
        running.assert_greedy(*running.run(Request(prompt(6) * 3), Request(prompt(9), arrives=2)))


def test_only_a_model_that_needs_transformers_5_gets_it(models, monkeypatch):
    for name, value in engines.variables("static").items():
        monkeypatch.setenv(name, value)
    dense = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 8}
    assert spec_of(
        engines.configure(models.get("granitemoehybrid", **dense), "static")
    ).newer_transformers
    for model_type, release in ("qwen3_moe", "4"), ("gpt_oss", "5"), ("ministral3", "5"):
        spec = spec_of(engines.configure(tiny(models, model_type), "static"))
        assert key.of_graphs(spec.target, str).fields["version.transformers"][0] == release
