"""verify, and its report."""

import json

import pytest

from tests.cli.test_commands import command
from tests.support import sdk
from tests.support.classifiers import classifier
from tests.support.devices import make_spec, opened
from tests.support.engines import variables
from vllm_neuron.cli import system_info, verify
from vllm_neuron.cli.comparing import conform
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.machine import hardware

SMALL = "--max-model-len", "64", "--max-num-seqs", "4"


def written(folder):
    return json.loads((folder / "vllm-neuron-report.json").read_text())


def with_status(report, status):
    return {each["name"] for each in report["cases"] if each["status"] == status}


def test_a_sound_device_passes(llama, tmp_path):
    lora = ["--enable-lora"] if sdk.FRAMEWORK == NXDI else []
    flags = "--dtype", "bfloat16", *SMALL, *lora, "--api-key", "hush-hush"
    report = command("verify", llama.path, *flags, cwd=tmp_path, **variables("neuron"))
    assert (report.pop("status"), with_status(report, "failed")) == (0, set())
    assert report == written(tmp_path) and "hush-hush" not in json.dumps(report)
    passed = [each for each in report["cases"] if each["status"] == "passed"]
    assert len(passed) >= 4 and 1e-3 < max(each["worst"] for each in passed) < 0.5
    assert not lora or {"sampled_distribution", "adapters_in_one_batch"} <= with_status(
        report, "passed"
    )
    assert all(
        0 < each["host_share"] < 1 and each["step_ms"] > 0 for each in report["steps"].values()
    )
    (build,) = report["builds"]
    assert build["fields"]["max_model_len"] == report["settings"]["max_len"] == 64
    assert report["fallbacks"] == [] and report["check"]["differences"]
    compared = {"plain sampler"} if sdk.FRAMEWORK == NXDI else set()
    assert len(report["samplers"]) == 3 * len(compared)
    assert all(each > 0 for each in report["samplers"].values())
    assert set(report["seconds"]) == {"start", "steps", "cases"} | compared and report["log"]
    assert "not measured" in str(verify._for_people(report)[2 + len(compared)].columns[2]._cells)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "case"), [("greedy", "sampled_distribution"), ("tokens", "sampler_at_start")]
)
def test_a_wrong_sampler_fails(llama, tmp_path, fault, case):
    sdk.require(NXDI)
    env = variables("neuron") | {"SDK_ON_CPU_WRONG": fault, "SDK_ON_CPU_COMPILE_FAILS": "exact"}
    env["VLLM_CACHE_ROOT"] = sdk.fresh_cache(tmp_path)
    report = command("verify", llama.path, *SMALL, cwd=tmp_path, **env)
    assert report["status"] == 1 and case in with_status(report, "failed")


@pytest.mark.slow
def test_the_fallback_steps_are_reported(llama, tmp_path):
    sdk.require(NXDI)
    env = {"SDK_ON_CPU_COMPILE_FAILS": "exact,sampler"}
    env["VLLM_CACHE_ROOT"] = sdk.fresh_cache(tmp_path)
    report = command("verify", llama.path, *SMALL, cwd=tmp_path, **variables("neuron") | env)
    assert report["status"] == 0 and report["settings"]["sampling"] == "host"
    assert "NCC_IXCG856" in report["fallbacks"][-1]["cause"]


@pytest.mark.slow
def test_an_embedding_model(llama, tmp_path):
    flags = ("--task", "embed") if sdk.IS_V0 else ("--runner", "pooling")
    report = command("verify", llama.path, *flags, *SMALL, cwd=tmp_path, **variables("cpu"))
    assert report["status"] == 0
    assert with_status(report, "passed") == {"embedded_lengths", "embedded_batches"}


