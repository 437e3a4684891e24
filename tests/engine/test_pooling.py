"""Reranking, classification and Dense modules through vLLM, against Hugging Face."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from vllm import PoolingParams

from tests.support import sdk
from tests.support.classifiers import classifier, logits, with_modules
from tests.support.engines import configure, engine
from tests.support.failing import EMBED
from tests.support.models import Model, prompt, save
from tests.support.server import serve
from vllm_neuron.settings.resolve import spec_of

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENTITIES = "dslim/bert-base-NER"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "What a dull film.",
    "Angela Merkel loved the wonderful museums of Paris. " * 9,
]
YES_OR_NO = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}
MEAN = "Pooling", {"pooling_mode_mean_tokens": True}, None

classifies = pytest.mark.skipif(sdk.IS_V0, reason="needs vLLM 0.13 or later")


def published(name, *texts, kind=transformers.AutoModelForSequenceClassification):
    """Hugging Face's logits for each of TEXTS, which follows ``texts`` in a pair."""
    hf, tokenizer = kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        return [hf(**tokenizer(*texts, each, return_tensors="pt")).logits[0] for each in TEXTS]


def assert_close(ours, expected):
    for one, other in zip(ours, expected, strict=True):
        torch.testing.assert_close(
            torch.as_tensor(one).reshape(other.shape), other, atol=1e-3, rtol=0
        )


def ids(prompts):
    return [{"prompt_token_ids": each} for each in prompts]


@classifies
@pytest.mark.parametrize("where", ["cpu", pytest.param("static", marks=pytest.mark.slow)])
def test_a_published_cross_encoder(where):
    with engine(Model(RERANKER, torch.nn.Identity()), where, max_model_len=128) as running:
        scores = [each.outputs.score for each in running.llm.score(QUERY, TEXTS)]
    assert_close(scores, published(RERANKER, QUERY))  # Its activation is the identity.


@classifies
def test_a_published_classifier_for_which_vllm_has_no_class():
    with engine(Model(SENTIMENT, torch.nn.Identity())) as running:
        probs = [each.outputs.probs for each in running.llm.classify(TEXTS)]
        raw = running.llm.classify(TEXTS, pooling_params=PoolingParams(use_activation=False))
    expected = published(SENTIMENT)
    assert_close(probs, [each.softmax(-1) for each in expected])
    assert_close([each.outputs.probs for each in raw], expected)


@classifies
@pytest.mark.slow
def test_a_published_token_classifier_over_http(tmp_path):
    with serve(ENTITIES, "cpu", tmp_path) as server:
        answer = server.http.post("/pooling", json={"model": ENTITIES, "input": TEXTS}).json()
    expected = published(ENTITIES, kind=transformers.AutoModelForTokenClassification)
    assert_close([each["data"] for each in answer["data"]], [e.softmax(-1) for e in expected])


@classifies
@pytest.mark.slow
def test_the_routes_of_a_cross_encoder(tmp_path):
    with serve(RERANKER, "cpu", tmp_path) as server:

        def post(route, **body):
            return server.http.post(route, json={"model": RERANKER} | body)

        assert post("/rerank", query=QUERY, documents=["word " * 600]).status_code == 400
        ranked = post("/rerank", query=QUERY, documents=TEXTS).json()["results"]
        scored = post("/score", text_1=QUERY, text_2=TEXTS).json()["data"]
        for route in "/v1/rerank", "/v2/rerank":
            again = post(route, query=QUERY, documents=TEXTS).json()["results"]
            assert [each["index"] for each in again] == [each["index"] for each in ranked]
        again = post("/v1/score", text_1=QUERY, text_2=TEXTS).json()["data"]
        assert_close([each["score"] for each in again], published(RERANKER, QUERY))
        classified = post("/classify", input=TEXTS).json()["data"]
        pooled = post("/pooling", input=TEXTS, task="classify").json()["data"]
    paired, alone = published(RERANKER, QUERY), published(RERANKER)
    assert ranked[0]["index"] == 0
    assert_close([e["relevance_score"] for e in ranked], [paired[e["index"]] for e in ranked])
    assert_close([each["score"] for each in scored], paired)
    assert_close([each["probs"] for each in classified], alone)
    assert_close([each["data"] for each in pooled], alone)


@classifies
@pytest.mark.slow
def test_a_token_classifier(tmp_path):
    model, prompts = classifier(tmp_path, "distilbert", "token", 5), [prompt(n) for n in (1, 9, 40)]
    with engine(model, max_model_len=64) as running:
        outputs = running.llm.encode(ids(prompts), pooling_task="token_classify")
    expected = [logits(model.hf, each).softmax(-1) for each in prompts]
    assert_close([each.outputs.data for each in outputs], expected)


@classifies
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["xlm-roberta", "modernbert", "distilbert", "qwen3"])
def test_tiny_rerankers(model_type, tmp_path):
    model = classifier(tmp_path, model_type)
    with engine(model, max_model_len=None) as running:
        outputs = running.llm.score("the rain", ["in line", "a stone in the old shed", "no"])
    assert running.spec.max_len == {"xlm-roberta": 128, "qwen3": 1024}.get(model_type, 130)
    expected = [logits(model.hf, each.prompt_token_ids).sigmoid() for each in outputs]
    assert_close([each.outputs.score for each in outputs], expected)


