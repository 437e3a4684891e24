"""What happens to the builds of earlier releases.

The folders in outdated/ were written by `vllm-neuron compile` of the commit that they are named
after, with --max-model-len 96 --max-num-seqs 3 --dtype float32. Never write them again. Their
compiled graphs are left out, because those hold the libraries' code and must not be read anyway.
The paths in them were made relative.
"""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.device.test_nxdi_traps import contents
from tests.support import sdk
from tests.support.engines import Request, configure, engine
from tests.support.models import prompt
from tests.support.pictures import with_processor
from vllm_neuron.builds import artifacts, graph_code, manifest
from vllm_neuron.builds.key import Key
from vllm_neuron.builds.store import Store, default_root
from vllm_neuron.cli import caches, compile
from vllm_neuron.device.spec import PLAIN_GRAPHS, SLOT_CACHE
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.nxdi.support import HOST_MASKS
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.machine import hardware
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(sdk.IN_CHILD or sdk.IS_V0, reason="vLLM 0.16 made these builds")
STORED = Path(__file__).with_name("outdated")
NAMES = sorted(f"{each.parent.name}/{each.name}" for each in STORED.glob("*/*"))
NO_COMPILE = "VLLM_NEURON_DISABLE_WARMUP_COMPILE"
LEFT_OPEN = {"max_model_len": None, "max_num_seqs": None, "dtype": "auto"}


@pytest.fixture
def restore(tmp_path, monkeypatch):
    """Copies a stored folder to where NEURON_COMPILED_ARTIFACTS points, beside an empty cache."""
    sdk.require_model_builder()
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")
    monkeypatch.setenv("VLLM_CACHE_ROOT", sdk.fresh_cache(tmp_path))

    def copy(name):
        folder = Path(shutil.copytree(STORED / name, tmp_path / "named"))
        for file in folder.rglob(manifest.NAME):
            for listed in json.loads(file.read_text())["files"]:
                (file.parent / listed).touch()
        monkeypatch.setenv("NEURON_COMPILED_ARTIFACTS", str(folder))
        return folder

    return copy


def words_for(name, models, llama):
    """The model and the flags that a build does not supply."""
    if name.endswith("draft"):
        draft = llama.perturbed("near", 0.01).path
        config = {"method": "draft_model", "model": draft, "num_speculative_tokens": 3}
        return [llama.path, "--speculative-config", json.dumps(config)]
    if name.endswith("images"):
        return [with_processor(models, "qwen2_5_vl")[0].path]
    return [llama.path, *["--pipeline-parallel-size", "2"] * name.endswith("pipeline")]


@pytest.mark.parametrize("name", NAMES)
def test_an_outdated_folder_is_upgraded(restore, name, models, llama, tmp_path, monkeypatch):
    folder, words = restore(name), words_for(name, models, llama)
    before, old = contents(folder), sorted(each.parent for each in folder.rglob(manifest.NAME))

    first = compile.compile_only(words).data
    assert first["sources"] == {"compiled": len(old)} and not first["fallbacks"]
    assert contents(folder) == before

    upgraded = compile.compile_only(words, wants_newest=True).data
    assert upgraded["sources"] == {"local": len(old)}
    after = contents(folder)
    assert all(after[path] == before[path] for path in before if path.is_file())
    sizes = "framework max_model_len max_num_seqs dtype block_size num_gpu_blocks_override layers"
    for earlier, later in zip(old, sorted(map(Path, upgraded["builds"])), strict=True):
        assert folder in later.parents and not artifacts.holds_outdated(later)
        kept = [artifacts.read(each).fields for each in (earlier, later)]
        assert all(kept[0].get(size) == kept[1].get(size) for size in sizes.split())

    monkeypatch.setenv("VLLM_CACHE_ROOT", sdk.fresh_cache(tmp_path / "another machine"))
    for wants_newest in False, True:
        again = compile.compile_only(words, wants_newest).data
        assert (again["builds"], again["sources"]) == (upgraded["builds"], {})
    # Nothing was written, so the folder may be read-only.
    assert contents(folder) == after


@pytest.mark.parametrize(
    ("name", "where"), [("49064b2/nxdi", "neuron"), ("4f47883/static", "static")]
)
def test_a_server_compiles_once_or_says_how(restore, name, where, llama, tmp_path):
    folder = restore(name)
    before = contents(folder)

    def sources(**env):
        with engine(llama, where, env, **LEFT_OPEN) as running:
            running.assert_greedy(*running.run(Request(prompt(5))))
            assert (running.spec.max_len, running.spec.slots) == (96, 3)
            return dict(running.worker.model_runner._loader.store.sources)

    with pytest.raises(UnsupportedError, match=rf"outdated.*{NO_COMPILE}.*compile --newest"):
        sources(**{NO_COMPILE: "1"})
    assert sources() == {"compiled": 1} and contents(folder) == before
    assert compile.compile_only([llama.path], wants_newest=True).data["sources"] == {"local": 1}
    assert sources(VLLM_CACHE_ROOT=sdk.fresh_cache(tmp_path / "empty"), **{NO_COMPILE: "1"}) == {}


