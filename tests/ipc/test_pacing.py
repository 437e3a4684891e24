"""A stage's estimate of its device's time, on a clock that the test moves."""

import itertools
import queue
from types import SimpleNamespace

import pytest

from vllm_neuron.pipeline import timing
from vllm_neuron.pipeline.stage import Call, Stage


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    return clock


def run(pace, clock, tokens, seconds):
    """Runs a call as a stage does, and returns by how much its result is late."""
    pace.launched(tokens, 0)
    waited = max(pace.seconds_left(), seconds)
    clock.now += waited
    pace.finished()
    return waited - seconds


def test_no_result_is_late_at_a_steady_pace_or_after_a_slow_first_call(clock):
    pace = timing.Pace()
    assert not any(run(pace, clock, *each) for each in [(8, 50), *[(8, 1), (500, 9)] * 6])
    pace.launched(8, 0)
    assert pace.seconds_left() == pytest.approx(0.9)


def test_an_estimate_shrinks_when_the_device_gets_faster(clock):
    pace = timing.Pace()
    delays = [run(pace, clock, 8, each) for each in [2] * 5 + [1] * 10]
    assert delays[5] == pytest.approx(0.8) and not any(delays[11:])


def test_a_launch_that_blocks_is_not_counted_for_the_call_before(clock):
    pace = timing.Pace()
    for _ in range(6):
        pace.launched(1, 0)
        clock.now += 2
        pace.launched(500, 2)
        pace.finished()
        pace.finished()
    assert not run(pace, clock, 1, 0)


def test_a_stage_hands_on_a_call_whose_estimate_ends_while_it_begins_to_wait(monkeypatch):
    """A queue that takes a timeout which has just passed for no timeout would hang the stage."""
    estimates = itertools.cycle([1e-9, 0, 1e-6, 0])
    monkeypatch.setattr(timing.Pace, "seconds_left", lambda self: next(estimates))
    done = queue.Queue()
    stage = Stage("A stage", done.put)
    stage.device = SimpleNamespace(submit=lambda rows: list)
    stage.start()
    for serial in range(20_000):
        stage.inbox.put(Call(serial, 0, "submit", []))
        assert done.get(timeout=30).serial == serial
    assert stage.stop(30)
