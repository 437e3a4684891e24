"""Whatever is admitted runs: the longest input of each task, and the most extreme settings."""

import pytest
import torch
import transformers

from tests.support import sdk
from tests.support.classifiers import classifier, logits
from tests.support.engines import Request, engine, params
from tests.support.models import prompt, save
from vllm_neuron.compat.failures import BadRequest


@pytest.mark.parametrize(
    ("task", "model_type", "longest"),
    [
        ("embed", "xlm-roberta", 128),
        ("embed", "bert", 130),
        ("classify", "bert", 130),
        pytest.param("classify", "xlm-roberta", 128, marks=pytest.mark.slow),
        ("token_classify", "distilbert", 130),
    ],
)
def test_the_longest_prompt_of_a_pooling_model(tmp_path, task, model_type, longest):
    if sdk.IS_V0 and task != "embed":
        pytest.skip("needs vLLM 0.13 or later")
    model = classifier(tmp_path, model_type, "token" if task == "token_classify" else "sequence", 3)
    tokens = prompt(longest)
    expected = logits(model.hf, tokens).softmax(-1)
    if task == "embed":
        model = save(model.hf.base_model, tmp_path / "base")
        first = model.hf(torch.tensor([tokens]))[0][0, 0].detach()
        expected = first / first.norm()
    arguments = {} if sdk.IS_V0 else {"pooling_task": task}
    with engine(model, max_model_len=None) as running:
        (output,) = running.llm.encode({"prompt_token_ids": tokens}, **arguments)
        with pytest.raises((ValueError, BadRequest), match="length"):
            running.llm.encode({"prompt_token_ids": [*tokens, 5]}, **arguments)
    torch.testing.assert_close(output.outputs.data, expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def gpt2(models):
    """Its positions are a table, which a sequence that is one too long would overrun."""
    with engine(models.get("gpt2", max_position_embeddings=70), max_model_len=None) as running:
        yield running


def test_the_longest_prompt_of_a_model_that_generates(gpt2):
    gpt2.assert_greedy(*gpt2.run(Request(prompt(69)), Request(prompt(64))))


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.005}, {"allowed_token_ids": [4, 5, 6]}])
def test_a_temperature_beyond_float32_keeps_the_cut(gpt2, cut):
    try:
        settings = params(temperature=1e300, seed=1, **cut)
    except BadRequest:
        pytest.skip("this vLLM refuses such a temperature itself")
    (request,) = gpt2.run(Request(prompt(5), settings))
    assert len(request.tokens) == 8
    scores = gpt2.model.logits(request.prompt + request.tokens)[4:-1]
    for token, row in zip(request.tokens, scores, strict=True):
        assert token in cut.get("allowed_token_ids", row.topk(3).indices.tolist())


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_a_repetition_penalty_beyond_float32(gpt2, penalty):
    tokens = prompt(20)

    def edit(output, scores):
        processor = transformers.RepetitionPenaltyLogitsProcessor(penalty)
        return processor(torch.tensor([tokens + output]), scores[None].double())[0]

    (request,) = gpt2.run(Request(tokens, params(repetition_penalty=penalty)))
    assert request.tokens == gpt2.model.greedy(tokens, 8, edit)


@pytest.mark.parametrize("bias", [1e300, 3e38])
def test_a_bias_beyond_float32(gpt2, bias):
    (request,) = gpt2.run(Request(prompt(5), params(temperature=0.01, logit_bias={9: bias})))
    assert request.tokens == [9] * 8
