"""The sizes of AWS's Inf2 and Trn1 instances, taken from AWS's documentation."""

from __future__ import annotations

from typing import NamedTuple

from vllm_neuron.machine import hardware

CORE_BYTES_PER_SECOND = 410 << 30  # Two cores share a chip's 820 GiB/s.
# Decode steps of Llama and Mistral models that AWS measured with transformers-neuronx on SDK 2.18,
# on inf2.48xlarge and trn1.32xlarge. Each has the milliseconds that reading the weights and a full
# cache takes by our arithmetic, and then AWS's median milliseconds for a token.
PUBLISHED_STEPS = (
    (0.61, 5.86),
    (0.81, 6.42),
    (1.17, 10.45),
    (1.42, 6.86),
    (2.90, 12.11),
    (10.1, 24.48),
    (10.1, 28.38),
    (13.4, 32.47),
)
_FAMILIES = {"inferentia2": "inf2", "trainium1": "trn1"}


class Instance(NamedTuple):
    cores: int
    host_gib: int
    degrees: tuple[int, ...]  # The tensor-parallel degrees that its interconnect allows.


INSTANCES = {
    "inf2.xlarge": Instance(2, 16, (1, 2)),
    "trn1.2xlarge": Instance(2, 32, (1, 2)),
    "inf2.8xlarge": Instance(2, 128, (1, 2)),
    "inf2.24xlarge": Instance(12, 384, (1, 2, 4, 8, 12)),
    "inf2.48xlarge": Instance(24, 768, (1, 2, 4, 8, 12, 24)),
    "trn1.32xlarge": Instance(32, 512, (1, 2, 8, 32)),
    "trn1n.32xlarge": Instance(32, 512, (1, 2, 8, 32)),
}


def like_this_machine() -> dict[str, Instance]:
    """Returns the instance types, if any, with this machine's kind of chip and number of cores."""
    family = _FAMILIES.get((hardware.chip_name() or "").lower())
    cores = hardware.instance_cores()
    related = [name for name in INSTANCES if family and name.startswith(family)]
    return {name: INSTANCES[name] for name in related if INSTANCES[name].cores == cores}
