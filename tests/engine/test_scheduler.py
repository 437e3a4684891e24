"""Our additions to V1's scheduler, which go through vLLM's ``scheduler_cls`` hook."""

import pytest

from tests.support import sdk
from tests.support.engines import Request, engine, metric
from tests.support.models import prompt

if sdk.IS_V0:
    pytest.skip("V0 has its own scheduler", allow_module_level=True)

from vllm.v1.core.sched.async_scheduler import AsyncScheduler


class CountingScheduler(AsyncScheduler):
    updates = 0

    def update_from_output(self, *arguments):
        CountingScheduler.updates += 1
        return super().update_from_output(*arguments)


def test_a_users_scheduler_runs_and_our_metrics_still_arrive(llama):
    with engine(llama, scheduler_cls=f"{__name__}.CountingScheduler") as running:
        before = metric("neuron:graph_calls_total")
        running.assert_greedy(*running.run(Request(prompt(5)), Request(prompt(9), arrives=2)))
        assert metric("neuron:graph_calls_total") > before
    assert CountingScheduler.updates >= 8
