"""The sizes that a user leaves open, and the cores that an engine takes. No model is loaded."""

import copy
import json
import multiprocessing
import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers

from tests.support import sdk
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES
from tests.support.models import LLAMA_8B, SIZES
from vllm_neuron.device.spec import Lora, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.nxdi import support
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.machine import hardware
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.settings import cache, chip, sizing

# Llama 3.1 8B with an eighth of its layers, which is quicker to build on the meta device.
CONFIG = {"model_type": "llama", **LLAMA_8B, "num_hidden_layers": 4, "tie_word_embeddings": True}
LLAMA = Spec(NXDI, Checkpoint("llama", CONFIG), "bfloat16", 4096, 8, tp=2)
EXPERTS = {"model_type": "qwen3_moe", **SIZES, "num_experts": 8, "moe_intermediate_size": 32}
QWEN = Spec(NXDI, Checkpoint("qwen", EXPERTS), "bfloat16", 4096, 8)


def within(gib, **flags):
    return {"gpu_memory_utilization": gib / 16, "override_neuron_config": {}, **flags}


@pytest.fixture(autouse=True)
def on_a_device(monkeypatch):
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "0")


def sizes(spec):
    return spec.max_len, spec.slots


@pytest.mark.skipif(support.release() < (0, 8), reason="release 0.5 copies no adapters")
def test_adapters_cost_sequences():
    spec = replace(LLAMA, lora=Lora(1, 256))
    assert sizes(cache.size(LLAMA, within(3), False)) == (4096, 8)
    assert sizes(cache.size(spec, within(3), False)) == (1024, 4)
    with pytest.raises(UnsupportedError, match=r"LoRA adapters.*--max-num-seqs 4,.*max-lora-rank"):
        cache.size(spec, within(3, max_model_len=4096, max_num_seqs=8), False)


def test_the_cache_stays_within_its_own_limit():
    given = within(16, kv_cache_memory_bytes=1 << 26, max_model_len=4096, max_num_seqs=8)
    blocks = cache.size(LLAMA, given, True).num_blocks
    assert (blocks + 1) * 32 * (2 * 4 * 4 * 128 * 2) == 1 << 26  # The graphs keep a spare block.


def test_qwen3_moe_gets_the_batch_that_aws_supports(log):
    assert sizes(cache.size(QWEN, {}, True)) == (4096, 16)
    assert sizes(cache.size(QWEN, {"kv_cache_memory_bytes": 1 << 21}, False)) == (512, 16)
    assert cache.size(replace(QWEN, framework=STATIC), {}, True).slots == 8
    assert "batches of 16" not in log.text
    assert cache.size(QWEN, {"max_num_seqs": 8}, True).slots == 8
    assert "batches of 16 or more, and max_num_seqs is 8" in log.text


@pytest.mark.parametrize("model_type", NEWER_ARCHITECTURES if sdk.IN_CHILD else ARCHITECTURES)
def test_every_listed_architecture_can_be_sized_for_a_device(model_type):
    """A token of Mamba-2 takes no cache at all."""
    changes, _ = (ARCHITECTURES | NEWER_ARCHITECTURES)[model_type]
    settings = {name: value for name, value in (SIZES | changes).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    model = Checkpoint(model_type, json.loads(config.to_json_string()))
    spec = Spec(STATIC, model, "bfloat16", 1024, 8)
    for is_paged in False, True:
        sized = sizing.sized(spec, within(14), [STATIC], is_paged).spec
        assert sizes(sized) == (1024, 32) and bool(sized.paging) == is_paged
        assert Footprint.of(sized).cache > 0


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Lays out an instance's chips as the driver does. A container is ``given`` only some."""
    monkeypatch.setattr(hardware, "DEV", tmp_path)
    monkeypatch.setattr(hardware, "SYSFS", tmp_path / "sys")

    def make(name, chips, given=None):
        for index in range(chips):
            (about := tmp_path / f"sys/neuron{index}/info/architecture").mkdir(parents=True)
            (about / "device_name").write_text(f"{name}\n")
        for index in range(given or chips):
            (tmp_path / f"neuron{index}").touch()

    with mock.patch.dict(os.environ):
        for name in "NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES", hardware.TARGET_VARIABLE:
            os.environ.pop(name, None)
        yield make


def parallel(tp, replicas=1):
    return SimpleNamespace(
        tensor_parallel_size=tp,
        data_parallel_size=replicas,
        data_parallel_size_local=replicas,
        data_parallel_rank_local=None,
        distributed_executor_backend="uni",
    )


def start(tp, replicas=1):
    spec, config = replace(LLAMA, tp=tp), parallel(tp, replicas)
    ours = {chip.CORES_KEY: chip.cores_by_replica(spec, config)}
    chip.take_cores(SimpleNamespace(additional_config=ours, parallel_config=config), spec)
    return os.environ.get("NEURON_RT_NUM_CORES")


@pytest.mark.parametrize(
    ("chips", "tp", "named"),
    [
        (("Trainium1", 16), 4, "trn1.32xlarge"),
        (("Trainium1", 16, 2), 4, "trn1.32xlarge"),
        (("Trainium1", 16), 8, None),
        (("Inferentia2", 6), 4, None),
        (("Inferentia2", 6), 6, "inf2.24xlarge"),
        (("", 0), 4, None),
        (("", 0), 6, "any Inf2 or Trn1"),
    ],
)
def test_a_degree_that_the_interconnect_lacks(machine, log, chips, tp, named):
    machine(*chips)
    start(tp)
    assert f"of {tp} for {named}" in log.text if named else not log.text


def test_idle_cores_are_mentioned(machine, log):
    machine("Inferentia2", 1)
    start(2)
    assert not log.text
    start(1)
    assert "1 of the 2 NeuronCores stay idle" in log.text and "--tensor-parallel-size 2" in log.text


def test_an_engines_own_process_reserves_only_its_cores(machine, monkeypatch):
    machine("Inferentia2", 6)
    assert start(1) is None  # The user's process may go on to start a wider engine.
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    assert [start(tp) for tp in (1, 4, 2)] == ["1", "4", "4"]


@pytest.mark.parametrize(
    ("name", "value"), [("NEURON_RT_NUM_CORES", "4"), ("NEURON_RT_VISIBLE_CORES", "2-5")]
)
def test_the_users_choice_of_cores_stands(machine, monkeypatch, name, value):
    machine("Inferentia2", 6)
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    os.environ[name] = value
    before = dict(os.environ)
    start(1)
    assert dict(os.environ) == before
