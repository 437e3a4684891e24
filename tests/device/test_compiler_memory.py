"""The compilers that run together fit the host's memory."""

import os
import threading
from dataclasses import replace

import pytest

from tests.support.models import LLAMA_8B
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.compiler import host_memory, jobs
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.machine import hardware
from vllm_neuron.model.checkpoint import Checkpoint

GB = 10**9
SMALL = LLAMA_8B | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMALL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "vocab_size": 49152}


def spec_of(sizes, **changes):
    model = Checkpoint("model", sizes | {"model_type": "llama"})
    return GraphSpec(STATIC, model, "bfloat16", 4096, 8, **changes)


@pytest.mark.parametrize(
    ("weights", "tokens", "least", "most"),
    [(3.2e9, 32, 11, 13), (7.3e7, 2048, 14, 24), (1.5e8, 2048, 26, 43), (8.8e8, 2048, 175, 175)],
)
def test_the_estimate_agrees_with_the_measurements(weights, tokens, least, most):
    assert least * GB <= host_memory.for_weights(weights, tokens) <= most * GB


def test_the_estimate_follows_a_cores_share_of_the_graph():
    spec = spec_of(LLAMA_8B, tp=8)
    usual = host_memory.for_text(spec, 128, 128)
    assert host_memory.for_text(spec, 512, 128) > 3 * usual
    assert host_memory.for_text(spec, 128, 32768) > 1.5 * usual
    for smaller in replace(spec, tp=32), replace(spec, stages=[8, 24], stage=0):
        assert host_memory.for_text(smaller, 128, 128) < usual / 2


@pytest.fixture
def started_together(monkeypatch, tmp_path):
    """Runs jobs on a host of 32 CPUs, and returns the sizes of each group that ran at one time."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setattr(jobs, "resident_bytes", lambda: 8 * GB)
    groups, wait, may_end = [], jobs.wait, threading.Semaphore(0)

    def end_all(running, **_):
        groups.append([job.memory for job in running.values()])
        may_end.release(len(running))
        return wait(running)

    def run(spec, host, sizes):
        monkeypatch.setattr(hardware, "host_bytes", lambda: host)
        queued = [jobs.Job("a", each, tmp_path, may_end.acquire, each) for each in sizes]
        assert jobs.run(queued, jobs.limit(spec)).keys() == set(queued)
        return groups[1:]  # The largest goes first, and alone.

    monkeypatch.setattr(jobs, "wait", end_all)
    return run


@pytest.mark.parametrize(
    ("sizes", "tokens", "at_once"),
    [(SMALL, 8, 32), (SMALL, 512, 10), (LLAMA_8B, 8, 7), (LLAMA_8B, 512, 1)],
)
def test_small_graphs_share_a_host_and_large_ones_do_not(started_together, sizes, tokens, at_once):
    spec = spec_of(sizes, tp=1 if sizes is SMALL else 2)
    groups = started_together(spec, 128 * GB, [host_memory.for_text(spec, tokens, 512)] * 40)
    assert max(map(len, groups)) == at_once


def test_small_graphs_fill_the_room_that_a_large_one_leaves(started_together):
    groups = started_together(spec_of(SMALL), 58 * GB, [n * GB for n in (99, 40, 30, 70, 5, 5, 5)])
    assert groups == [[n * GB for n in each] for each in ([40, 5, 5], [30, 5], [70])]


def test_a_users_count_overrules_the_estimate(started_together):
    spec = spec_of(SMALL, overrides={jobs.WORKER_COUNT: 3})
    assert list(map(len, started_together(spec, 16 * GB, [99 * GB] * 6))) == [3, 2]
