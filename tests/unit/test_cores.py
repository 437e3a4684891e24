"""The cores that each worker asks the Neuron runtime for."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import cores, hardware
from vllm_neuron.machine.cores import COUNT, VISIBLE
from vllm_neuron.settings import chip

INF2, TRN1 = ("Inferentia2", 12), ("Trainium1", 16)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "DEV", tmp_path)
    monkeypatch.setattr(hardware, "SYSFS", tmp_path / "sys")

    def make(name, chips, given=None, **variables):
        for index in range(chips):
            (about := tmp_path / f"sys/neuron{index}/info/architecture").mkdir(parents=True)
            (about / "device_name").write_text(f"{name}\n")
        for index in given or range(chips):
            (tmp_path / f"neuron{index}").touch()
        os.environ.update(variables)

    with mock.patch.dict(os.environ):
        for name in VISIBLE, COUNT:
            os.environ.pop(name, None)
        yield make


def worker_gets(tp, shares=(), rank=0):
    """Returns the runtime's two variables in a worker. One that Ray placed has no ``shares``."""
    parallel = SimpleNamespace(data_parallel_rank_local=rank)
    config = SimpleNamespace(additional_config={chip.CORES_KEY: shares}, parallel_config=parallel)
    with mock.patch.dict(os.environ):
        chip.take_cores(config, SimpleNamespace(tp=tp, cpu=False, stages=()))
        return os.environ.get(VISIBLE), os.environ.get(COUNT)


@pytest.mark.parametrize(
    ("text", "ids"), [("3", [3]), ("0-3", [0, 1, 2, 3]), ("0, 1,4-5", [0, 1, 4, 5])]
)
def test_core_lists(text, ids):
    assert cores.parse(text) == ids


@pytest.mark.parametrize("text", ["a", "3-1", "0,,1", "-1", "0-2,2"])
def test_bad_core_lists(text):
    with pytest.raises(UnsupportedError, match=VISIBLE):
        cores.parse(text)


@pytest.mark.parametrize(
    ("instance", "visible", "tp", "shares"),
    [
        (INF2, "0,1,4-7", 2, ["0-1", "4-5", "6-7"]),
        (INF2, "1-5", 2, ["2-3", "4-5"]),
        (INF2, "5,2", 1, ["5", "2"]),
        (INF2, "2-9", 4, ["2-5", "6-9"]),
        (TRN1, "2-23", 8, ["8-15", "16-23"]),
    ],
)
def test_each_share_is_a_run_in_its_place(machine, instance, visible, tp, shares):
    machine(*instance, **{VISIBLE: visible, COUNT: "1"})
    assert chip.divide_cores(tp, len(shares)) == shares
    assert worker_gets(tp, shares, rank=1) == (shares[1], None)


@pytest.mark.parametrize(
    ("instance", "visible", "tp", "step"),
    [(INF2, "0,2", 2, 2), (INF2, "1-2", 2, 2), (INF2, "0,1,4,5", 4, 2), (TRN1, "4-11", 8, 8)],
)
def test_cores_that_cannot_work_together_are_refused(machine, instance, visible, tp, step):
    machine(*instance, **{VISIBLE: visible})
    cause = f"{tp} consecutive cores, beginning at a multiple of {step}.*If Ray chose"
    with pytest.raises(UnsupportedError, match=cause):
        chip.divide_cores(tp, 1)
    with pytest.raises(UnsupportedError, match=cause):
        worker_gets(tp)


@pytest.mark.parametrize(
    ("visible", "given"), [("3,2", "2-3"), ("0,1,4-7", "0-1"), ("1-4", "2-3"), ("2-7", "2-7")]
)
def test_a_lone_worker_gives_the_runtime_one_increasing_run(machine, visible, given):
    machine(*INF2, **{VISIBLE: visible})
    assert worker_gets(2) == (given, None)


@pytest.mark.parametrize("variables", [{}, {COUNT: "4"}, {COUNT: "0"}])
def test_unless_cores_are_named_the_runtime_chooses_free_ones(machine, variables):
    machine(*INF2, **variables)
    shares = chip.divide_cores(2, 2)
    assert [worker_gets(2, shares, rank) for rank in (0, 1)] == [(None, "2")] * 2


def test_a_count_limits_all_workers_together(machine):
    machine(*INF2, **{COUNT: "4"})
    with pytest.raises(UnsupportedError, match="needs 6 NeuronCores, and 4 are visible"):
        chip.divide_cores(2, 3)


def test_a_container_may_number_its_cores_either_way(machine):
    machine(*INF2, given=[5])
    for visible in "0-1", "10-11":
        os.environ[VISIBLE] = visible
        assert worker_gets(2) == (visible, None)
    for visible, cause in ("24-25", "25 does not exist"), ("0-3", "asks for 4 NeuronCores"):
        os.environ[VISIBLE] = visible
        with pytest.raises(UnsupportedError, match=cause):
            worker_gets(2)


def test_a_worker_refuses_to_run_without_the_execution_barrier(machine):
    machine(*INF2, NEURON_RT_DISABLE_EXECUTION_BARRIER="False")
    worker_gets(2)
    for value in "1", "TRUE":
        os.environ["NEURON_RT_DISABLE_EXECUTION_BARRIER"] = value
        with pytest.raises(UnsupportedError, match="wrong tokens with no error"):
            worker_gets(2)
