"""What NxDI and transformers get wrong, or keep quiet about, while they build and load."""

import copy
import json
import logging
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import dynamic_module_utils

from tests.support.devices import NGRAM, conforms, make_spec, opened
from tests.support.models import Model
from vllm_neuron.checks.conformance import generation
from vllm_neuron.device.spec import Lora
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.settings.checkpoint import download, read_config

ONE_CASE = generation.CASES[:1]


def refusal(spec):
    with pytest.raises(UnsupportedError) as caught, opened(spec):
        pass
    return str(caught.value)


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [Path(folder), *Path(folder).rglob("*")]
    }


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"enable_bucketting": False}, ["'enable_bucketting'", "Did you mean 'enable_bucketing'"]),
        (
            {"on_device_sampling_config": {"global_top_k": 8}},
            ["on_device_sampling_config", "'global_top_k'", "Did you mean 'global_topk'"],
        ),
        ({"zzz": 1}, ["'zzz'", "Remove it"]),
    ],
)
def test_a_key_that_nothing_reads_is_an_error(llama, overrides, words):
    message = refusal(make_spec(NXDI, llama, overrides=overrides))
    assert [word for word in words if word not in message] == []


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_continuous_batching", False),
        ("ctx_batch_size", 2),
        ("padding_side", "left"),
        ("allow_input_truncation", True),
        ("on_cpu", True),
        ("token_generation_batches", [1, 2]),
        ("windowed_context_encoding_size", 64),
        ("chunked_prefill_config", {"max_num_seqs": 4}),
        ("is_medusa", True),
        ("token_tree_config", {"0": ["1"]}),
        ("lora_config", {"max_loras": 1}),
        ("pp_degree", 2),
        ("tensor_replacement_config", {"ref_dir": "reference"}),
    ],
)
def test_a_fixed_key_is_refused(llama, key, value):
    assert f"cannot set {key} to" in refusal(make_spec(NXDI, llama, overrides={key: value}))


def configured(spec, **extra):
    from vllm_neuron.frameworks.nxdi.config import inference_config, model_class

    return inference_config(spec.target, model_class(spec.model.config["model_type"]), **extra)


def test_a_fixed_key_may_repeat_its_value(llama):
    spec = make_spec(NXDI, llama, overrides={"ctx_batch_size": 1, "padding_side": "right"})
    assert configured(spec).neuron_config.ctx_batch_size == 1


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("llama", {"paged": True}),
        ("llama", {"sampling": "host"}),
        ("llama", {"speculation": NGRAM}),
        ("llama", {"scoring_width": 16}),
        ("llama", {"lora": Lora(max_loras=1, max_rank=8)}),
        ("mixtral", {"tp": 2}),
    ],
)
def test_nxdi_reads_every_key_that_we_pass(models, caplog, model_type, changes):
    spec = make_spec(NXDI, models.get(model_type), **changes)
    with caplog.at_level(logging.WARNING):
        configured(spec, planted=1)  # It shows that NxDI still reports what it drops.
    dropped = [line for line in caplog.messages if "Unexpected keyword" in line]
    assert [line.partition("arguments: ")[2] for line in dropped] == ["{'planted': 1}"]


def test_a_load_leaves_the_users_folders_alone(llama, tmp_path, tmp_path_factory, monkeypatch):
    spec = make_spec(NXDI, llama)
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setenv("BASE_COMPILE_WORK_DIR", str(tmp_path))
    before = contents(tmp_path / "notes.txt"), contents(llama.path)

    # It is NxD's real compile that empties the folder, so look at which one it would be given.
    from neuronx_distributed_inference.models.application_base import NeuronApplicationBase

    original, work_folders = NeuronApplicationBase.compile, []

    def watched(*arguments, **keywords):
        work_folders.append(Path(os.environ["BASE_COMPILE_WORK_DIR"]))
        return original(*arguments, **keywords)

    monkeypatch.setattr(NeuronApplicationBase, "compile", watched)
    conforms(spec, llama, ONE_CASE, cache=tmp_path_factory.mktemp("empty"))
    assert work_folders
    assert not any(tmp_path.is_relative_to(folder) for folder in work_folders)
    assert os.listdir(tmp_path) == ["notes.txt"]
    assert (contents(tmp_path / "notes.txt"), contents(llama.path)) == before


HUB_ID = "tests/tiny-llama"


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    """An offline hub cache. Its revisions differ, and tie their embeddings, as NxDI dislikes."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    # huggingface_hub 0.x reads the offline switch when it makes a session.
    reset_sessions = getattr(huggingface_hub.utils, "reset_sessions", lambda: None)
    reset_sessions()
    repository = tmp_path / f"models--{HUB_ID.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    revisions = {}
    for seed, name in enumerate(["main", "v2"], start=1):
        revisions[name] = models.get("llama", seed, tie_word_embeddings=True, rope_theta=seed * 1e4)
        commit = str(seed) * 40
        (repository / "refs" / name).write_text(commit)
        shutil.copytree(revisions[name].path, repository / "snapshots" / commit)
    yield revisions
    reset_sessions()


@pytest.mark.parametrize("framework", [NXDI, STATIC])
def test_a_hub_id_loads_the_chosen_revision(hub, framework):
    spec = make_spec(framework, hub["v2"])
    local = download(Checkpoint(HUB_ID, read_config(HUB_ID, "v2"), "v2"))
    assert Path(local.path).is_dir()
    assert local.config == spec.model.config != read_config(HUB_ID)
    conforms(replace(spec, model=local), hub["v2"], ONE_CASE)


def test_a_wrong_revision_is_an_error(hub):
    with pytest.raises(UnsupportedError, match=HUB_ID):
        read_config(HUB_ID, "v3")
    with pytest.raises(UnsupportedError, match="cannot be downloaded"):
        download(Checkpoint(HUB_ID, read_config(HUB_ID), "v3"))


REMOTE_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()


class MirrorConfig(LlamaConfig):
    model_type = "mirror"


class MirrorForCausalLM(LlamaForCausalLM):
    config_class = MirrorConfig

    def __init__(self, config):
        super().__init__(config)
        self.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)
"""


@pytest.fixture
def remote(llama, tmp_path, monkeypatch):
    """A Llama whose own code negates the logits, and leaves a file named "ran" when imported."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(llama.path, tmp_path / "mirror")
    (folder / "mirror.py").write_text(REMOTE_CODE.format(marker=str(tmp_path / "ran")))
    config = llama.checkpoint.config | {
        "model_type": "mirror",
        "architectures": ["MirrorForCausalLM"],
        "auto_map": {
            "AutoConfig": "mirror.MirrorConfig",
            "AutoModelForCausalLM": "mirror.MirrorForCausalLM",
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    reference = copy.deepcopy(llama.hf)
    with torch.no_grad():
        reference.lm_head.weight.neg_()
    yield Model(folder, reference)
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]  # They would point later tests at this test's folder.


def test_a_checkpoints_own_code_runs_only_when_trusted(remote, tmp_path):
    spec = make_spec(STATIC, remote)
    assert "--trust-remote-code" in refusal(spec)
    assert not (tmp_path / "ran").exists()
    conforms(replace(spec, model=replace(spec.model, trust_remote_code=True)), remote, ONE_CASE)
    assert (tmp_path / "ran").exists()
