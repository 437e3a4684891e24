"""Draft models, fused graphs and EAGLE, below vLLM."""

import pytest

from tests.support import sdk
from tests.support.devices import conforms, make_spec, opened
from tests.support.models import eagle3_pair, eagle_pair, prompt
from vllm_neuron.checks.conformance import exact, generation
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.interface import Mode, Outputs, Row
from vllm_neuron.device.spec import Speculation
from vllm_neuron.frameworks.registry import NXDI

# The stand-in takes minutes to compile a large fused graph of TNX.
slow_on_tnx = pytest.mark.slow if sdk.NAME == "tnx" else lambda test: test
QUICK_CASES = generation.fused_runs, exact.exact_draws, exact.exact_drafts


def runs(device, model, length, steps=6):
    """Each fused call's tokens, checked against Hugging Face."""
    tokens, start, counts = prompt(length), 0, []
    for _ in range(steps):
        (result,) = device.submit(
            [Row(0, start, tokens[start:], Outputs.TOKEN, mode=Mode.DRAFT_AND_VERIFY)]
        )()
        assert result.tokens == model.greedy(tokens, len(result.tokens))
        counts.append(len(result.tokens))
        tokens += result.tokens
        start = len(tokens) - 1
    return counts


@slow_on_tnx
def test_a_fused_draft_of_another_size(models, llama):
    draft = models.get("llama", hidden_size=32, num_attention_heads=4, num_hidden_layers=1)
    speculation = Speculation("draft_model", 5, draft.checkpoint, fused=True)
    spec = make_spec(sdk.FRAMEWORK, llama, speculation=speculation, tp=2, max_len=128)
    assert conforms(
        spec, llama, [generation.fused_runs, generation.drafts_and_rejections, exact.exact_drafts]
    ).has_fused_speculation


def test_a_perfect_draft_is_accepted_whole_with_its_zeros(models):
    model = models.get("llama").favouring(0)
    speculation = Speculation("draft_model", 3, model.checkpoint, fused=True)
    with opened(
        make_spec(sdk.FRAMEWORK, model, speculation=speculation, slots=1, max_len=64)
    ) as device:
        assert 0 in model.greedy(prompt(9), 21)[1:]
        assert runs(device, model, 9) == [1, 4, 4, 4, 4, 4]
        (guess,) = device.submit([Row(0, 0, prompt(9), Outputs.TOKEN, mode=Mode.PROPOSE_DRAFTS)])()
        assert guess.tokens == model.greedy(prompt(9), 3)


@slow_on_tnx
def test_a_fused_draft_crosses_the_edge_of_a_bucket(llama):
    draft = llama.perturbed("close", 0.005)
    speculation = Speculation("draft_model", 3, draft.checkpoint, fused=True)
    spec = make_spec(sdk.FRAMEWORK, llama, speculation=speculation, slots=2, max_len=256)
    with opened(spec) as device:
        # Between them, these start a step at each of the last positions of the first bucket.
        counts = [count for length in range(122, 129) for count in runs(device, llama, length, 7)]
        assert {2, 3} & set(counts) and 4 in counts
        runs(device, llama, 236, 5)
        runs(device, llama, 9)


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_eagle(models, method, tp):
    if method == "eagle3" and sdk.NAME == "nxdi-0.5":
        pytest.skip("NxDI has EAGLE 3 from release 0.8")
    target, draft = (eagle_pair if method == "eagle" else eagle3_pair)(models)
    speculation = Speculation(method, 3, draft.checkpoint, fused=True)
    spec = make_spec(NXDI, target, speculation=speculation, tp=tp, max_len=140)
    with opened(spec) as device:
        # The tiny EAGLE 3 head cannot read its own state, so only its first draft is good.
        assert max(runs(device, target, 60, 10)) > (2 if method == "eagle" else 1)
        checker = Checker(device, spec, target.hf)
        for case in generation.CASES if tp > 1 else QUICK_CASES:
            case(checker)
