"""No framework starts on weights that it would misread, and every sound checkpoint passes."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.architectures import ARCHITECTURES, tiny
from tests.support.models import SIZES, eagle_pair
from vllm_neuron.device.spec import Lora, Spec, Speculation
from vllm_neuron.errors import AdapterError, UnsupportedError
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.validation import audit
from vllm_neuron.model import peft
from vllm_neuron.settings.checkpoint import download, read_checkpoint, read_config

FRAMEWORKS = NXDI, TNX, STATIC
UP = "model.layers.1.mlp.up_proj.weight"


def checkpoint_at(folder, **changes):
    return replace(read_checkpoint(str(folder)), **changes)


def spec_of(checkpoint, framework=STATIC, **changes):
    return Spec(framework, checkpoint, "float32", 64, 2, **changes)


def altered(model, folder, changes, config=None, file="model.safetensors"):
    """A copy of the model's folder. A change adds a tensor, maps it, or with None removes it."""
    shutil.copytree(model.path, folder)
    tensors = safetensors.torch.load((folder / file).read_bytes())
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    kept = {name: each.contiguous() for name, each in tensors.items() if each is not None}
    safetensors.torch.save_file(kept, folder / file, {"format": "pt"})
    if config:
        (folder / "config.json").write_text(json.dumps(read_config(str(folder)) | config))
    return folder


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_architecture_passes_whole_and_fails_with_a_tensor_less(models, tmp_path, model_type):
    model = tiny(models, model_type)
    for framework in STATIC, NXDI:
        audit(spec_of(model.checkpoint, framework))
    audit(spec_of(replace(model.checkpoint, pooling="last")))
    names = safetensors.torch.load_file(Path(model.path, "model.safetensors"))
    name = max((each for each in names if ".1." in each), key=len)  # An expert's, if there is one.
    with pytest.raises(UnsupportedError, match=f"lacks 1 .*{re.escape(name)}"):
        audit(spec_of(checkpoint_at(altered(model, tmp_path / "less", {name: None}))))


