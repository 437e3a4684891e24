"""Chooses among the layouts of one instance, and looks for a pipeline if those are too small."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_neuron.cli.plan.options import Option, Sizer
from vllm_neuron.compat import versions
from vllm_neuron.machine.instances import Instance
from vllm_neuron.settings import memory_budget
from vllm_neuron.settings.paging import HOST_SHARE

GOALS = "latency", "throughput"
MOST_HOSTS = 16
HAS_PIPELINES = versions.RELEASE >= (0, 16)
# AWS's published step times are about 6 ms however small the model is. So once ``floor_ms`` is
# below this value, more cores gain little.
_FAST_ENOUGH_MS = 3
# The published steps have at most 8 sequences, so we do not carry the estimate far beyond that.
_LARGER_BATCHES = 16, 32
# Once a pipeline fits at all, we try this many more hosts for one that fits well.
_SPARE_HOSTS = 2


@dataclass(frozen=True)
class Goal:
    """What to choose for. Without a ``name``, cores are added only while they gain much."""

    name: str | None = None
    max_token_ms: float | None = None
    requests_per_second: float | None = None
    output_tokens: int = 256

    def __post_init__(self) -> None:
        if self.name not in (None, *GOALS):
            raise ValueError(f"--goal {self.name} is unknown. Choose {' or '.join(GOALS)}.")

    def allows(self, option: Option) -> bool:
        return (option.token_ms or 0) <= (self.max_token_ms or math.inf)

    def cost(self, option: Option) -> float:
        if self.name == "throughput":
            return -(option.tokens_per_second or option.replicas)
        if self.name == "latency":
            return option.token_ms or option.floor_ms
        return max(option.floor_ms, _FAST_ENOUGH_MS)


def best(sizer: Sizer, machine: Instance, options: list[Option], goal: Goal) -> Option | None:
    """Returns the best of the options that fit. The goal decides only among the roomiest."""
    fitting = [each for each in options if not each.problem]
    if not fitting:
        return None
    if quick := list(filter(goal.allows, fitting)):
        fitting = quick
    else:
        goal = Goal("latency")
    fitting = _roomiest(fitting)
    if goal.name == "throughput":
        fitting = [_with_larger_batch(sizer, machine, each, goal) for each in fitting]
    return min(fitting, key=lambda each: (each.has_few_buckets, each.is_tight, goal.cost(each)))


def _roomiest(options: list[Option]) -> list[Option]:
    """Returns those that hold all the wanted sequences, or else the most of their tokens.

    A divided cache costs collectives, so it gives way to replicas that together hold as much.
    """
    most = max(each.cached_tokens for each in options)
    roomiest = [each for each in options if each.is_whole or each.cached_tokens == most]
    if not all(each.divides_cache for each in roomiest):
        return roomiest
    divided = max(roomiest, key=lambda each: each.conversations)
    replicated = [
        each
        for each in options
        if each.replicas > divided.replicas
        and each.max_model_len >= divided.max_model_len
        and each.conversations >= divided.conversations
    ]
    return _roomiest(replicated) if replicated else roomiest


def _with_larger_batch(sizer: Sizer, machine: Instance, option: Option, goal: Goal) -> Option:
    """A step reads the weights once for all its sequences, so more of them give more tokens."""
    if "max_num_seqs" in sizer.wanted.flags or not (option.is_whole and option.token_ms):
        return option
    hosts = option.hosts if option.layers_by_stage else 0
    for sequences in (each for each in _LARGER_BATCHES if each > option.max_num_seqs):
        larger = sizer.option(machine, option.tensor_parallel_size, hosts, sequences)
        if not larger.is_whole or larger.is_tight or not goal.allows(larger):
            break
        option = larger
    return option


def pipeline(sizer: Sizer, machine: Instance, goal: Goal, most_hosts: int) -> Option | None:
    """Returns a pipeline on the fewest hosts that hold the model well, or else that hold it.

    Well means with the wanted sizes, with room to spare on the cores, and without swap.
    """
    if not (HAS_PIPELINES and sizer.wanted.spec.task.generates):
        return None
    fallback: Option | None = None
    for option in _pipelines(sizer, machine, most_hosts, whole=True):
        if option.is_whole and not (option.is_tight or option.strains_host(machine)):
            return best(sizer, machine, [option], goal)
        fallback = fallback or (option if option.is_whole else None)
        if fallback and option.hosts >= fallback.hosts + _SPARE_HOSTS:
            break
    return fallback or next(_pipelines(sizer, machine, most_hosts, whole=False), None)


def _pipelines(sizer: Sizer, machine: Instance, most_hosts: int, whole: bool) -> Iterator[Option]:
    """Yields the pipelines that fit, those with fewer hosts and then with fewer stages first.

    Sizing one takes time for every stage. So we skip those that could not hold the weights, and
    with ``whole`` the full cache too, even if the layers divided evenly.
    """
    budget, fewest = memory_budget.budget(sizer.wanted.spec, {}), dict[int, float]()
    for tp in reversed(machine.degrees):
        # Fewer cores in a stage repeat less of the cache, but every stage delays every token.
        if 4 * tp >= max(fewest, default=0) and (needed := sizer.in_one_stage(tp)):
            stages = (needed.total if whole else needed.weights) / budget
            by_host = needed.weights * tp / (HOST_SHARE * (machine.host_gib << 30))
            fewest[tp] = max(max(stages, 2) / (machine.cores // tp), by_host * whole)
    for hosts in range(1, most_hosts + 1):
        for tp in [each for each in fewest if fewest[each] <= hosts]:
            option = sizer.option(machine, tp, hosts)
            if not option.problem:
                yield option
            elif not option.lacks_memory:  # More stages would be refused too.
                del fewest[tp]
