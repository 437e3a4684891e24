"""The graphs through real torch-xla, on the CPU. `make test-slow` takes every architecture."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import heads, sdk, sounds
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES, tiny
from tests.support.classifiers import classifier
from tests.support.devices import NGRAM
from tests.support.pictures import FAMILIES, seeing
from vllm_neuron import frameworks
from vllm_neuron.cli import check
from vllm_neuron.device.spec import FEW_BUCKETS, PLAIN_GRAPHS, Lora, Paging, Part, Spec, Speculation
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.checks.lowering.rules import RULES
from vllm_neuron.settings.checkpoint import read_checkpoint

pytestmark = pytest.mark.skipif(
    sdk.VLLM not in ("0.16.0", "0.35.0"), reason="one release for each transformers is enough"
)
needs_5 = pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
# Between them these have full, window and latent attention, a delta net, Mamba-2, a convolution and
# experts. transformers 4 gets the kinds whose code differs there.
KINDS = ["gemma4_text", "gpt_oss", "deepseek_v3", "qwen3_5_text", "granitemoehybrid", "lfm2"]
KINDS = KINDS if sdk.IN_CHILD else ["gemma2", "llama4_text"]
OPTIONAL_TABLES = Lora(1, 4, ["embed_tokens", "experts", "lm_head"])


@pytest.fixture(autouse=True)
def with_torch_xla(monkeypatch):
    if not sdk.IS_REAL:
        python = sdk.environment("xla", "-r requirements/xla.txt")
        if sdk.IN_CHILD:
            sdk.add_transformers_5(python)
        monkeypatch.setenv("VLLM_NEURON_PYTHON", str(python))


def spec_of(checkpoint, config=None, **changes):
    checkpoint = replace(checkpoint, config=checkpoint.config | (config or {}))
    return replace(Spec(STATIC, checkpoint, "bfloat16", 48, 3), **changes)


def at_both_degrees(specs):
    return {
        f"{name} on {tp}": replace(each, tp=tp) for name, each in specs.items() for tp in (1, 2)
    }


def assert_all_pass(specs):
    parts = [each.target if isinstance(each, Spec) else each for each in specs.values()]
    reports = dict(zip(specs, check.lower(parts), strict=True))
    assert {name: each["problems"] for name, each in reports.items() if each["problems"]} == {}
    assert max(each["difference"] for each in reports.values()) < 1e-3
    assert all("dot" in each["operators"] for each in reports.values())
    return reports


def test_each_kind_of_layer(models):
    specs = at_both_degrees({name: spec_of(tiny(models, name).checkpoint) for name in KINDS})
    for name, report in assert_all_pass(specs).items():
        assert report["compilations"] == len(report["graphs"]) - 1 == 3  # One only samples.
        assert ("all-reduce" in report["operators"]) == name.endswith("2")


def test_gathered_experts_towers_and_poolers(models, tmp_path):
    mixture = tiny(models, "qwen3_moe").checkpoint
    count = {"num_experts": 32, "num_local_experts": 32}  # A decode then gathers its experts.
    specs = {"experts": spec_of(mixture, count, stages=[1, 1], stage=0)}
    specs["embedder"] = spec_of(replace(models.get("qwen3").checkpoint, pooling="mean"), max_len=32)
    for name in "qwen3_vl", "gemma3":
        seer = spec_of(seeing(models, name).checkpoint, takes_media=True, max_len=32)
        specs[f"{name} tower"] = seer.parts()[Part.TOWER]
    specs = at_both_degrees(specs)
    specs["experts on 2"] = replace(specs["experts on 2"], lora=OPTIONAL_TABLES)
    specs["bert"] = spec_of(replace(models.get("bert").checkpoint, pooling="mean"), max_len=32)
    labeller = classifier(tmp_path, "modernbert", labels=3).checkpoint
    specs["classifier"] = spec_of(replace(labeller, pooling="own", classifier="sequence"))
    assert_all_pass(specs)


@needs_5
def test_the_newer_towers_and_what_takes_their_vectors(models):
    def parts(model, **changes):
        return spec_of(model.checkpoint, takes_media=True, max_len=32, **changes).parts()

    specs = {f"whisper {part.name}": each for part, each in parts(sounds.whisper(models)).items()}
    specs["qwen3_asr"] = parts(sounds.qwen_asr(models))[Part.TOWER]
    specs |= {name: parts(seeing(models, name))[Part.TOWER] for name in ("gemma4", "llama4")}
    embedder = parts(seeing(models, "gemma3"), prefill_buckets=[32])[Part.TARGET]
    specs["embedder"] = replace(embedder, model=replace(embedder.model, pooling="mean"))
    assert "cross_1x20_0" in assert_all_pass(specs)["whisper TARGET"]["graphs"]


@pytest.mark.slow
def test_a_long_prefill_attends_in_tiles(models):
    llama, longer = tiny(models, "llama").checkpoint, {"max_position_embeddings": 4096}
    spec = spec_of(llama, longer, max_len=2304, slots=1, fallbacks={FEW_BUCKETS})
    assert "prefill_1x512_2304" in assert_all_pass({"long": spec})["long"]["graphs"]


@needs_5
def test_the_sampler_adapters_stages_and_fallbacks(models):
    """This Llama is tied. A real vocabulary takes the sampler's long way, on either degree."""
    llama, mixture = (tiny(models, name).checkpoint for name in ("llama", "qwen3_moe"))
    seer = seeing(models, "qwen3_vl").checkpoint
    specs = {
        "sampler": spec_of(llama, {"vocab_size": 40_003}, slots=8, speculation=NGRAM),
        "adapters, plain": spec_of(
            llama, lora=Lora(2, 4, ["all-linear", "lm_head"]), fallbacks={PLAIN_GRAPHS}, slots=4
        ),
        "last stage": spec_of(llama, stages=[1, 1], stage=1, fallbacks={PLAIN_GRAPHS}),
        "8 bits, paged": spec_of(
            mixture, quantization="s8", paging=Paging(8, 20, 64), taps=["model.norm"]
        ),
        "images, plain": spec_of(seer, takes_media=True, fallbacks={PLAIN_GRAPHS}),
    }
    specs = at_both_degrees(specs)
    specs["long, plain"] = spec_of(llama, max_len=300, fallbacks={PLAIN_GRAPHS, FEW_BUCKETS})
    reports = assert_all_pass(specs)
    assert "all-gather" in reports["sampler on 2"]["operators"]
    assert reports["long, plain"]["graphs"][1] == "prefill_1x384_304"