FAULTS = {
    "a scale": ({f"{UP}_scale": torch.ones(1)}, f"holds {UP}_scale"),
    "a bias": ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "holds .*q_proj.bias"),
    "a layer": ({"model.layers.2.input_layernorm.weight": torch.ones(64)}, r"holds .*layers\.2"),
    "no head": ({"lm_head.weight": None}, "lacks .*lm_head.weight"),
    "a shape": ({UP: torch.t}, rf"{UP} is \[64, 96\]"),
    "int8": ({UP: lambda each: each.to(torch.int8)}, f"{UP} is stored as int8"),
    "fp8": ({UP: lambda each: each.to(torch.float8_e4m3fn)}, f"{UP} is stored as float8"),
    "packed": (
        {UP: None, UP.replace("weight", "qweight"): torch.ones(8, 96, dtype=torch.int32)},
        "qweight is stored as int32",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_misfit_is_refused_as_target_and_as_draft(llama, tmp_path, fault):
    changes, message = FAULTS[fault]
    misfit = checkpoint_at(altered(llama, tmp_path / "misfit", changes))
    for framework in FRAMEWORKS:
        speculation = Speculation("draft_model", 3, misfit)
        for spec in (
            spec_of(misfit, framework),
            spec_of(llama.checkpoint, framework, speculation=speculation),
        ):
            with pytest.raises(UnsupportedError, match=message):
                audit(spec)


def test_harmless_tensors_pass(llama, tmp_path):
    names = (
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_proj.k_scale",
        "model.mtp_layers.0.input_proj.weight",
        "model.layers.2.eh_proj.weight",
        "v_head.summary.weight",
    )
    extra = {name: torch.ones(3) for name in names}
    folder = altered(llama, tmp_path / "more", extra, {"num_nextn_predict_layers": 1})
    audit(spec_of(checkpoint_at(folder)))


def test_only_the_user_may_cut_layers_off(llama, tmp_path):
    cut = {"num_hidden_layers": 1}
    audit(spec_of(replace(llama.checkpoint, config=llama.checkpoint.config | cut)))
    with pytest.raises(UnsupportedError, match=r"holds model\.layers\.1\."):
        audit(spec_of(checkpoint_at(altered(llama, tmp_path / "cut", {}, cut))))


def test_a_tied_head_may_be_stored_only_if_it_is_the_embedding(llama, tmp_path):
    tied, table = {"tie_word_embeddings": True}, llama.hf.model.embed_tokens.weight.data
    same = altered(llama, tmp_path / "same", {"lm_head.weight": table.bfloat16()}, tied)
    audit(spec_of(checkpoint_at(same)))
    with pytest.raises(UnsupportedError, match=r"lm_head\.weight .*differ.*tie_word_embeddings"):
        audit(spec_of(checkpoint_at(altered(llama, tmp_path / "other", {}, tied))))


def test_shards_and_pytorch_files_are_read(llama, tmp_path):
    llama.hf.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    audit(spec_of(checkpoint_at(tmp_path / "shards")))
    (shard := next((tmp_path / "shards").glob("*-00002-*"))).unlink()
    with pytest.raises(UnsupportedError, match=shard.name):
        audit(spec_of(checkpoint_at(tmp_path / "shards")))
    llama.hf.config.save_pretrained(tmp_path)
    spec, file = spec_of(checkpoint_at(tmp_path), NXDI), tmp_path / "pytorch_model.bin"
    audit(spec, will_load=False)
    with pytest.raises(UnsupportedError, match=r"no model\.safetensors"):
        audit(spec)
    for is_zip in True, False:
        torch.save(llama.hf.state_dict(), file, _use_new_zipfile_serialization=is_zip)
        audit(spec)
    file.unlink()
    file.mkdir()  # The format of transformers-neuronx's save_pretrained_split.
    for name, tensor in llama.hf.state_dict().items():
        torch.save(tensor, file / name)
    index = {name: name for name in llama.hf.state_dict()}
    (file / "key_to_filename.json").write_text(json.dumps(index))
    audit(replace(spec, framework=TNX))


def test_an_encoder_passes_with_its_heads_and_old_names(tmp_path):
    transformers.BertForPreTraining(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path)
    file, spec = tmp_path / "model.safetensors", spec_of(checkpoint_at(tmp_path, pooling="cls"))
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): each
        for name, each in safetensors.torch.load(file.read_bytes()).items()
    }
    tensors["bert.embeddings.position_ids"] = torch.arange(1024)[None]
    safetensors.torch.save_file(tensors, file)
    audit(spec)
    safetensors.torch.save_file(tensors | {"bert.encoder.gate": torch.ones(1)}, file)
    with pytest.raises(UnsupportedError, match=r"holds bert\.encoder\.gate"):
        audit(spec)


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 merges no experts")
def test_merged_experts_pass_only_where_transformers_5_loads_them(models, tmp_path):
    tiny(models, "mixtral").hf.save_pretrained(tmp_path, save_original_format=False)
    audit(spec_of(checkpoint_at(tmp_path)))
    with pytest.raises(UnsupportedError, match=r"lacks .*block_sparse_moe"):
        audit(spec_of(checkpoint_at(tmp_path), NXDI))


def test_an_eagle_draft(models, tmp_path):
    target, draft = eagle_pair(models)

    def check(name, changes):
        checkpoint = checkpoint_at(altered(draft, tmp_path / name, changes))
        speculation = Speculation("eagle", 3, checkpoint, fused=True)
        audit(spec_of(target.checkpoint, NXDI, speculation=speculation))

    check("bare", {})
    check("full", {"fc.bias": torch.ones(64), "embed_tokens.weight": torch.ones(512, 64)})
    with pytest.raises(UnsupportedError, match=r"lacks .*fc\.weight.*EAGLE"):
        check("no-fc", {"fc.weight": None})
    with pytest.raises(UnsupportedError, match=r"holds norm\.weight"):
        check("norm", {"norm.weight": torch.ones(64)})


