"""Stock `vllm serve` of a real model, with no other flag, answers the openai client."""

import pytest

from tests.support.server import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=pytest.mark.slow), "neuron"])
def test_smollm2(where, tmp_path):
    # The check at start takes minutes on the stand-in. The slow test of `make demo` runs it.
    env = {"VLLM_NEURON_START_CHECK": "0"} if where == "neuron" else {}
    with serve(MODEL, where, tmp_path, env=env) as server:
        completion = server.client.completions.create(
            model=MODEL, prompt="The capital of France is", max_tokens=3, temperature=0
        )
        chunks = server.client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "What is the capital of Italy?"}],
            max_tokens=8,
            temperature=0,
            stream=True,
        )
        assert "Rome" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert completion.choices[0].text.startswith(" Paris")
        assert "Sized for max_model_len=8192" in server.log
