"""The sizes of AWS's Inf2 and Trn1 instances, taken from AWS's documentation."""

from __future__ import annotations

from typing import NamedTuple

from vllm_neuron.machine import hardware

_FAMILIES = {"inferentia2": "inf2", "trainium1": "trn1"}


class Instance(NamedTuple):
    cores: int
    cpus: int
    host_gib: int
    degrees: tuple[int, ...]  # The tensor-parallel degrees that its interconnect allows.


INSTANCES = {
    "inf2.xlarge": Instance(2, 4, 16, (1, 2)),
    "trn1.2xlarge": Instance(2, 8, 32, (1, 2)),
    "inf2.8xlarge": Instance(2, 32, 128, (1, 2)),
    "inf2.24xlarge": Instance(12, 96, 384, (1, 2, 4, 8, 12)),
    "inf2.48xlarge": Instance(24, 192, 768, (1, 2, 4, 8, 12, 24)),
    "trn1.32xlarge": Instance(32, 128, 512, (1, 2, 8, 32)),
    "trn1n.32xlarge": Instance(32, 128, 512, (1, 2, 8, 32)),
}


def like_this_machine() -> dict[str, Instance]:
    """Returns the instance types, if any, with this machine's kind of chip and number of cores."""
    family = _FAMILIES.get((hardware.chip_name() or "").lower())
    cores = hardware.instance_cores()
    related = [name for name in INSTANCES if family and name.startswith(family)]
    return {name: INSTANCES[name] for name in related if INSTANCES[name].cores == cores}
