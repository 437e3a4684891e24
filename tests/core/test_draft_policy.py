"""When a draft head drafts."""

import random

import pytest

from vllm_neuron.core.draft_policy import DraftPolicy, StepTimes

TIMES = [StepTimes(1, 1000, 10, 16), StepTimes(1, 9000, 12, 60), StepTimes(32, 9000, 14, 50)]


def speed(policy, acceptance, steps):
    """Returns one short row's tokens a millisecond, over that of never drafting."""
    chance, tokens, ms = random.Random(0), 0, 0
    for _ in range(steps):
        if policy.pays([100]):
            count = 1 + next((at for at in range(3) if chance.random() >= acceptance), 3)
            policy.note([count])
            tokens, ms = tokens + count, ms + 16
        else:
            policy.note([])
            tokens, ms = tokens + 1, ms + 10
    return 10 * tokens / ms


def test_the_batch_and_its_length_decide():
    policy = DraftPolicy(TIMES, 3)
    assert [policy.pays(each) for each in ([900], [5000], [900, 20])] == [True, False, False]


def test_a_useless_head_costs_little_and_is_used_again_once_it_is_right():
    policy = DraftPolicy(TIMES, 3)
    assert speed(policy, 0.0, 10_000) > 0.98
    assert speed(policy, 0.8, 10_000) == pytest.approx(2.95 / 1.6, rel=0.05)
