"""NeMo's exporter swallows errors, so these check its text."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.support import sdk
from tests.support.engines import variables
from tests.support.models import tokenizer
from tests.support.server import free_port

pytestmark = pytest.mark.skipif(sdk.VLLM not in ("0.16.0", "0.35.0"), reason="not a tested pair")
TEXT = "the sun is hot"
GIVEN = tokenizer().encode(TEXT)


@pytest.fixture(scope="module")
def found(llama, adapters):
    python = sdk.environment(
        f"nemo-{sdk.VLLM}",
        f"-r requirements/vllm-{sdk.VLLM}.txt -r requirements/nemo.txt "
        "--override requirements/nemo-overrides.txt -e .",
        "--no-deps nemo-export-deploy==0.4.0",
    )
    env = os.environ | variables("neuron" if sdk.is_present() else "cpu")
    env |= {
        "VLLM_NEURON_MAX_MODEL_LEN": "100",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "PYTRITON_TRITON_CONFIG_METRICS_PORT": str(free_port()),
    }
    script = Path(__file__).with_name("nemo_session.py")
    words = [
        python,
        script,
        llama.path,
        TEXT,
        str(free_port()),
        *(each.path for each in adapters[:2]),
    ]
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=900)
    assert "\nFOUND " in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(done.stdout.partition("\nFOUND ")[2].partition("\n")[0])


def logprobs(model, tokens):
    return model.logits(tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


def test_forward(found, llama):
    greedy, expected = found["greedy"], llama.greedy(GIVEN, 5)
    assert greedy["token_ids"] == [expected]
    assert greedy["sentences"] == [tokenizer().decode(expected)]
    assert len(greedy["log_probs"][0]) == 5 and len(greedy["prompt_log_probs"][0]) == len(GIVEN) - 1


def test_sampling(found, llama):
    first, again, other = found["sampled"]
    assert first == again != other and len(first) == 9
    best = llama.logits(GIVEN + first)[len(GIVEN) - 1 : -1].topk(6).indices.tolist()
    assert all(token in row for token, row in zip(first, best, strict=True))


def test_two_adapters_with_one_id(found, adapters):
    a, b = (each.greedy(GIVEN, 5) for each in adapters[:2])
    assert found["adapted"] == [a, b, a] and a != b


def test_a_failed_request_raises(found):
    assert "not finite" in found["failure"]


def test_ray_infer_fn_with_echo(found, llama):
    expected = logprobs(llama, GIVEN + llama.greedy(GIVEN, 5))
    assert found["ray"]["log_probs"][0] == pytest.approx(expected, abs=1e-4)
    assert len(found["ray"]["top_logprobs"][0]) == len(expected)


def test_through_triton(found):
    assert found["triton"]["choices"][0]["text"] in (
        found["greedy"]["sentences"],
        [found["greedy"]["sentences"]],
    )


def test_embedding(found, llama):
    state = llama.hf.model(torch.tensor([GIVEN]))[0][0, -1].detach()
    assert found["embedding"] == pytest.approx((state / state.norm()).tolist(), abs=1e-4)