@needs_5
@pytest.mark.slow
def test_adapters_beyond_the_projections_beside_other_features(models):
    seer, sizes = seeing(models, "qwen3_vl"), {"vocab_size": 40_003, "num_local_experts": 32}
    oss, hybrid = (tiny(models, name).checkpoint for name in ("gpt_oss", "qwen3_5_moe_text"))
    specs = {
        "a real vocabulary": spec_of(
            tiny(models, "qwen3_moe").checkpoint, sizes | {"num_experts": 32}
        ),
        "8 bits, plain": spec_of(oss, quantization="s8", fallbacks={PLAIN_GRAPHS}),
        "a draft head": spec_of(hybrid, speculation=Speculation("mtp", 2)),
        "images": spec_of(seer.checkpoint, takes_media=True, max_len=32),
        "last stage": spec_of(oss, stages=[1, 1], stage=1),
    }
    assert_all_pass(
        {name: replace(each, lora=OPTIONAL_TABLES, tp=2) for name, each in specs.items()}
    )


@needs_5
def test_cache_groups_divided_caches_and_snapshots(models):
    specs = {}
    for name, tp in ("gemma4_text", 1), ("gpt_oss", 4), ("deepseek_v3", 2):
        spec = spec_of(tiny(models, name).checkpoint, tp=tp, divides_cache=tp > 1)
        groups = frameworks.get(STATIC).cache_groups(spec.target)
        specs[name] = replace(spec, paging=Paging(8, 60, 64, groups))
    specs["gpt_oss"] = replace(specs["gpt_oss"], speculation=NGRAM)
    hybrid = spec_of(tiny(models, "qwen3_5_text").checkpoint, speculation=Speculation("mtp", 3))
    specs["snapshots"] = replace(hybrid, paging=Paging(8, 60, 64, snapshots=2))
    specs["8 bits"] = spec_of(tiny(models, "llama").checkpoint, cache_dtype="fp8")
    assert "draft_3x3_128" in assert_all_pass(specs)["snapshots"]["graphs"]


