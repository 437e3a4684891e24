"""Lighteval's vllm backend gives what its transformers backend does."""

import re

import pytest
import yaml

from tests.support import sdk
from tests.support.engines import variables
from tests.support.lighteval import evaluate

pytestmark = pytest.mark.skipif(sdk.VLLM not in ("0.16.0", "0.35.0"), reason="not a tested pair")
TASKS = "capitals_choice|1,capitals_say|1"


def arguments(model, folder, **others):
    settings = {"model_name": model.path, "dtype": "float32", "override_chat_template": False}
    return settings | {"cache_dir": str(folder / "answers")} | others


def spelt(settings):
    return ",".join(f"{key}={value}" for key, value in settings.items())


@pytest.fixture(scope="module")
def reference(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return evaluate(
        "accelerate", spelt(arguments(llama, folder, device="cpu", batch_size=1)), TASKS, folder
    )


def assert_same(ours, reference):
    (scores, responses, _), (their_scores, theirs, _) = ours, reference
    assert scores == their_scores and responses.keys() == theirs.keys() and len(theirs) == 20
    for question, response in responses.items():
        # vLLM holds back a character that a random model leaves unfinished.
        texts = (
            [text.rstrip("\ufffd") for text in each["text"]]
            for each in (response, theirs[question])
        )
        assert next(texts) == next(texts)
        assert response["logprobs"] == pytest.approx(theirs[question]["logprobs"], abs=1e-3)
    assert sum(len(each["logprobs"]) for each in responses.values()) == 30


@pytest.mark.slow
def test_two_replicas_of_two_cores_from_a_yaml_file(llama, reference, tmp_path):
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2, "max_model_length": 200}
    settings = arguments(llama, tmp_path, **sizes, generation_parameters={"temperature": 0})
    (tmp_path / "model.yaml").write_text(yaml.dump({"model_parameters": settings}))
    env = variables("neuron") | {"NEURON_RT_VISIBLE_CORES": "4-7"}
    ours = evaluate("vllm", tmp_path / "model.yaml", TASKS, tmp_path, **env)
    assert_same(ours, reference)
    assert sorted(re.findall(r"A replica has NeuronCores (\S+)\.", ours[2])) == ["4-5", "6-7"]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", "neuron"])
def test_its_defaults(llama, reference, tmp_path, where):
    ours = evaluate("vllm", spelt(arguments(llama, tmp_path)), TASKS, tmp_path, **variables(where))
    assert_same(ours, reference)


@pytest.mark.slow
def test_prompts_that_are_cut_to_the_models_own_limit(models, tmp_path):
    model = models.get(
        "gpt2", max_position_embeddings=48, num_key_value_heads=..., intermediate_size=...
    )
    _, responses, log = evaluate(
        "vllm", spelt(arguments(model, tmp_path)), "capitals_choice|1", tmp_path
    )
    assert "reach the limit" in log
    for response in responses.values():
        context, choice = response["input_tokens"][0], response["output_tokens"][0]
        logprobs = model.logits((context + choice)[-48:]).log_softmax(-1)[-len(choice) - 1 : -1]
        expected = float(logprobs[range(len(choice)), choice].sum())
        assert response["logprobs"][0] == pytest.approx(expected, abs=1e-3)
