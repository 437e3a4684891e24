"""doctor, cache and compile."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.builds.test_store import KEY, obtain
from tests.support import sdk
from tests.support.engines import Request, engine, variables
from tests.support.models import prompt
from vllm_neuron.builds.key import Key
from vllm_neuron.machine import hardware


def command(*words, cwd, **env):
    """The installed program, with only what a user would set."""
    clean = {key: value for key, value in os.environ.items() if "VLLM_NEURON" not in key}
    program = Path(sys.executable).with_name("vllm-neuron")
    done = subprocess.run(
        [program, *words, "--json"], env=clean | env, cwd=cwd, capture_output=True, text=True
    )
    assert done.stdout, done.stderr[-3000:]
    return json.loads(done.stdout) | {"status": done.returncode}


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "vllm_neuron.cli", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
    assert "doctor" in done.stdout and "typer" in imported
    assert imported.isdisjoint({"numpy", "torch", "transformers", "vllm"})


def problems(report):
    assert all(each["remedy"] for each in report["findings"] if each["status"] != "ok")
    return " | ".join(each["detail"] for each in report["findings"] if each["status"] == "problem")


def test_doctor_in_cpu_mode(run, monkeypatch):
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "1")
    report = run("doctor")
    assert (report["status"], problems(report)) == (0, "") and sdk.VLLM in report["text"]


def test_doctor_finds_each_problem(run, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "DEV", tmp_path)
    monkeypatch.setattr(hardware, "SYSFS", tmp_path / "sys")
    assert "no /dev/neuron*" in problems(run("doctor"))
    (tmp_path / "neuron0").touch()
    (about := tmp_path / "sys/neuron0/info/architecture").mkdir(parents=True)
    (about / "device_name").write_text("Inferentia2\n")
    for name, version in ("neuronx-cc", "1.0"), ("vllm-neuron", "0.2.0"):
        (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "0-3")
    monkeypatch.setenv("VLLM_NEURON_SAMPLING", "fast")
    report = run("doctor")
    assert report["status"] == 1 and "1 x Inferentia2, 2 cores" in report["findings"][0]["detail"]
    for words in "Core 3 does not exist", "placeholder", "AWS's package", "VLLM_NEURON_SAMPLING":
        assert words in problems(report)


def test_cache_list_show_and_prune(run, tmp_path):
    keys = [KEY, *(Key("graphs", f"m{n}", {"max_num_seqs": n}) for n in (1, 2, 3))]
    root = tmp_path / "cache" / "neuron"
    good, damaged, old, older = folders = [root / "builds" / each.digest for each in keys]
    for each in keys:
        obtain(root, each)
    (damaged / "model.pt").write_text("x")
    (root / "builds" / "0.partial").mkdir()
    os.utime(old, (good.stat().st_mtime - 86400,) * 2)
    os.utime(older, (0, 0))
    assert {each["model"] for each in run("cache", "list")["builds"]} == {"tiny", "m1", "m2", "m3"}
    assert run("cache", "show", good.name[:8])["fields"] == KEY.fields
    assert run("cache", "show", damaged.name)["status"] == 1
    assert run("cache", "show", "zzz")["status"] == 2
    assert len(run("cache", "prune", "--max-gib", 0, "--dry-run")["removed"]) == 5
    for flags, gone in [
        ((), {"0.partial", damaged.name}),
        (("--unused-days", 30), {older.name}),
        (("--max-gib", 8000 / 2**30), {old.name}),
    ]:
        assert set(run("cache", "prune", *flags, twice=False)["removed"]) == gone
    assert [each.exists() for each in folders] == [True, False, False, False]


def test_compile_needs_no_device_and_the_engine_then_compiles_nothing(llama, tmp_path):
    env = {"VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path)}
    child = {key: value for key, value in variables("neuron").items() if key.endswith("PYTHON")}
    flags = "--dtype", "float32", "--max-model-len", "96", "--max-num-seqs", "4", "--port", "1"
    report = command("compile", llama.path, *flags, cwd=tmp_path, **env, **child)
    assert (report["status"], report["sources"]) == (0, {"compiled": 1})
    env["VLLM_NEURON_DISABLE_WARMUP_COMPILE"] = "1"
    with engine(llama, "neuron", env, max_model_len=96) as running:
        running.assert_greedy(*running.run(Request(prompt(5))))