def test_an_8_bit_checkpoint_must_fit_the_overrides(llama, tmp_path):
    def check(path, **overrides):
        overrides |= {"quantized": True, "quantized_checkpoints_path": str(path)}
        audit(spec_of(llama.checkpoint, NXDI, overrides=overrides))

    with pytest.raises(UnsupportedError, match=r"q_proj\.weight is stored as float32.*empty"):
        check(llama.path)
    check(tmp_path / "to-be-filled")
    layers = [name for name in llama.hf.state_dict() if name.endswith("proj.weight")]
    changes = dict.fromkeys(layers, lambda each: each.to(torch.int8))
    changes |= {f"{name}_scale": torch.ones(1) for name in layers}
    folder, head = altered(llama, tmp_path / "int8", changes), ["lm_head"]
    check(folder, modules_to_not_convert=head)
    for overrides, message in [
        ({"modules_to_not_convert": None}, r"lm_head\.weight is stored as float32"),
        ({"modules_to_not_convert": [*head, "layers.1.mlp"]}, "says that it is a float weight"),
        ({"quantization_dtype": "f8e4m3"}, "quantization_dtype is f8e4m3"),
        ({"quantization_type": "per_channel_symmetric"}, "has 1 scales"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            check(folder, **{"modules_to_not_convert": head} | overrides)
    for name, change, message in [
        (f"{UP}_scale", None, r"up_proj\.weight is stored as int8 with no scale"),
        (f"{UP}_zero_point", torch.ones(1), "holds .*zero_point"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            broken = altered(llama, tmp_path / name, changes | {name: change})
            check(broken, modules_to_not_convert=head)


def test_an_fp8_checkpoint_must_end_where_the_chips_format_does(llama, tmp_path):
    def check(largest):
        layers = [name for name in llama.hf.state_dict() if name.endswith("proj.weight")]
        changes = dict.fromkeys(layers, lambda each: each.to(torch.float8_e4m3fn))
        changes[UP] = lambda each: torch.full_like(each, largest).to(torch.float8_e4m3fn)
        changes |= {f"{name}_scale": torch.ones(1) for name in layers}
        overrides = {
            "quantized": True,
            "quantization_dtype": "f8e4m3",
            "modules_to_not_convert": ["lm_head"],
            "quantized_checkpoints_path": str(altered(llama, tmp_path / str(largest), changes)),
        }
        audit(spec_of(llama.checkpoint, NXDI, overrides=overrides))

    check(-240)
    with pytest.raises(UnsupportedError, match=r"up_proj\.weight has FP8 values above 240"):
        check(-256)


def test_an_adapter_must_be_float_and_of_its_stated_rank(llama, adapters, tmp_path):
    spec = spec_of(llama.checkpoint, lora=Lora(1, 8), preloaded_adapters={"a": adapters[2].path})
    audit(spec)
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    down, up = name.format("A"), name.format("B")
    for folder, changes, message in [
        ("int8", {down: lambda each: each.to(torch.int8)}, f"{down} is stored as torch.int8"),
        ("rank", {down: lambda each: each[:1], up: lambda each: each[:, :1]}, "has rank 1"),
        ("twice", {down.removeprefix("base_model.model."): torch.ones(2, 64)}, "two names"),
    ]:
        path = altered(adapters[0], tmp_path / folder, changes, file="adapter_model.safetensors")
        with pytest.raises(AdapterError, match=message):
            peft.read_adapter(str(path), peft.adaptable(spec.model, spec.lora_modules), 8)
    with pytest.raises(AdapterError, match="two names"):
        audit(replace(spec, preloaded_adapters={"a": str(path)}))


def test_modelopt_is_recognised_in_a_folder_and_on_the_hub(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    commit = "1" * 40  # A commit's files are not looked up again.
    folder = shutil.copytree(llama.path, tmp_path / "models--tests--fp8" / "snapshots" / commit)
    file = folder / "hf_quant_config.json"
    file.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    for path in str(folder), "tests/fp8":
        assert read_checkpoint(path, commit).stored_format["name"] == "ModelOpt's FP8"
    only_cache = {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    file.write_text(json.dumps({"quantization": only_cache}))
    assert read_checkpoint("tests/fp8", commit).is_plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hub_id", "pooling"),
    [
        ("openai-community/gpt2", None),
        ("openai-community/gpt2", "last"),
        ("distilbert/distilgpt2", None),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("sentence-transformers/all-MiniLM-L6-v2", "mean"),
        ("dslim/bert-base-NER", "cls"),
    ],
)
def test_published_checkpoints_pass(hub_id, pooling):
    audit(spec_of(download(replace(read_checkpoint(hub_id), pooling=pooling))))
