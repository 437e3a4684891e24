"""How much a recurrent model computes again, with the real distances between snapshots."""

import random
from dataclasses import replace

import pytest

from tests.core.fake_device import FakeDevice
from tests.core.fake_engine import FakeEngine, Request
from tests.core.test_random_traffic import DRAFTS, SAMPLERS
from vllm_neuron.core.options import Options
from vllm_neuron.device.interface import Capabilities
from vllm_neuron.device.spec import Paging, Spec
from vllm_neuron.model.checkpoint import Checkpoint

AGENTS = 6


@pytest.mark.parametrize(("block", "drafts"), [(16, "plain"), (48, "ngram"), (128, "plain")])
def test_agents_compute_little_of_their_histories_again(block, drafts, monkeypatch):
    paging = Paging(block, 12_000 // block, 256, snapshots=4 * AGENTS)
    spec = Spec("fake", Checkpoint("m", {}), "float32", 1024, AGENTS, paging=paging)
    spec = replace(spec, speculation=DRAFTS[drafts][0])
    capabilities = Capabilities(0, is_recurrent=True, prefill_chunk=256, **SAMPLERS["exact"])
    engine = FakeEngine(device := FakeDevice(spec, capabilities), spec, overlaps=drafts == "plain")
    chance, starts = random.Random(block), {}
    submit = device.submit

    def noting_starts(rows):
        for request in engine.running:
            if own := [row for row in rows if row.slot == request.sequence.slot]:
                starts.setdefault(request, own[0].start)
        return submit(rows)

    def computed_again(histories):
        """All agents take a turn at once, and their answers are equally long."""
        options = Options(max_tokens=chance.randint(60, 130))
        requests = [Request(each + text(chance.randint(5, 50)), options) for each in histories]
        engine.waiting += requests
        while not engine.is_idle:
            engine.step(256)
        return requests, [
            len(old) - starts[new] for old, new in zip(histories, requests, strict=True)
        ]

    def text(count):
        return chance.choices(range(10), k=count)

    monkeypatch.setattr(device, "submit", noting_starts)
    requests, counts = computed_again([text(400)] * AGENTS)
    assert counts[0] == 400 and max(counts[2:]) < 128
    for keeps_answers in True, False, True:
        histories = [each.tokens if keeps_answers else each.prompt[:-4] for each in requests]
        requests, counts = computed_again(histories)
        assert max(counts) <= 200
    assert not engine.stepper.timed_device.stats.restarts
