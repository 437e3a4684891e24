"""Chooses a process's NeuronCores, through the two variables that the Neuron runtime reads."""

from __future__ import annotations

import os
from collections.abc import Sequence

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import hardware

VISIBLE = "NEURON_RT_VISIBLE_CORES"
COUNT = "NEURON_RT_NUM_CORES"
# This variable repeats the value that we gave COUNT, so that we do not later mistake that value for
# the user's.
_OUR_COUNT = "_VLLM_NEURON_NUM_CORES"

# One worker's cores: a range such as "4-7", or how many free ones the runtime is to choose.
Share = str | int


def parse(text: str) -> list[int]:
    """Parses a value of NEURON_RT_VISIBLE_CORES, such as ``3``, ``0-7`` or ``0,1,4-5``."""
    cores: list[int] = []
    for part in text.split(","):
        first, dash, last = (each.strip() for each in part.partition("-"))
        if not first.isdecimal() or (dash and not (last.isdecimal() and int(last) >= int(first))):
            raise UnsupportedError(f"{VISIBLE} is {text!r}. Give a core or a range, as in 4-7.")
        cores += range(int(first), int(last or first) + 1)
    if len(set(cores)) < len(cores):
        raise UnsupportedError(f"{VISIBLE} ({text}) names a core twice. Name each once.")
    return cores


def named() -> list[int]:
    """Returns the cores that the user or Ray has named, if any."""
    return parse(text) if (text := os.environ.get(VISIBLE)) else []


def available() -> int:
    """Returns how many cores may be used, or 0 on a machine with no chip and neither variable."""
    return len(named()) or _users_count() or hardware.installed_cores()


def _users_count() -> int:
    """Returns 0 if the user has set no limit, which is also what 0 means to the runtime."""
    text = os.environ.get(COUNT)
    if not text or text == os.environ.get(_OUR_COUNT):
        return 0
    if not text.isdecimal():
        raise UnsupportedError(f"{COUNT} is {text!r}. Give a number of cores.")
    return int(text)


def divide(size: int, workers: int) -> list[Share]:
    """Returns a share of ``size`` cores for each worker.

    Unless cores are named, the runtime chooses free ones. So two servers on a host do not collide,
    and it does not matter how a container numbers its cores.
    """
    if not (cores := named()):
        return [size] * workers
    is_torus = hardware.chip_name() == "Trainium1"
    shares: list[Share] = [*map(spelt, groups(cores, size, is_torus))]
    if len(shares) < workers:
        step = _alignment(size, is_torus)
        start = f", beginning at a multiple of {step}" * (step > 1)
        raise UnsupportedError(
            f"{VISIBLE} is {os.environ[VISIBLE]}, which has room for {len(shares)} of {workers} "
            f"workers, because each needs {size} consecutive cores{start}. Name a range such as "
            f"0-{size * workers - 1}. If Ray chose the cores, give all actors on a node the same "
            "number of them."
        )
    return shares[:workers]


def groups(cores: Sequence[int], size: int, is_torus: bool) -> list[range]:
    """Returns as many groups of ``size`` as can work together among these cores."""
    step, free, found = _alignment(size, is_torus), set(cores), []
    for first in cores:
        if first % step == 0 and free.issuperset(group := range(first, first + size)):
            free.difference_update(group)
            found.append(group)
    return found


def spelt(cores: Sequence[int]) -> str:
    """Writes a run of cores as a value of NEURON_RT_VISIBLE_CORES."""
    return f"{cores[0]}-{cores[-1]}" if len(cores) > 1 else str(cores[0])


def _alignment(size: int, is_torus: bool) -> int:
    """Returns the number that the first core of a group must be a multiple of.

    Inferentia2's chips form a ring, in which any neighbours can work together. Trainium1's form a
    torus, where AWS places a group of N cores at a multiple of N.
    """
    if size % hardware.CORES_PER_CHIP:
        return 1
    return size if is_torus else hardware.CORES_PER_CHIP


def take(share: Share) -> str:
    """Limits this process to a share, and describes it. Call it before the runtime starts."""
    if isinstance(share, str):
        os.environ[VISIBLE] = share
        os.environ.pop(COUNT, None)
        return f"NeuronCores {share}"
    os.environ[COUNT] = os.environ[_OUR_COUNT] = str(_in_whole_chips(share))
    return f"{share} of the free NeuronCores"


def settle(size: int) -> None:
    """Makes the named cores, if any, a set that the runtime accepts for one group of ``size``.

    The runtime wants one increasing run, and puts the group at its start. Ray lists an actor's
    cores in any order.
    """
    if cores := named():
        (share,) = divide(size, 1)
        first = parse(str(share))[0]
        if cores != list(range(first, first + len(cores))):
            take(share)


def reserve(size: int) -> None:
    """Has the runtime take only ``size`` cores instead of all, unless the user has chosen cores.

    The number is never lowered, because an earlier engine's child process may have to start again.
    """
    if not (named() or _users_count()):
        take(max(size, int(os.environ.get(COUNT) or 0)))


def _in_whole_chips(size: int) -> int:
    """The runtime reserves one core, or else whole chips."""
    return size + -size % hardware.CORES_PER_CHIP if size > 1 else size


def refuse_absent() -> None:
    """Refuses variables that ask for more cores than this machine has, if it has any.

    A container may number its cores from 0 or as its host does, so both are accepted.
    """
    if not (installed := hardware.installed_cores()):
        return
    cores, whole = named(), hardware.instance_cores()
    if cores and max(cores) >= whole:
        raise UnsupportedError(
            f"NeuronCore {max(cores)} does not exist. Keep {VISIBLE} within 0-{whole - 1}."
        )
    if available() > installed:
        raise UnsupportedError(
            f"{VISIBLE if cores else COUNT} asks for {available()} NeuronCores, and there are "
            f"{installed}. Ask for fewer, or give the container more chips."
        )