def test_the_new_build_may_fall_back_from_what_the_old_one_had(restore, llama, monkeypatch):
    folder = restore("4f47883/nxdi")
    monkeypatch.setenv("SDK_ON_CPU_COMPILE_FAILS", "exact,paged")
    for _ in range(2):  # The second run repeats the steps that the first stored in the subfolder.
        report = compile.compile_only([llama.path], wants_newest=True).data
        steps = [each["step"] for each in report["fallbacks"]]
        assert steps == [HOST_MASKS, PLAIN_GRAPHS, SLOT_CACHE]
        assert report["builds"] == [str(artifacts.successor(folder))]


def test_sizes_that_no_longer_fit_are_lowered_unless_the_user_repeats_them(restore, llama):
    restore("49064b2/nxdi")
    spec = spec_of(configure(llama, "neuron"))
    tight = {"gpu_memory_utilization": (Footprint.of(spec).total - 1) / hardware.CORE_BYTES}
    smaller = spec_of(configure(llama, "neuron", **tight))
    assert (smaller.framework, smaller.max_len, smaller.slots) == (NXDI, 96, 3)
    assert smaller.num_blocks < spec.num_blocks and not smaller.few_buckets
    with pytest.raises(ValueError, match="The model needs"):
        configure(llama, "neuron", max_num_seqs=3, num_gpu_blocks_override=spec.num_blocks, **tight)
    chosen = spec_of(configure(llama, "neuron", max_num_seqs=2))
    assert (chosen.max_len, chosen.slots) == (96, 2)
    assert chosen.num_blocks == 2 * (2 * 96 // 32 + 1)  # As many again keep prefixes.
    with pytest.raises(UnsupportedError, match=r"dtype is .*float32.* in the build"):
        configure(llama, "neuron", dtype="bfloat16")


@pytest.mark.parametrize("commit", ["49064b2", "4f47883"])
def test_an_outdated_build_in_a_cache_is_a_miss_and_is_pruned(restore, commit, llama, monkeypatch):
    folder = restore(f"{commit}/nxdi")
    monkeypatch.delenv("NEURON_COMPILED_ARTIFACTS")
    saved = artifacts.read(folder)
    digest = Key(saved.kind, saved.model, saved.fields).digest
    shutil.copytree(folder, default_root() / "builds" / digest)
    words = [llama.path, "--max-model-len", "96", "--max-num-seqs", "3", "--dtype", "float32"]
    assert compile.compile_only(words).data["sources"] == {"compiled": 1}
    problems = {each["id"]: each.get("problem") for each in caches.listing().data["builds"]}
    assert problems.pop(digest) == "it is outdated" and list(problems.values()) == [None]
    assert not caches.describe(digest).ok
    assert caches.prune(None, None, dry_run=False).data["removed"] == {digest: "it is outdated"}


def test_two_releases_share_a_folder_and_a_cache(restore, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_COMPILED_ARTIFACTS", str(folder := tmp_path / "named"))
    sizes = ["--max-model-len", "32", "--max-num-seqs", "2", "--no-enable-prefix-caching"]
    with monkeypatch.context() as other_release:
        other_release.setattr(graph_code, "digest", lambda _: "0123456789ab")
        compile.compile_only([llama.path, *sizes])
    (theirs,) = Store(default_root()).entries()
    assert artifacts.holds_outdated(folder)

    report = compile.compile_only([llama.path], wants_newest=True).data
    assert report["sources"] == {"compiled": 1}
    assert report["builds"] == [str(folder / f"graph-format-{graph_code.digest(NXDI)}")]
    assert artifacts.read(artifacts.newest(folder)).fields["max_model_len"] == 32
    with monkeypatch.context() as other_release:
        other_release.setattr(graph_code, "digest", lambda _: "0123456789ab")
        assert compile.compile_only([llama.path]).data["builds"] == [str(folder)]

    assert caches.prune(None, None, dry_run=False).data["removed"] == {}
    os.utime(theirs, (time.time() - 8 * 86400,) * 2)
    removed = caches.prune(None, None, dry_run=False).data["removed"]
    assert removed == {theirs.name: "it is outdated"}
