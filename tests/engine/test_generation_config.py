"""What generation_config.json says is applied as Hugging Face applies it, or is refused by name."""

import json
import shutil

import pytest
import torch
import transformers

from tests.support import engines, sdk
from tests.support.engines import Request, configure, engine, params
from tests.support.models import Model, prompt
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.settings.resolve import spec_of


def with_settings(model, folder, **settings):
    folder = shutil.copytree(model.path, folder / "model")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return Model(folder, model.hf)


@pytest.mark.parametrize(
    ("where", "speculates"), [("cpu", False), ("static", False), ("neuron", True)]
)
def test_suppressed_tokens(llama, tmp_path, where, speculates):
    engines.only_on(NXDI, where)
    tokens = prompt(7)
    first, _, third = llama.greedy(tokens, 3)
    runner_up = int(llama.logits(tokens)[-1].topk(2).indices[1])
    model = with_settings(
        llama, tmp_path, suppress_tokens=[first, third], bad_words_ids=[[runner_up]]
    )
    settings = transformers.GenerationConfig.from_pretrained(model.path)
    expected = llama.hf.generate(
        torch.tensor([tokens]), settings, max_new_tokens=8, eos_token_id=None, pad_token_id=0
    )[0, 7:].tolist()
    drafts = {"model": llama.path, "num_speculative_tokens": 2} if speculates else None
    sampled = {"temperature": 1.0, "top_k": 2, "seed": 3}
    with engine(model, where, max_model_len=64, speculative_config=drafts) as running:
        greedy, on_device = running.run(Request(tokens), Request(tokens, params(**sampled)))
        by_device = [row.outputs.tokens for row in running.rows]
        # A word that cannot occur moves the request to the host's sampler, and changes nothing.
        (on_host,) = running.run(
            Request(tokens, params(**sampled, bad_words=["a b c d e f g h i j"]))
        )
    assert greedy.tokens == expected
    assert on_device.tokens == on_host.tokens
    assert not {first, third, runner_up} & set(on_device.tokens)
    assert where == "cpu" or all(by_device)


def test_tokens_that_an_answer_must_not_begin_with(llama, tmp_path):
    tokens = prompt(7)
    first = llama.greedy(tokens, 1)
    others = llama.greedy(
        tokens, 3, lambda done, logits: logits.index_fill(0, torch.tensor(first), -99)
    )
    model = with_settings(llama, tmp_path, begin_suppress_tokens=[*first, others[1]])
    with engine(model, max_model_len=64) as running:
        (request,) = running.run(Request(tokens, params(3)))
    assert request.tokens == others


def test_settings_of_published_checkpoints_are_accepted(llama, tmp_path):
    usual = {
        "do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_length": 4096,
        "repetition_penalty": 1.05, "cache_implementation": "hybrid", "chat_format": "chatml",
        "num_beams": 1, "typical_p": 1.0, "min_length": 0, "no_repeat_ngram_size": 0,
        "eos_token_id": [1, 2], "bad_words_ids": [[2], [5]], "suppress_tokens": [7, 10**6],
    }  # fmt: skip
    assert spec_of(configure(with_settings(llama, tmp_path, **usual))).suppressed_tokens == [5, 7]


@pytest.mark.parametrize(
    "setting",
    [
        {"no_repeat_ngram_size": 3},
        {"forced_bos_token_id": 0},
        {"bad_words_ids": [[3, 4]]},
        {"min_length": 3},
        {"top_h": 0.4},
        {"num_beams": 4},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_what_would_be_dropped_is_refused(llama, tmp_path, setting):
    model, (key,) = with_settings(llama, tmp_path, do_sample=True, **setting), setting
    with pytest.raises(ValueError, match=f"sets {key}, .* '{{\"{key}\": null}}'"):
        configure(model)
    configure(model, override_generation_config={key: None})


def test_the_flags_replace_the_file(llama, tmp_path):
    model = with_settings(llama, tmp_path, suppress_tokens=[3], min_new_tokens=2)
    assert spec_of(configure(model, generation_config="vllm")).suppressed_tokens == []
    own = {"generation_config": "vllm", "override_generation_config": {"suppress_tokens": [4]}}
    assert spec_of(configure(model, **own)).suppressed_tokens == [4]


def test_graphs_without_logits_cannot_suppress(llama, tmp_path):
    model = with_settings(llama, tmp_path, suppress_tokens=[3])
    overrides = {"output_logits": False} if sdk.FRAMEWORK == NXDI else {}
    flags = {"max_model_len": 64, "override_neuron_config": overrides}
    with pytest.raises(ValueError, match="suppresses some tokens"):
        configure(model, "neuron", {"VLLM_NEURON_SAMPLING": "device"}, **flags)
