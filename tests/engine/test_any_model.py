"""The torch-neuronx framework through the engines: fallback, a model's own code, embeddings."""

import json

import pytest
import torch
import transformers

from tests.device.test_nxdi_traps import remote  # noqa: F401
from tests.support import sdk
from tests.support.engines import Request, configure, engine
from tests.support.models import Model, prompt, save
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.settings.resolve import spec_of

MINI = "sentence-transformers/all-MiniLM-L6-v2"
EMBED = {"task": "embed"} if sdk.IS_V0 else {"runner": "pooling"}
UNNAMED = {"VLLM_NEURON_FRAMEWORK": ""}


def test_it_is_the_fallback_and_can_be_asked_for(llama, models, log):
    sdk.require_model_builder(in_process=False)
    assert spec_of(configure(models.get("phi3"), "neuron", UNNAMED)).framework == STATIC
    assert "Choosing torch-neuronx" in log.text
    assert spec_of(configure(llama, "neuron", UNNAMED)).framework == sdk.FRAMEWORK
    assert (
        spec_of(configure(llama, "neuron", UNNAMED, model_impl="transformers")).framework == STATIC
    )


@pytest.mark.parametrize("where", ["cpu", "static"])
def test_a_checkpoints_own_code(remote, where, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    with engine(remote, where, trust_remote_code=True, max_model_len=64) as running:
        running.assert_greedy(*running.run(Request(prompt(5)), Request(prompt(9), arrives=2)))


def pooled(hf, tokens, method):
    with torch.no_grad():
        states = hf(input_ids=torch.tensor([tokens]))[0][0]
    return {"mean": states.mean(0), "cls": states[0], "last": states[-1]}[method]


def embed(running, prompts):
    outputs = running.llm.embed([{"prompt_token_ids": each} for each in prompts], use_tqdm=False)
    return torch.tensor([each.outputs.embedding for each in outputs])


@pytest.mark.parametrize("where", ["cpu", "static"])
def test_minilm(where):
    texts = ["A cat sits on the mat.", "Rain", "Inferentia2 has two NeuronCores on each chip. " * 9]
    model = Model(MINI, transformers.AutoModel.from_pretrained(MINI))
    with engine(model, where, max_model_len=None, max_num_seqs=2) as running:
        ours = torch.tensor([each.outputs.embedding for each in running.llm.embed(texts)])
        prompts = running.llm.get_tokenizer()(texts)["input_ids"]
    reference = torch.stack([pooled(model.hf, each, "mean") for each in prompts])
    assert torch.cosine_similarity(ours, reference).min() > 0.9999
    assert ours.norm(dim=1).tolist() == pytest.approx([1] * 3)


@pytest.mark.parametrize("where", ["cpu", "static"])
def test_a_decoder_embeds_its_last_token(llama, where):
    prompts = [prompt(length) for length in (1, 64, 65, 7, 99, 30)]
    cores = {"tensor_parallel_size": 1 if where == "cpu" else 2}
    with engine(llama, where, max_model_len=100, **EMBED, **cores) as running:
        ours = embed(running, prompts)
    reference = torch.stack([pooled(llama.hf.model, each, "last") for each in prompts])
    torch.testing.assert_close(ours, torch.nn.functional.normalize(reference), atol=1e-4, rtol=0)


@pytest.fixture
def sentence_model(llama, tmp_path):
    """An encoder that pools by CLS and does not normalise."""
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    hf = transformers.BertModel(
        transformers.BertConfig(vocab_size=512, initializer_range=0.2, **sizes)
    )
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listing = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules)
    ]
    model = save(hf, tmp_path)
    (tmp_path / "modules.json").write_text(json.dumps(listing))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    return model


def test_the_checkpoints_own_pooling(sentence_model):
    with engine(sentence_model) as running:
        ours = embed(running, [prompt(5), prompt(40)])
    reference = torch.stack([pooled(sentence_model.hf, prompt(n), "cls") for n in (5, 40)])
    torch.testing.assert_close(ours, reference, atol=1e-4, rtol=0)


def test_a_module_that_we_would_not_apply_is_refused(sentence_model, tmp_path):
    listing = json.loads((tmp_path / "modules.json").read_text())
    other = {"idx": 2, "name": "2", "path": "2_LSTM", "type": "sentence_transformers.models.LSTM"}
    (tmp_path / "modules.json").write_text(json.dumps([*listing, other]))
    with pytest.raises(ValueError, match="LSTM module"):
        configure(sentence_model)
