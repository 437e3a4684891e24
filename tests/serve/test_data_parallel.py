"""Replicas have cores of their own, compile once, and go with a server that is killed."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import sdk
from tests.support.engines import configure
from tests.support.models import prompt
from tests.support.server import assert_gone, serve

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="0.9.2 has no data parallelism")


@pytest.mark.parametrize(
    ("cores", "shares"),
    [("4-7", ["4-5", "6-7"]), ("0,1,6,7,9", ["0-1", "6-7"]), ("1-6", ["2-3", "4-5"])],
)
def test_cores_are_shared_out(llama, cores, shares):
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2}
    config = configure(llama, "neuron", {"NEURON_RT_VISIBLE_CORES": cores}, **sizes)
    assert config.additional_config["neuron_cores"] == shares


def test_too_few_cores(llama):
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 3}
    with pytest.raises(ValueError, match="needs 6 NeuronCores, and 4 are visible"):
        configure(llama, "neuron", {"NEURON_RT_VISIBLE_CORES": "0-3"}, **sizes)


def test_two_replicas(llama, tmp_path):
    flags = ["--served-model-name", "m", "--dtype", "float32", "--max-model-len", "64"]
    env = {"NEURON_RT_VISIBLE_CORES": "0-1", "VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path)}
    with serve(
        llama.path, "neuron", tmp_path, *flags, "--data-parallel-size", "2", env=env
    ) as server:
        with ThreadPoolExecutor(12) as pool:
            answers = list(pool.map(lambda n: server.complete(prompt(n), 20), range(1, 13)))
        assert answers == [llama.greedy(prompt(n), 20) for n in range(1, 13)]
        with ThreadPoolExecutor(12) as pool:
            samples = pool.map(lambda _: server.complete([5], 12, temperature=2.0), range(12))
        assert len(set(map(tuple, samples))) == 12
        assert sorted(re.findall(r"This replica has NeuronCores (\S+)\.", server.log)) == ["0", "1"]
        assert server.log.count("which can take an hour") == 1
        assert all(server.metric("neuron:sampled_rows_total", engine=each) for each in "01")
        holders = server.descendants("EngineCore") + server.descendants("ipc.child")
        assert len(holders) >= 2
        for each in holders:  # As if in the middle of a step that never ends.
            each.suspend()
        server.process.kill()
        assert_gone(holders, 10)
