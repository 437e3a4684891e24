"""The cache's promises, on builds that are a few bytes long."""

import errno
import json
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from vllm_neuron.builds import manifest
from vllm_neuron.builds.key import Key
from vllm_neuron.builds.shared import SharedCache
from vllm_neuron.builds.store import Store

KEY = Key("graphs", "tiny", {"max_num_seqs": 4, "version.neuronx-cc": "2.22"})
FORK = multiprocessing.get_context("fork")


def make(folder):
    (folder / "weights").mkdir()
    (folder / "weights" / "rank0").write_bytes(b"weights")
    (folder / "model.pt").write_bytes(b"graphs" * 1000)


def obtain(root, key=KEY, maker=make, shared=None):
    """Where the build came from."""
    with closing(Store(root, shared and SharedCache(shared))) as store:
        folder = store.obtain(key, maker)
        assert (folder / "model.pt").read_bytes() == b"graphs" * 1000
        assert (folder / "weights" / "rank0").read_bytes() == b"weights"
    (source,) = store.sources
    return source


def apart(*functions):
    processes = [FORK.Process(target=each) for each in functions]
    for each in processes:
        each.start()
    for each in processes:
        each.join(60)
    return [each.exitcode for each in processes]


def test_a_miss_says_what_differed(tmp_path, log):
    assert [obtain(tmp_path), obtain(tmp_path)] == ["compiled", "local"]
    assert obtain(tmp_path, Key("graphs", "tiny", KEY.fields | {"max_num_seqs": 8})) == "compiled"
    assert "max_num_seqs is 4 in the build and 8 here" in log.text


def test_processes_that_start_together_compile_once(tmp_path):
    def slowly(folder):
        (tmp_path / f"compiled-{os.getpid()}").touch()
        time.sleep(1)
        make(folder)

    assert apart(*[lambda: obtain(tmp_path, maker=slowly)] * 4) == [0] * 4
    assert len(list(tmp_path.glob("compiled-*"))) == 1


def test_a_killed_compile_leaves_no_build(tmp_path):
    def dying(folder):
        make(folder)
        os.kill(os.getpid(), signal.SIGKILL)

    assert apart(lambda: obtain(tmp_path, maker=dying)) == [-signal.SIGKILL]
    assert Store(tmp_path).entries() == {}
    assert obtain(tmp_path) == "compiled" and Store(tmp_path).leftovers() == []


def test_a_full_disk_leaves_nothing(tmp_path):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError) as caught:
            obtain(tmp_path)
        os._exit(caught.value.errno)

    assert apart(cramped) == [errno.EFBIG]
    assert (Store(tmp_path).entries(), Store(tmp_path).leftovers()) == ({}, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.pt", b"GRAPHS" * 1000),
        ("weights/rank0", None),
        (manifest.NAME, None),
        (manifest.NAME, b"{"),
        (manifest.NAME, b"[]"),
        (manifest.NAME, b'{"format": 1}'),
    ],
)
def test_a_damaged_build_is_made_again(tmp_path, log, name, content):
    obtain(tmp_path)
    file = tmp_path / "builds" / KEY.digest / name
    file.write_bytes(content) if content else file.unlink()
    assert [obtain(tmp_path), obtain(tmp_path)] == ["compiled", "local"]
    assert "cannot be used" in log.text


def test_a_read_only_cache_hits_and_a_miss_still_runs():
    def unprivileged():
        if os.geteuid() == 0:
            os.setuid(65534)
        assert not Store(root).is_writable()
        assert obtain(root) == "local"
        assert obtain(root, Key("graphs", "other", {"max_num_seqs": 1})) == "compiled"

    with tempfile.TemporaryDirectory() as folder:
        obtain(root := Path(folder))
        for each in root, *root.rglob("*"):
            each.chmod(0o555)
        assert apart(unprivileged) == [0]
        assert len(Store(root).entries()) == 1


def test_a_build_in_use_is_not_removed(tmp_path):
    with closing(Store(tmp_path)) as store:
        folder = store.obtain(KEY, make)
        assert not Store(tmp_path).remove(folder)
    assert Store(tmp_path).remove(folder) and not folder.exists()


def test_a_build_of_format_1_opens(tmp_path):
    shutil.copytree(
        Path(__file__).with_name("format-1"), tmp_path / "builds" / "4b75c07edbaec52d4c9d20c3"
    )
    assert obtain(tmp_path) == "local"


@pytest.fixture
def bucket(monkeypatch):
    moto = pytest.importorskip("moto.server")
    import fsspec

    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    files = fsspec.filesystem("s3", use_listings_cache=False)
    files.mkdir("builds")
    yield files
    files.clear_instance_cache()
    server.stop()


def test_machines_share_builds_through_s3(tmp_path, bucket, log):
    def machine(name, key=KEY, url="s3://builds/neuron"):
        return obtain(tmp_path / name, key, shared=url)

    assert [machine("a"), machine("b"), machine("b")] == ["compiled", "shared", "local"]
    remote = f"builds/neuron/{KEY.digest}"
    listed = json.loads(bucket.cat_file(f"{remote}/{manifest.NAME}"))
    bucket.pipe_file(f"{remote}/{listed['files']['model.pt']['sha256']}", b"damaged")
    assert [machine("c"), machine("d")] == ["compiled", "shared"]
    assert (
        machine("e", Key("graphs", "tiny", KEY.fields | {"version.neuronx-cc": "2.23"}))
        == "compiled"
    )
    assert "version.neuronx-cc is 2.22 in the build and 2.23 here" in log.text
    assert machine("f", url="s3://no-such-bucket/x") == "compiled"
    assert "cannot be copied to s3://no-such-bucket" in log.text


def test_a_shared_manifest_cannot_name_a_file_outside_its_build(tmp_path):
    url = (tmp_path / "shared").as_uri()
    obtain(tmp_path / "a", shared=url)
    file = tmp_path / "shared" / KEY.digest / manifest.NAME
    file.write_text(file.read_text().replace('"model.pt"', '"../../outside"'))
    assert obtain(tmp_path / "b", shared=url) == "compiled"
    assert not (tmp_path / "b" / "outside").exists()


def test_an_unknown_protocol_is_an_error():
    with pytest.raises(ValueError, match="VLLM_NEURON_SHARED_CACHE"):
        SharedCache("nonesuch://x")