@classifies
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_language_model_reranks_by_two_tokens(models, is_tied):
    model = models.get("qwen3", head_dim=16, tie_word_embeddings=is_tied)
    with engine(model, hf_overrides=YES_OR_NO, **EMBED) as running:
        outputs = running.llm.score("the rain", ["in line", "a stone in the old shed", "no"])
        tokens = running.llm.get_tokenizer().convert_tokens_to_ids(["n", "y"])
    expected = [model.logits(e.prompt_token_ids)[-1, tokens].softmax(-1)[1] for e in outputs]
    assert_close([each.outputs.score for each in outputs], expected)


@classifies
def test_a_bad_pair_fails_alone(tmp_path):
    hf = classifier(tmp_path, "bert").hf
    tokenizer = transformers.AutoTokenizer.from_pretrained(save(hf, tmp_path).path)
    hf.bert.embeddings.word_embeddings.weight.data[tokenizer.convert_tokens_to_ids("!")] = math.inf
    hf.bert.embeddings.token_type_embeddings.weight.data.zero_()
    with engine(save(hf, tmp_path), max_model_len=64, hf_overrides={"bos_token_id": 1}) as running:
        good, bad = running.llm.score("the rain", ["in line", "!"])
        other, failed = running.llm.classify(["stone", "!"])
        params = PoolingParams(extra_kwargs={"compressed_token_type_ids": "first"})
        with pytest.raises(Exception, match="where a pair's second text lies"):
            running.llm.classify("stone", pooling_params=params)
    assert "finite" in bad.error.message and "finite" in failed.error.message
    assert math.isnan(bad.outputs.score) and failed.outputs.probs == []
    expected = [logits(hf, each.prompt_token_ids).sigmoid() for each in (good, other)]
    assert_close([good.outputs.score, other.outputs.probs], expected)


def test_dense_modules_and_dimensions(tmp_path):
    model = save(classifier(tmp_path, "bert").hf.bert, tmp_path / "base")
    first, second = torch.nn.Linear(64, 24), torch.nn.Linear(24, 12, bias=False)
    modules = [
        ("Dense", {"in_features": each.in_features, "out_features": each.out_features} | more,
         {f"linear.{name}": tensor for name, tensor in each.state_dict().items()})
        for each, more in (
            (first, {"activation_function": "torch.nn.modules.activation.Tanh"}),
            (second, {"activation_function": "torch.nn.modules.linear.Identity", "bias": False}),
        )
    ]  # fmt: skip
    with_modules(model, MEAN, *modules, ("Normalize", {}, None))
    prompts, sizes = [prompt(5), prompt(40)], [None, 4]
    with engine(model, max_model_len=64, hf_overrides={"is_matryoshka": True}) as running:
        params = [PoolingParams(dimensions=size) for size in sizes]
        outputs = running.llm.embed(ids(prompts), pooling_params=params)
        if not sdk.IS_V0:
            with pytest.raises(Exception, match="12"):
                running.llm.embed(ids(prompts), pooling_params=PoolingParams(dimensions=13))
    with torch.no_grad():
        means = [model.hf(torch.tensor([each]))[0][0].mean(0) for each in prompts]
        cut = [second(first(each).tanh())[:size] for each, size in zip(means, sizes, strict=True)]
    assert_close([each.outputs.embedding for each in outputs], [each / each.norm() for each in cut])
    Path(model.path, "2_Dense/model.safetensors").unlink()
    with (
        pytest.raises(ValueError, match=r"2_Dense .* lacks the weights"),
        engine(model, max_model_len=64),
    ):
        pass


@classifies
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"convert": "classify"}, "has no classifier's head"),
        ({"hf_overrides": YES_OR_NO | {"classifier_from_token": ["n", "maybe"]}}, "not one token"),
        ({"hf_overrides": YES_OR_NO | {"is_original_qwen3_reranker": False}}, "needs a method"),
        ({"hf_overrides": YES_OR_NO | {"logit_scale": 2}}, "would ignore this model's logit_scale"),
        ({"hf_overrides": {"architectures": ["Qwen2ForRewardModel"]}}, "lacks the head of"),
        (
            {"hf_overrides": YES_OR_NO | {"sbert_ce_default_activation_function": "my.Own"}},
            "names the activation my.Own",
        ),
    ],
)
def test_what_is_refused(models, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(models.get("qwen3", head_dim=16, tie_word_embeddings=True), **EMBED, **arguments)


def test_a_classifier_is_accepted_or_refused_before_it_loads(tmp_path):
    model = classifier(tmp_path, "distilbert", labels=2)
    if sdk.IS_V0:
        with pytest.raises(ValueError, match=r"use vLLM 0\.13 or later"):
            configure(model)
    else:
        spec = spec_of(configure(model))
        assert (spec.task.value, spec.slots) == ("classify", 64)


@classifies
@pytest.mark.slow
def test_the_example_retrieves_reranks_and_answers():
    command = [sys.executable, Path(__file__).parents[2] / "examples/rerank.py"]
    variables = dict(os.environ)
    del variables["VLLM_ENABLE_V1_MULTIPROCESSING"]
    lines = subprocess.check_output(command, env=variables, text=True, timeout=900).splitlines()
    best, answer = (next(e for e in lines if e.startswith(word)) for word in ("Best", "Answer"))
    assert "Canberra is the capital" in best and "Canberra" in answer