@needs_5
@pytest.mark.slow
def test_draft_heads(models, llama):
    """Five drafts from a real vocabulary must still take few wide operators."""
    mixture, head = (
        tiny(models, "qwen3_5_moe_text").checkpoint,
        heads.eagle3(llama, "narrow", [0, 2]),
    )
    sizes = {"vocab_size": 40_003, "num_experts": 32}
    specs = {
        "mtp": spec_of(mixture, sizes, speculation=Speculation("mtp", 5)),
        "eagle3": spec_of(head.checkpoint, speculation=head.speculation(3), cache_dtype="fp8"),
        "plain": spec_of(
            head.checkpoint, speculation=head.speculation(1), slots=1, fallbacks={PLAIN_GRAPHS}
        ),
    }
    specs = {name: replace(each, tp=2) for name, each in specs.items()}
    latent = tiny(models, "deepseek_v3").checkpoint
    divided = {"tp": 2, "divides_cache": True, "paging": Paging(8, 60, 64)}
    specs["divided"] = spec_of(latent, speculation=Speculation("mtp", 2), **divided)
    for report in assert_all_pass(specs).values():
        assert any(tag.startswith("draft") for tag in report["graphs"])


@pytest.mark.slow
def test_every_architecture(models):
    names = NEWER_ARCHITECTURES if sdk.IN_CHILD else ARCHITECTURES
    specs = {name: spec_of(tiny(models, name).checkpoint) for name in names}
    for name in FAMILIES:
        spec = spec_of(seeing(models, name).checkpoint, takes_media=True)
        specs |= {f"{name} {part.name}": each for part, each in spec.parts().items()}
    embedder = replace(seeing(models, "qwen3_vl").checkpoint, pooling="last")
    specs["embedder"] = spec_of(embedder, takes_media=True, tp=2)
    specs["whisper"] = spec_of(sounds.whisper(models).checkpoint, takes_media=True)
    assert_all_pass(specs)


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """Writes a checkpoint of a class in lowered_models.py."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))

    def write(model, name, **config):
        classes = {"AutoConfig": f"own.{name}Config"}
        classes["AutoModelForCausalLM"] = f"own.{name}ForCausalLM"
        config = (
            model.checkpoint.config | config | {"model_type": name.lower(), "auto_map": classes}
        )
        (folder := tmp_path / config.get("fault", name)).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        shutil.copy(Path(__file__).with_name("lowered_models.py"), folder / "own.py")
        return str(folder)

    return write


def test_the_command_finds_an_unsupported_operator(llama, own_code):
    folder = own_code(llama, "Faulty", fault="sorts", num_hidden_layers=30)
    report = check.check(folder, None, trust=True, embeds=False, max_len=16, degree=1)
    assert not report.ok and report.data["layers"] == 2
    (problem,) = report.parts
    assert RULES[0].name in problem and "has sort of bf16" in problem


@needs_5
def test_each_fault_and_each_broken_rule_is_found(models, llama, own_code):
    expected = {
        "splits": None,
        "routes": None,
        "splits_unseen": "A row of .* differs from PyTorch's",
        "gives_nan_in_a_later_row": "decode_3x1_128 returns values that are not finite",
        "gains_a_weight": "The graphs read model.gain, which is not loaded",
    }
    folders = [own_code(llama, "Faulty", fault=fault) for fault in expected]
    folders.append(own_code(tiny(models, "qwen3_next"), "Unruly", vocab_size=16384))
    specs = [
        spec_of(read_checkpoint(each, None, True), fallbacks={PLAIN_GRAPHS}) for each in folders
    ]
    specs[-1] = replace(specs[-1], tp=2, quantization="s8", prefill_buckets=[136])
    *reports, unruly = check.lower([each.target for each in specs])
    for report, problem in zip(reports, expected.values(), strict=True):
        assert len(report["problems"]) == bool(problem), report
        assert not problem or re.match(problem, report["problems"][0])
    found = " ".join(unruly["problems"])
    assert [rule.name for rule in RULES if rule.find and rule.name not in found] == []
