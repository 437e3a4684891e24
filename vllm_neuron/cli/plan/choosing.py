"""Chooses among the layouts of one instance, and looks for a pipeline if those are too small."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vllm_neuron.cli.plan.options import Option, Sizer
from vllm_neuron.cli.plan.place import Place
from vllm_neuron.compat import versions
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.settings import memory_budget
from vllm_neuron.settings.paging import HOST_SHARE

GOALS = "latency", "throughput"
MOST_HOSTS = 16
HAS_PIPELINES = versions.RELEASE >= (0, 16)
# The table's columns that say how good a layout is: the Option's field, and 1 if more is better.
MERITS = {
    "Length": ("max_model_len", 1),
    "Holds": ("conversations", 1),
    "Typical": ("typical_conversations", 1),
    "Running": ("running", 1),
    "TTFT ms": ("first_token_ms", -1),
    "ms/token": ("token_ms", -1),
    "Tokens/s": ("tokens_per_second", 1),
}
_NEAR = 1.5  # Without a goal, a length or a wait that is within this factor of the best will do.
_QUICK_ENOUGH_MS = 50  # So will this wait, which is quicker than people read.
_BATCHES = 32, 16, 8, 4, 2, 1
# Once a pipeline fits at all, we try this many more hosts for one that fits well.
_SPARE_HOSTS = 2


@dataclass(frozen=True)
class Goal:
    """What to choose for. Without a ``name``, it is throughput at a good length and speed."""

    name: str | None = None
    max_token_ms: float | None = None
    requests_per_second: float | None = None

    def __post_init__(self) -> None:
        if self.name not in (None, *GOALS):
            raise ValueError(f"--goal {self.name} is unknown. Choose {' or '.join(GOALS)}.")

    def allows(self, option: Option) -> bool:
        return (option.token_ms or 0) <= (self.max_token_ms or math.inf)


def best(options: list[Option], goal: Goal, typical_length: int) -> Option | None:
    """Returns the best for the goal among the options that no other beats, or None if none fits."""
    fitting = [each for each in options if not each.problem]
    left = [each for each in fitting if not any(_beats(other, each) for other in fitting)]
    if not left:
        return None

    def prefer(is_good: Callable[[Option], bool]) -> None:
        left[:] = list(filter(is_good, left)) or left

    prefer(lambda each: each.max_model_len >= typical_length)
    prefer(goal.allows)
    prefer(lambda each: not each.is_cut)
    if goal.name == "latency" or not goal.allows(left[0]):
        return min(left, key=lambda each: (each.token_ms or each.floor_ms, _rank(each)))
    if not goal.name:
        longest = max(each.max_model_len for each in left)
        prefer(lambda each: each.max_model_len * _NEAR >= longest)
        limit = max(_QUICK_ENOUGH_MS, _NEAR * min(each.token_ms or 0 for each in left))
        prefer(lambda each: (each.token_ms or 0) <= (goal.max_token_ms or limit))
    return min(left, key=_rank)


def _beats(one: Option, other: Option) -> bool:
    """Whether it is better in some column of the table, and worse in none."""
    gains = [
        sign * ((getattr(one, name) or 0) - (getattr(other, name) or 0))
        for name, sign in MERITS.values()
    ]
    return min(gains) >= 0 and max(gains) > 0


def _rank(option: Option) -> tuple[float, ...]:
    """The most throughput comes first, and then what is likeliest to compile and load."""
    rate = option.tokens_per_second or option.replicas
    return -rate, option.has_large_graphs, option.is_tight, option.framework == STATIC


def with_batch_for(goal: Goal, option: Option, at: Callable[[int], Option]) -> Option:
    """Returns the layout ``at`` another batch size, if that suits the goal better.

    A step reads the weights once for all its sequences, so more of them give more tokens a second,
    and a longer wait for each.
    """
    if not goal.allows(option):
        smaller = (at(each) for each in _BATCHES if each < option.max_num_seqs)
        is_possible = not at(1).problem and goal.allows(at(1))
        return next(filter(goal.allows, smaller)) if is_possible else option
    if goal.name == "throughput" and option.is_whole and option.tokens_per_second:
        for larger in (at(each) for each in _BATCHES if each > option.max_num_seqs):
            if larger.is_whole and goal.allows(larger) and _rank(larger) < _rank(option):
                return larger
    return option


def pipeline(sizer: Sizer, place: Place, most_hosts: int) -> Option | None:
    """Returns a pipeline on the fewest hosts that hold the model well, or else that hold it.

    Well means with the wanted sizes, and without swap.
    """
    spec = sizer.wanted.spec
    if not (HAS_PIPELINES and spec.task.generates) or spec.offload_bytes:
        return None
    fallback: Option | None = None
    for option in _pipelines(sizer, place, most_hosts, whole=True):
        if option.is_whole and not option.strains_host(place.machine):
            return option
        fallback = fallback or (option if option.is_whole else None)
        if fallback and option.hosts >= fallback.hosts + _SPARE_HOSTS:
            break
    return fallback or next(_pipelines(sizer, place, most_hosts, whole=False), None)


def _pipelines(sizer: Sizer, place: Place, most_hosts: int, whole: bool) -> Iterator[Option]:
    """Yields the pipelines that fit, those with fewer hosts and then with fewer stages first.

    Sizing one takes time for every stage. So we skip those that could not hold the weights, and
    with ``whole`` the full cache too, even if the layers divided evenly.
    """
    budget, fewest = memory_budget.budget(sizer.wanted.spec, sizer.wanted.flags), dict[int, float]()
    for tp in reversed(place.degrees):
        # Fewer cores in a stage repeat less of the cache, but every stage delays every token.
        if 4 * tp >= max(fewest, default=0) and (needed := sizer.in_one_stage(tp)):
            stages = (needed.total if whole else needed.weights) / budget
            by_host = needed.weights * tp / (HOST_SHARE * (place.machine.host_gib << 30))
            fewest[tp] = max(max(stages, 2) / len(place.groups(tp)), by_host * whole)
    for hosts in range(1, most_hosts + 1):
        for tp in [each for each in fewest if fewest[each] <= hosts]:
            option = sizer.option(place, tp, hosts * len(place.groups(tp)), hosts)
            if not option.problem:
                yield option
            elif not option.lacks_memory:  # More stages would be refused too.
                del fewest[tp]
