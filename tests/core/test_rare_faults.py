"""Faults that random traffic is unlikely to meet."""

from dataclasses import replace

import pytest

from tests.core.fake_device import CRASH, OVERFLOW, FakeDevice
from tests.core.test_random_traffic import (
    BLOCK,
    CACHES,
    COMMON_PREFIXES,
    DRAFTS,
    MAX_LEN,
    SLOTS,
    Traffic,
    alone,
)
from vllm_neuron.device.interface import Capabilities, Result
from vllm_neuron.device.spec import Lora, Spec
from vllm_neuron.model.checkpoint import Checkpoint

SPEC = Spec("fake", Checkpoint("m", {}), "float32", MAX_LEN, SLOTS, lora=Lora(1, 8))


def assert_all_finish_rightly(traffic):
    traffic.steps(60, 32)
    assert traffic.engine.is_idle
    for request, (kind, weights) in traffic.requests.items():
        assert (request.output, request.error) == (alone(request, kind, weights)[0], None)


@pytest.mark.parametrize("cache", ["slots", "paged"])
def test_more_versions_of_one_adapter_run_than_the_table_has_rows(cache, tmp_path):
    traffic = Traffic(replace(SPEC, paging=CACHES[cache][0]), Capabilities(0), False, tmp_path)
    for version in 1, 2, 3:
        traffic.save("a", str(version))
        traffic.arrive([], [version, 5], None, "greedy", 9, "a")
        traffic.steps(1, 32)
    assert_all_finish_rightly(traffic)


@pytest.mark.parametrize("cache", ["slots", "windows"])
@pytest.mark.parametrize("dies_in", ["the target", "the draft model"])
def test_drafts_that_crash_the_device_fail_nothing(dies_in, cache, tmp_path, monkeypatch):
    def draft(device, row):
        return Result([CRASH] * 3) if dies_in == "the target" else device._die()

    monkeypatch.setattr(FakeDevice, "_draft", draft)
    speculation, capabilities = DRAFTS["draft"]
    spec = replace(SPEC, speculation=speculation, paging=CACHES[cache][0])
    traffic = Traffic(spec, Capabilities(0, **capabilities), False, tmp_path)
    for first in range(5):
        traffic.arrive(COMMON_PREFIXES[-1], [first, 5], None, "greedy", 6, None)
        traffic.steps(6, 32)
    assert_all_finish_rightly(traffic)
    assert 4 < traffic.device.losses <= 15


def test_any_exception_of_a_library_fails_one_request(tmp_path, monkeypatch):
    def refuse(device):
        raise ValueError("The library refuses this input.")

    monkeypatch.setattr(FakeDevice, "_die", refuse)
    traffic = Traffic(SPEC, Capabilities(0), False, tmp_path)
    traffic.arrive([], [1, 5], CRASH, "greedy", 6, None)
    (bad,) = traffic.requests
    traffic.requests.clear()
    traffic.arrive([], [2, 5], None, "greedy", 6, None)
    assert_all_finish_rightly(traffic)
    assert "The library refuses" in str(bad.error)


def with_cached_prefix(cache, folder):
    paging, capabilities = CACHES[cache]
    traffic = Traffic(replace(SPEC, paging=paging), Capabilities(0, **capabilities), False, folder)
    traffic.arrive(COMMON_PREFIXES[-1], [1], None, "greedy", 2, None)
    assert_all_finish_rightly(traffic)
    return traffic


@pytest.mark.parametrize("cache", ["paged", "paged-at-marks"])
def test_an_overflow_leaves_the_prefix_that_it_shared_in_the_cache(cache, tmp_path):
    traffic = with_cached_prefix(cache, tmp_path)
    traffic.requests.clear()
    traffic.arrive(COMMON_PREFIXES[-1], [2, 3], OVERFLOW, "greedy", 2, None)
    (bad,) = traffic.requests
    traffic.requests.clear()
    assert_all_finish_rightly(traffic)
    assert "not finite" in str(bad.error)
    traffic.arrive(COMMON_PREFIXES[-1], [4], None, "greedy", 2, None)
    rows, submit = [], traffic.device.submit
    traffic.device.submit = lambda given: (rows.extend(given), submit(given))[1]
    assert_all_finish_rightly(traffic)
    # A device that resumes at marks had to compute the third block again for the bad request.
    assert rows[0].start == (3 if cache == "paged" else 2) * BLOCK


def test_a_nan_in_a_checked_block_clears_the_whole_cache_and_fails_nothing(tmp_path):
    traffic = with_cached_prefix("paged", tmp_path)
    traffic.device.spoil(1)
    traffic.arrive(COMMON_PREFIXES[-1], [2], None, "greedy", 4, None)
    assert_all_finish_rightly(traffic)
    assert traffic.device.full_clears == 1


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_shared_block_is_not_written_under_a_request_with_another_picture(overlaps, tmp_path):
    spec = replace(SPEC, paging=CACHES["paged"][0], lora=None)
    traffic = Traffic(spec, Capabilities(0), overlaps, tmp_path)
    for picture in 100, 200, 0:
        traffic.arrive(COMMON_PREFIXES[1], [1], None, "logprobs", 9, None, picture)
        traffic.steps(2, 32)
    assert_all_finish_rightly(traffic)
    assert all(each.logprobs == alone(each, "logprobs", None)[1] for each in traffic.requests)


def with_windows(folder, overlaps=False, clears_blocks=True):
    spec = replace(SPEC, paging=replace(CACHES["windows"][0], num_blocks=60))
    return Traffic(spec, Capabilities(0, clears_blocks=clears_blocks), overlaps, folder)


@pytest.mark.parametrize("budget", [2, 7])
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("poison", "cause"), [(CRASH, "crashes"), (OVERFLOW, "not finite")])
def test_faults_that_lie_past_a_window_are_blamed_rightly(
    poison, cause, overlaps, budget, tmp_path
):
    """Each fault loses the whole cache, so no request can run again at once."""
    traffic = with_windows(tmp_path, overlaps, clears_blocks=False)
    traffic.arrive(COMMON_PREFIXES[-1], [1], None, "greedy", 12, None)
    traffic.steps(8, 2)
    for first in 1, 2:
        traffic.arrive([first] * (16 + 4 * first), [2, 5], poison, "greedy", 3, None)
    _, *bad = traffic.requests
    traffic.steps(300, budget)
    assert all(cause in str(each.error) and traffic.requests.pop(each) for each in bad)
    assert_all_finish_rightly(traffic)
    assert traffic.engine.lost >= 4 and traffic.device.losses <= 3 * len(bad)


def test_an_overflow_past_a_window_preempts_nobody(tmp_path):
    traffic = with_windows(tmp_path)
    traffic.arrive(COMMON_PREFIXES[-1], [1], None, "greedy", 12, None)
    traffic.arrive([1] * 16, [2, 5, 5, 5, 5], OVERFLOW, "greedy", 3, None)
    traffic.steps(30, 4)
    bad, _ = traffic.requests.popitem()
    assert_all_finish_rightly(traffic)
    assert "not finite" in str(bad.error) and not traffic.engine.lost


def test_a_hit_on_a_replaced_adapters_window_is_given_up_once(tmp_path):
    traffic = with_windows(tmp_path)
    for version in "1", "3", "3":
        if version != traffic._weights["a"]:
            traffic.save("a", version)
        traffic.arrive(COMMON_PREFIXES[-1], [1], None, "greedy", 2, "a")
        assert_all_finish_rightly(traffic)
    assert [each.hit for each in traffic.requests] == [0, 0, 12] and traffic.engine.lost == 1
