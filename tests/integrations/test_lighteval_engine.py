"""The engine that Lighteval is given lets no cut or failed sample be scored."""

from types import SimpleNamespace

import pytest
from vllm import SamplingParams

from tests.support import sdk
from tests.support.engines import variables
from tests.support.models import prompt
from vllm_neuron.integrations.lighteval.engine import Engine
from vllm_neuron.settings import paging

pytestmark = pytest.mark.skipif(sdk.VLLM not in ("0.16.0", "0.35.0"), reason="not a tested pair")


def test_no_cut_or_failed_sample_is_returned(llama, monkeypatch):
    for name, value in variables("cpu").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(paging, "USUAL_LENGTH", 64)  # The model's own limit is 1,024.
    monkeypatch.setenv("NEURON_TOKEN_GEN_BUCKETS", "32")  # The length then stays the usual one.
    config = SimpleNamespace(model_fields_set=set(), max_model_length=None, data_parallel_size=1)
    engine = Engine(config, {"model": llama.path, "revision": None})
    assert engine.max_length == 63

    def generate(tokens, **options):
        sampling = SamplingParams(temperature=0, ignore_eos=True, **options)
        return list(engine.generate([tokens], sampling, use_tqdm=False)[0].outputs[0].token_ids)

    assert generate(prompt(58), max_tokens=4) == llama.greedy(prompt(58), 4)
    assert generate(prompt(62), max_tokens=1, prompt_logprobs=1) == llama.greedy(prompt(62), 1)
    for length, options in [
        (59, {"max_tokens": 4}),
        (63, {"max_tokens": 1, "prompt_logprobs": 1}),
        (59, {"max_tokens": None}),
    ]:
        with pytest.raises(ValueError, match="Set max_model_length"):
            generate(prompt(length), **options)
    with pytest.raises(RuntimeError, match=r"A request failed.*token"):
        generate(prompt(4), max_tokens=4, min_tokens=2, stop_token_ids=[5], allowed_token_ids=[5])
