"""Our additions to V1's scheduler, which go through vLLM's ``scheduler_cls`` hook."""

from types import SimpleNamespace

import pytest

from tests.support import sdk
from tests.support.engines import Request, engine, metric
from tests.support.models import prompt

if sdk.IS_V0:
    pytest.skip("V0 has its own scheduler", allow_module_level=True)

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder


class CountingScheduler(AsyncScheduler):
    updates = 0

    def update_from_output(self, *arguments):
        CountingScheduler.updates += 1
        return super().update_from_output(*arguments)

    def make_stats(self, *arguments, **named):
        stats = super().make_stats(*arguments, **named)
        stats.kv_connector_stats = {"transfers": [3]}  # As vLLM does when it has a connector.
        return stats


def test_a_users_scheduler_runs_and_a_connectors_stats_arrive_beside_ours(llama, monkeypatch):
    with engine(llama, scheduler_cls=f"{__name__}.CountingScheduler") as running:
        front, logged = running.llm.llm_engine, []
        logger = SimpleNamespace(record=lambda stats, *_, **__: logged.append(stats), log=list)
        monkeypatch.setattr(front.logger_manager, "stat_loggers", [logger])
        # A server's engine is another process, so the outputs take the same way here.
        take, decoder = front.engine_core.get_output, MsgpackDecoder(EngineCoreOutputs)
        monkeypatch.setattr(
            front.engine_core, "get_output", lambda: decoder.decode(MsgpackEncoder().encode(take()))
        )
        before = metric("neuron:graph_calls_total", bucket="none")  # CPU mode has no other.
        running.assert_greedy(*running.run(Request(prompt(5)), Request(prompt(9), arrives=2)))
        assert metric("neuron:graph_calls_total", bucket="none") > before
    assert CountingScheduler.updates >= 8 and len(logged) >= 8
    assert all(each.kv_connector_stats == {"transfers": [3]} for each in logged)