@pytest.mark.slow
@pytest.mark.skipif(sdk.IS_V0, reason="needs vLLM 0.13 or later")
def test_a_reranker(tmp_path):
    model = classifier(tmp_path, "bert")
    flags = "--max-model-len", "64"
    report = command("verify", model.path, *flags, cwd=tmp_path, **variables("cpu"))
    assert report["status"] == 0 and report["settings"]["model"]["classifier"] == "sequence"
    assert with_status(report, "passed") == {"embedded_lengths", "embedded_batches"}


def test_a_start_that_fails_leaves_a_report(llama, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(llama.checkpoint.config))  # With no weights.
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", "s3://me:hush-hush@bucket/a?signature=hush")
    monkeypatch.setenv("NEURON_ACCESS_TOKEN", "hush")
    monkeypatch.setenv("NEURON_TOKEN_GEN_BUCKETS", "32")
    words = [str(tmp_path), *SMALL, "--skip-tokenizer-init", "--api_key=hush"]
    with pytest.raises((OSError, ValueError)) as raised:
        verify.verify(words, tmp_path / "vllm-neuron-report.json")
    report = written(tmp_path)
    assert not report["ok"] and str(raised.value) in report["error"]
    assert (report["settings"]["max_len"], report["machine"]["vllm"]) == (64, sdk.VLLM)
    assert report["variables"]["NEURON_TOKEN_GEN_BUCKETS"] == "32"
    assert report["command"][2:4] == words[:2] and "hush" not in json.dumps(report)


def test_secrets_on_the_command_line_are_hidden():
    words = ["m", "--api-key", "a", "b", "--max-num-batched-tokens", "9", "--hf-tok=c"]
    shown = " ".join(system_info.command_line(words)[2:]).replace(system_info.HIDDEN, "*")
    assert shown == "m --api-key * * --max-num-batched-tokens 9 --hf-tok=*"


def test_a_device_with_other_weights_fails(llama, models):
    with opened(make_spec(STATIC, models.get("llama", 5), max_len=32)) as device:
        cases = conform(device, make_spec(STATIC, llama, max_len=32))
    assert cases[0]["status"] == "failed" and "standard deviations" in cases[0]["error"]


def test_memory_is_what_the_drivers_counters_grew_by(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "DEV", tmp_path)
    monkeypatch.setattr(hardware, "SYSFS", tmp_path / "sys")
    (tmp_path / "neuron3").touch()

    def count(core, total, tensors):
        folder = tmp_path / f"sys/neuron3/neuron_core{core}/stats/memory_usage/device_mem"
        (folder / "tensors").mkdir(parents=True, exist_ok=True)
        (folder / "total").write_text(f"{total}\n")
        (folder / "tensors/total").write_text(f"{tensors}\n")

    spec = make_spec(STATIC, llama, cpu=False)
    assert verify._memory(spec, {})["measured"] is None
    count(0, 9000, 8000)  # Another process has this core.
    count(1, 100, 0)
    before = hardware.memory_in_use()
    count(1, 700, 500)
    measured = verify._memory(spec, before)["measured"]
    assert measured == {"neuron3/neuron_core1": {"total": 600, "tensors": 500}}


@pytest.mark.slow
@pytest.mark.skipif(sdk.IS_V0, reason="speech needs vLLM 0.16 or later")
def test_whisper_is_planned_compiled_and_verified(run, tmp_path):
    name, flags = "openai/whisper-tiny", ("--max-model-len", "32", "--max-num-seqs", "2")
    assert "counts its audio tower" in run("plan", name, "--instance", "inf2.xlarge")["text"]
    env = variables("static") | {"VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path)}
    assert command("compile", name, *flags, cwd=tmp_path, **env)["sources"] == {"compiled": 2}
    env["VLLM_NEURON_DISABLE_WARMUP_COMPILE"] = "1"
    report = command("verify", name, *flags, cwd=tmp_path, **env)
    assert (report["status"], report["fallbacks"]) == (0, [])
    assert {"prompt_lengths", "staggered_batches"} <= with_status(report, "passed")
