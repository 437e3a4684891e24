"""A user who is not root serves a model with a tied head, with default flags and no fallback."""

from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch
import transformers

from tests.support import sdk
from tests.support.models import Model
from tests.support.ordinary_user import ordinary_user
from tests.support.server import serve
from vllm_neuron.core.options import Options
from vllm_neuron.core.sampler import Sampler
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.machine import hardware

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = "The capital of France is", "Once upon a time", "def add(a, b):", "Water boils at"
GREEDY = {"temperature": 0}
SAMPLED = (
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 1},
    {"temperature": 1.0, "top_k": 8, "repetition_penalty": 1.2, "seed": 2},
)
# By default the model runs in 16 bits. This is in standard deviations of a position's logits.
ROUNDING = 0.25


@pytest.fixture(scope="module", params=["tiny", "smollm2"])
def model(request, models):
    if request.param == "tiny":
        return models.get("llama", tie_word_embeddings=True, max_position_embeddings=256)
    path = huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
    return Model(path, transformers.AutoModelForCausalLM.from_pretrained(path).float())


def answer(server, given, options):
    """Returns the tokens, and their logprobs."""
    body = {"prompt": given, "max_tokens": 8, "ignore_eos": True}
    body |= {"logprobs": 0, "return_tokens_as_token_ids": True}
    response = server.http.post("/v1/completions", json=body | options)
    assert response.status_code == 200, response.text
    reported = response.json()["choices"][0]["logprobs"]
    tokens = [int(each.removeprefix("token_id:")) for each in reported["tokens"]]
    return tokens, torch.tensor(reported["token_logprobs"])


@pytest.mark.parametrize(
    ("where", "tp"),
    [("static", 1), ("static", 2), ("neuron", 1)],
    ids=["static", "static-tp2", "nxdi"],
)
def test_default_flags(model, where, tp):
    sdk.require(NXDI)
    assert model.hf.lm_head.weight is model.hf.get_input_embeddings().weight
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.path)
    requests = [(tokenizer.encode(text), each) for text in TEXTS for each in (GREEDY, *SAMPLED)]
    with ordinary_user() as user:
        assert int(user.run("id", "-u").stdout) != 0
        if not sdk.IS_REAL:
            assert "denied" in user.run("cat", hardware.SYSFS / "neuron0/core_count").stderr
        flags = ["--tensor-parallel-size", str(tp)] * (tp > 1)
        surroundings = {"prefix": user.prefix, "env": user.variables, "seconds": 3600}
        with serve(user.copy_of(model.path), where, user.home, *flags, **surroundings) as server:
            with ThreadPoolExecutor(len(requests)) as pool:  # So that calls have several rows.
                answers = list(pool.map(lambda each: answer(server, *each), requests))
            assert f"on {STATIC if where == 'static' else NXDI} in" in server.log
            assert "passed the check at start" in server.log and "Falling back" not in server.log
            # No other sampler on a device takes seeds and penalties.
            assert server.metric("neuron:sampled_rows_total", where="device") > 0
            assert server.metric("neuron:sampled_rows_total", where="host") == 0

    same_draws = []
    for (given, options), (tokens, logprobs) in zip(requests, answers, strict=True):
        logits = model.logits(given + tokens)[len(given) - 1 : -1]
        chosen, slack = logits[range(8), tokens], ROUNDING * logits.std(-1)
        if options is GREEDY:
            assert (chosen > logits.amax(-1) - slack).all()
        else:
            sampler = Sampler(Options(**options), given, options["seed"])
            for index, token in enumerate(tokens):
                expected, _ = sampler.sample(given + tokens[:index], logits[index].numpy())
                same_draws.append(token == expected)
        assert ((chosen - logits.logsumexp(-1) - logprobs).abs() < slack).all()
    # A seed draws the same token from Hugging Face's logits, unless rounding moves a boundary.
    assert sum(same_draws) > 0.8 * len(same_draws)
