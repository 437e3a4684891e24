"""Which blocks reach the cache in host memory, and when."""

import math
import random
from unittest import mock

import pytest

from tests.core.fake_device import OVERFLOW, FakeDevice
from tests.core.fake_engine import FakeEngine, Request
from tests.core.test_random_traffic import SAMPLERS, alone
from vllm_neuron.core import offload
from vllm_neuron.core.options import Options
from vllm_neuron.device.interface import Capabilities
from vllm_neuron.device.spec import Paging, Spec
from vllm_neuron.model.checkpoint import Checkpoint

BLOCK = 4


class Server:
    def __init__(self):
        paging = Paging(BLOCK, 25, 16)
        spec = Spec("fake", Checkpoint("m", {}), "float32", 96, 3, paging=paging, offload_bytes=200)
        capabilities = Capabilities(0, prefill_chunk=16, clears_blocks=True, **SAMPLERS["exact"])
        self.device = FakeDevice(spec, capabilities)
        self.engine = FakeEngine(self.device, spec, overlaps=True)
        self._chance = random.Random(0)

    def text(self, count):
        return self._chance.choices(range(4, 10), k=count)

    def computed(self, *prompts, count=1):
        before = self.device.computed
        requests = [Request(each, Options(max_tokens=count)) for each in prompts]
        self.engine.waiting += requests
        while not self.engine.is_idle:
            self.engine.step(16)
        self.engine.step(16)  # vLLM takes one more, to tell the worker what has finished.
        assert [each.output for each in requests] == [alone(e, "greedy", None)[0] for e in requests]
        return self.device.computed - before

    def evict(self):
        self.computed(self.text(95))


@pytest.fixture
def server():
    return Server()


def test_blocks_that_the_planner_held_back_are_saved_once_they_are_computed(server):
    prompts = server.text(7), server.text(61)
    server.computed(*prompts, count=9)
    server.evict()
    assert server.computed(*prompts) == 3 + 1


def test_blocks_that_a_crash_took_before_their_save_are_saved_the_next_time(server):
    with mock.patch.object(server.device, "copy_blocks", lambda _: server.device._die()):
        server.computed(prompt := server.text(41))
    server.evict()
    assert server.computed(prompt) == 41
    server.evict()
    assert server.computed(prompt) == 1


def test_blocks_that_no_result_has_checked_are_not_saved(server):
    server.engine.waiting.append(
        request := Request([OVERFLOW, *server.text(60)], Options(max_tokens=1))
    )
    server.engine.step(16)
    server.engine.abort(request)
    with mock.patch.object(server.device, "copy_blocks") as copies:
        server.engine.step(16)
    assert server.device.computed == 16 and not copies.called


def test_a_nan_on_the_host_fails_no_request_and_is_replaced(server):
    server.computed(prompt := server.text(41))
    server.evict()
    server.device._host[2][0] = math.nan
    assert server.computed(prompt) > 41
    server.evict()
    assert server.computed(prompt) == 1


def test_a_long_prompt_is_saved_over_several_steps(monkeypatch):
    monkeypatch.setattr(offload, "_TOKENS_AT_ONCE", 5 * BLOCK)
    server = Server()
    with mock.patch.object(server.device, "copy_blocks", wraps=server.device.copy_blocks) as copies:
        server.computed(server.text(65), count=8)
    assert [len(call.args[0].saves) for call in copies.call_args_list][:3] == [5, 5, 5]
