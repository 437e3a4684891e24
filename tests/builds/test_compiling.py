"""Real builds: what makes one anew, where it may be kept, and how its failure reads."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.device.test_nxdi_traps import contents
from tests.support import sdk
from tests.support.devices import NGRAM, conforms, make_spec, opened
from tests.support.models import prompt
from vllm_neuron.builds import compiling, key
from vllm_neuron.builds.loader import BuildLoader, LoadOptions
from vllm_neuron.checks.conformance import generation
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import FEW_BUCKETS, HIGH_INSTRUCTION_LIMIT, PLAIN_GRAPHS, Lora, Spec
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.machine import hardware
from vllm_neuron.model.checkpoint import Checkpoint

ONE_CASE = [generation.greedy_beside_sampled]
needs_the_stand_in = pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's compiler")


@pytest.fixture
def spec(llama):
    return make_spec(sdk.FRAMEWORK, llama, max_len=64)


def sources(spec, **places):
    with closing(BuildLoader(LoadOptions(**places))) as loader:
        loader.build(spec)
    return sorted(loader.store.sources.elements())


def digest(spec):
    return key.of_graphs(spec.target, str).digest


def test_a_moved_model_and_cache_still_hit(spec, llama, tmp_path):
    before = contents(llama.path)
    assert sources(spec, cache=tmp_path / "first") == ["compiled"]
    assert contents(llama.path) == before
    moved = replace(spec.model, path=str(shutil.copytree(llama.path, tmp_path / "model")))
    cache = (tmp_path / "first").rename(tmp_path / "second")
    conforms(replace(spec, model=moved), llama, ONE_CASE, cache=cache, may_compile=False)
    with pytest.raises(ValueError, match="vllm-neuron compile"):
        sources(replace(spec, slots=3), cache=cache, may_compile=False)


def test_other_weights_share_graphs_unless_the_build_holds_them(llama, models, tmp_path):
    other = models.get("llama", 5)
    for overrides, second in ({}, "local"), ({"save_sharded_checkpoint": True}, "compiled"):
        first, again = (
            make_spec(NXDI, each, max_len=64, overrides=overrides) for each in (llama, other)
        )
        assert sources(first, cache=tmp_path) + sources(again, cache=tmp_path) == [
            "compiled",
            second,
        ]
        conforms(again, other, ONE_CASE, cache=tmp_path)


def test_all_that_shapes_a_build_is_in_its_key(llama, monkeypatch):
    spec = Spec(NXDI, llama.checkpoint, "float32", 256, 4)
    changes = {
        "dtype": "bfloat16",
        "max_len": 128,
        "slots": 2,
        "tp": 2,
        "sampling": "host",
        "prefill_buckets": [64],
        "decode_buckets": [64],
        "scoring_width": 32,
        "speculation": NGRAM,
        "lora": Lora(1, 8),
        "overrides": {"fused_qkv": True},
        "model": replace(spec.model, config=spec.model.config | {"rms_norm_eps": 0.1}),
    }
    digests = [digest(spec), *(digest(replace(spec, **{k: v})) for k, v in changes.items())]
    digests += [
        digest(spec.after(step)) for step in (PLAIN_GRAPHS, FEW_BUCKETS, HIGH_INSTRUCTION_LIMIT)
    ]
    for name, value in ("NEURON_CC_FLAGS", "-O1"), (hardware.TARGET_VARIABLE, "trn2"):
        monkeypatch.setenv(name, value)
        digests.append(digest(spec))
    survey = installed.current()
    for name in "neuronx-cc", NXDI:
        survey = replace(survey, versions=survey.versions | {name: "9.9"})
        monkeypatch.setattr(installed, "current", lambda survey=survey: survey)
        digests.append(digest(spec))
    assert len(set(digests)) == len(digests)


def test_nothing_else_is(llama, monkeypatch):
    spec = Spec(NXDI, llama.checkpoint, "float32", 256, 4, speculation=NGRAM, lora=Lora(1, 8))
    before = digest(spec)
    monkeypatch.setenv("NEURON_CC_FLAGS", "--cache_dir /elsewhere --verbose=info")
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "4-5")
    monkeypatch.setenv(hardware.TARGET_VARIABLE, "inf2")
    same = {
        "model": Checkpoint("/moved", spec.model.config | {"transformers_version": "9"}, "v2"),
        "sampling": "device",
        "speculation": replace(NGRAM, lookup_max=9),
        "preloaded_adapters": {"a": "/a"},
        "overrides": {"skip_warmup": True},
    }
    assert digest(replace(spec, **same)) == before


@needs_the_stand_in
@pytest.mark.parametrize("status", [70, -9])
def test_a_compilers_failure_names_the_graph_and_its_log(spec, tmp_path, monkeypatch, status):
    graph = "token_generation_model/_tp0_bk0" if sdk.FRAMEWORK == NXDI else "seqlen128"
    monkeypatch.setenv("SDK_ON_CPU_COMPILE_FAILS", f"{graph}:{status}")
    with pytest.raises(RuntimeError, match=f"The graph .*{graph}.* did not compile") as caught:
        sources(spec, cache=tmp_path)
    message = str(caught.value)
    assert Path(message.partition("its log is ")[2].partition(". ")[0]).is_file()
    assert ("host memory" in message) == (status == -9)
    assert BuildLoader(LoadOptions(tmp_path)).store.entries() == {}


@needs_the_stand_in
def test_a_long_compile_on_a_small_host_says_so(spec, tmp_path, monkeypatch, log):
    monkeypatch.setenv("SDK_ON_CPU_COMPILE_SECONDS", "0.5")
    monkeypatch.setattr(compiling, "PROGRESS_SECONDS", 0.1)
    monkeypatch.setattr(hardware, "host_bytes", lambda: 1000)
    sources(spec, cache=tmp_path)
    assert "graphs done, 1 running" in log.text or "graphs done, 2 running" in log.text
    assert "If the process is killed, add swap" in log.text


def test_the_warning_of_host_memory_counts_the_cache_twice_when_tracing(spec, monkeypatch, log):
    held = Footprint.of(spec)
    monkeypatch.setattr(hardware, "host_bytes", lambda: (2 * held.weights + 1.5 * held.cache) / 0.9)
    compiling.warn_of_host_memory(spec, will_trace=False)
    assert not log.text
    compiling.warn_of_host_memory(spec, will_trace=True)
    assert "twice a core's cache" in log.text


def test_a_named_folder_is_filled_checked_and_never_emptied(spec, llama, tmp_path):
    named = tmp_path / "named"
    named.mkdir()
    (named / "notes.txt").write_text("mine")
    assert sources(spec, cache=tmp_path / "a", artifacts=named) == ["compiled"]
    before = contents(named)
    conforms(spec, llama, ONE_CASE, cache=tmp_path / "b", artifacts=named, may_compile=False)
    with pytest.raises(ValueError, match="max_num_seqs is 4 in the build and 2 here"):
        sources(replace(spec, slots=2), artifacts=named)
    assert contents(named) == before and (named / "notes.txt").read_text() == "mine"
    max(
        named.iterdir(), key=lambda each: each.stat().st_size * (each.suffix != ".json")
    ).write_text("x")
    with pytest.raises(ValueError, match="does not match its checksum"):
        sources(spec, artifacts=named)


@pytest.mark.parametrize(
    ("model_type", "changes", "dtype", "kind", "tp"),
    [
        ("llama", {"tie_word_embeddings": True}, "int8", "per_channel", 2),
        (
            "llama",
            {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3},
            "int8",
            "per_channel",
            2,
        ),
        ("qwen2", {}, "int8", "per_tensor", 1),
        ("qwen3", {}, "f8e4m3", "per_channel", 2),
    ],
)
def test_8_bit_weights_are_used_and_cached(models, tmp_path, model_type, changes, dtype, kind, tp):
    model, named = models.get(model_type, **changes), tmp_path / "named"
    overrides = {
        "quantized": True,
        "quantization_dtype": dtype,
        "quantization_type": f"{kind}_symmetric",
    }
    spec = make_spec(NXDI, model, max_len=64, tp=tp, overrides=overrides)
    assert sources(spec, cache=tmp_path) == ["compiled", "compiled"]
    spec = replace(spec, overrides=overrides | {"quantized_checkpoints_path": str(named)})
    random = replace(spec, model=replace(spec.model, is_random=True))
    assert sources(random, cache=tmp_path) == ["compiled", "local"] and not named.exists()
    assert sources(spec, cache=tmp_path) == ["local", "local"]
    assert sources(spec, cache=tmp_path) == ["local"] and list(named.glob("*.safetensors"))
    with opened(spec, cache=tmp_path) as device:
        ((ours,),) = (
            each.logits for each in device.submit([Row(1, 0, prompt(20), Outputs.LOGITS)])()
        )
    exact = model.logits(prompt(20))[-1].numpy()
    assert ours @ exact / np.linalg.norm(ours) / np.linalg.norm(exact) > (
        0.99 if dtype == "int8" else 0.9
    )
    assert np.abs(ours - exact).max() > 1e-3
