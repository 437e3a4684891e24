"""What changes in the middle of a run of accepted drafts takes effect at that very token."""

import copy
from pathlib import Path

import pytest
import torch
from vllm import SamplingParams

from tests.engine.test_options import grammar
from tests.support import sdk
from tests.support.engines import Request, engine, params
from tests.support.models import VOCABULARY, prompt, save, tokenizer

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="0.9.2 takes a run's tokens one at a time")
OPENING, CLOSING = VOCABULARY, VOCABULARY + 1
GIVEN, THOUGHT = [*prompt(6, 1), OPENING], 6
CHOICES = ["00110", "22332"]


@pytest.fixture(scope="module")
def thinker(llama):
    """It is its own draft model, so all drafts are accepted. It thinks for THOUGHT tokens."""
    hf = copy.deepcopy(llama.hf)
    hf.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    hf.model.embed_tokens.weight.data[OPENING:] = hf.model.embed_tokens.weight.data[5:7]
    head = hf.lm_head.weight.data
    head[OPENING:] = 0
    thought = hf.generate(torch.tensor([GIVEN]), max_new_tokens=THOUGHT + 1, do_sample=False)
    head[CLOSING] = 1.01 * head[thought[0, -1]]
    model, words = save(hf, Path(f"{llama.path}-thinker")), tokenizer()
    words.add_tokens(["<think>", "</think>"])
    words.save_pretrained(model.path)
    assert model.greedy(GIVEN, THOUGHT + 1).index(CLOSING) == THOUGHT
    drafts = {"model": model.path, "num_speculative_tokens": 4}
    with engine(model, speculative_config=drafts, reasoning_parser="deepseek_r1") as running:
        yield running


def choosing(**options):
    return params(20, ignore_eos=False, **grammar(choice=CHOICES), **options)


def assert_chooses_after(running, request, thought):
    assert request.tokens[: len(thought) + 1] == [*thought, CLOSING]
    answer = request.tokens[len(thought) + 1 :]
    assert running.llm.get_tokenizer().decode(answer, skip_special_tokens=True) in CHOICES


def test_a_grammar_starts_wherever_in_a_run_the_thinking_ends(thinker):
    thought = thinker.model.greedy(GIVEN, THOUGHT)
    requests = [Request(GIVEN + thought[:count], choosing()) for count in range(THOUGHT)]
    for count, request in enumerate(thinker.run(*requests)):
        assert_chooses_after(thinker, request, thought[count:])
    assert len(set(requests[0].steps[:THOUGHT])) == 2  # The thinking still has its drafts.


@pytest.mark.skipif(
    not hasattr(SamplingParams, "thinking_token_budget"), reason="this release has no budgets"
)
def test_a_grammar_starts_wherever_in_a_run_the_budget_ends(thinker):
    thought = thinker.model.greedy(GIVEN, THOUGHT)
    requests = [Request(GIVEN, choosing(thinking_token_budget=n)) for n in range(1, THOUGHT)]
    for budget, request in enumerate(thinker.run(*requests), 1):
        assert_chooses_after(thinker, request, thought[:budget])


def test_the_first_stop_string_in_a_run_ends_the_answer(thinker):
    """The second and the fourth token are in one run, and the later string is listed first."""
    words = thinker.llm.get_tokenizer()
    for seed in range(50):
        given = prompt(5, seed) + words.encode(" the rain")  # It ends on a whole character.
        tokens = thinker.model.greedy(given, 4)
        first, early, between, late = (words.decode([each]) for each in tokens)
        text = first + early + between + late
        if text.isascii() and text.count(early) == text.count(late) == 1:
            break
    (request,) = thinker.run(Request(given, params(12, stop=[late, early], logprobs=0)))
    assert (request.completion.text, request.completion.stop_reason) == (first, early)
    assert request.tokens == tokens[:2]
    assert [list(each) for each in request.completion.logprobs] == [[each] for each in tokens[:2]]
