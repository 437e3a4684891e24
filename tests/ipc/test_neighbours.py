"""Messages of every length pass between two members of a real gloo group."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as distributed

from vllm_neuron.pipeline.transport import _FIRST_PART, Neighbours


def test_messages_arrive_whole_and_in_order(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()

    def member(rank):
        group = distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60))
        return Neighbours(group, 1 - rank, 1 - rank)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(member, range(2))
    lengths = 5, _FIRST_PART + 1, 0, _FIRST_PART, 3 * _FIRST_PART, _FIRST_PART - 1, 1
    messages = [random.Random(each).randbytes(each) for each in lengths]
    waits = list(map(first.start_sending, messages))
    assert [second.receive() == each for each in messages] == [True] * len(messages)
    for wait in waits:
        wait()
