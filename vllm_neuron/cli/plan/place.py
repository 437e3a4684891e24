"""The instance that a plan is for, and those of its cores that the model may use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_neuron.machine import cores
from vllm_neuron.machine.instances import INSTANCES, Instance


@dataclass(frozen=True)
class Place:
    instance: str
    cores: Sequence[int]

    @classmethod
    def of(cls, instance: str, count_or_range: str | None = None) -> Place:
        if instance not in INSTANCES:
            known = ", ".join(INSTANCES)
            raise ValueError(f"--instance {instance} is unknown. Choose among {known}.")
        every = range(INSTANCES[instance].cores)
        first, dash, last = (count_or_range or str(len(every))).partition("-")
        if first.isdecimal() and (last.isdecimal() or not dash):
            chosen = range(int(first), int(last) + 1) if dash else range(int(first))
            if chosen and chosen[-1] in every:
                return cls(instance, chosen)
        raise ValueError(
            f"{instance} has {len(every)} cores. Give --cores a number of them, or a range within "
            f"{cores.spelt(every)}."
        )

    @property
    def machine(self) -> Instance:
        return INSTANCES[self.instance]

    @property
    def is_whole(self) -> bool:
        return len(self.cores) == self.machine.cores

    @property
    def is_torus(self) -> bool:
        return self.instance.startswith("trn1")

    @property
    def degrees(self) -> list[int]:
        return [each for each in self.machine.degrees if self.groups(each)]

    def groups(self, tp: int) -> list[range]:
        """Returns the cores of each worker that there is room for."""
        return cores.groups(self.cores, tp, self.is_torus)

    def __str__(self) -> str:
        if self.is_whole:
            return self.instance
        return f"core{'s' * (len(self.cores) > 1)} {cores.spelt(self.cores)} of {self.instance}"
