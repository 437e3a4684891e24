"""Replicas share a seed, and must still draw different samples."""

import pytest

from tests.core.fake_device import FakeDevice
from tests.core.fake_engine import FakeEngine, Request
from vllm_neuron.core.options import Options
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import Capabilities
from vllm_neuron.device.spec import Spec
from vllm_neuron.model.checkpoint import Checkpoint

SPEC = Spec("fake", Checkpoint("m", {}), "float32", 32, 2)


def answer(replica, **options):
    # This device's own sampler has the same noise on every replica: it is always greedy.
    device = FakeDevice(SPEC, Capabilities(cache_bytes=0, max_top_k=4))
    engine = FakeEngine(device, SPEC, overlaps=False)
    engine.stepper = Stepper(device, SPEC, seed=0, replica=replica)
    engine.waiting.append(request := Request([3], Options(max_tokens=20, temperature=2, **options)))
    while not engine.is_idle:
        engine.step(32)
    return tuple(request.output)


@pytest.mark.parametrize("options", [{}, {"top_k": 4}], ids=str)
def test_an_unseeded_request_differs_by_replica_and_a_seeded_one_does_not(options):
    assert len({answer(replica, **options) for replica in range(3)}) == 3
    assert len({answer(replica, seed=5, **options) for replica in range(3)}) == 1
