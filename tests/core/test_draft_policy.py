"""When a draft head drafts."""

import random

import pytest

from vllm_neuron.core.draft_policy import DraftPolicy, StepTimes

TIMES = [StepTimes(1, 1000, 10, 16), StepTimes(1, 9000, 12, 60), StepTimes(32, 9000, 14, 50)]


def speed(policy, acceptance, steps, slowdown=1.6):
    """Returns one short row's tokens a millisecond, over that of never drafting."""
    chance, tokens, ms = random.Random(0), 0, 0
    for _ in range(steps):
        has_drafts = policy.pays([100])
        count = 1 + next((at for at in range(3) if chance.random() >= acceptance), 3) * has_drafts
        policy.note_tokens([count] * has_drafts)
        policy.note_time([100], has_drafts, taken := 5 * (slowdown if has_drafts else 1))
        tokens, ms = tokens + count, ms + taken
    return 5 * tokens / ms


def test_the_batch_and_its_length_decide():
    policy = DraftPolicy(TIMES, 3, is_timed=False)
    assert [policy.pays(each) for each in ([900], [5000], [900, 20])] == [True, False, False]


def test_it_stops_if_steps_with_drafts_are_slower_than_estimated():
    assert speed(DraftPolicy(TIMES, 3), 0.8, 10_000, slowdown=6) > 0.99


def test_a_useless_head_costs_little_and_is_used_again_once_it_is_right():
    policy = DraftPolicy(TIMES, 3)
    assert speed(policy, 0.0, 10_000) > 0.98
    assert speed(policy, 0.8, 10_000) == pytest.approx(2.95 / 1.6, rel=0.05)
