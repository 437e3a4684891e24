"""Reads a graph's instructions from HLO, the text form in which the compiler receives it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.towers.registry import tower_of

# An instruction that returns a tuple is described by the tuple's first array.
_LINE = re.compile(
    r"\s*(?:ROOT )?(?P<name>%\S+) = \(*(?P<dtype>\w+)\[(?P<shape>[\d,]*)\].*? "
    r"(?P<operator>[a-z][\w-]*)\((?P<rest>.*)"
)


class Source(NamedTuple):
    """What one of a graph's parameters is."""

    role: str  # "input", "state", "weight" or "constant"
    name: str = ""
    value: float | None = None  # A constant's value, if it is a single number.


@dataclass(eq=False)
class Instruction:
    operator: str
    dtype: str
    shape: tuple[int, ...]
    operands: list[Instruction] = field(repr=False)
    text: str = field(repr=False)  # What follows the operator: its operands and attributes.
    source: Source | None  # Only a parameter has one.
    is_fixed: bool  # Whether it has the same value in every call, on every core.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return max(int(bits[0]) // 8, 1) if bits else 1

    def numbers(self, attribute: str) -> list[int]:
        """Returns an attribute such as ``slice_sizes={1,6}``."""
        listed = re.search(rf"\b{attribute}={{(.*?)}}", self.text)
        assert listed, f"{self.operator} has no {attribute}"
        return [int(each) for each in listed[1].split(",") if each]

    def origin(self, *through: str) -> Instruction:
        """Follows the first operand back, for as long as the operator is one of those."""
        return self.operands[0].origin(*through) if self.operator in through else self

    def __str__(self) -> str:
        return f"{self.operator} of {self.dtype}{list(self.shape)}"


@dataclass
class Lowered:
    """One graph, as torch-xla has lowered it."""

    spec: GraphSpec
    tag: str
    inputs: dict[str, Any]  # The example tensors that it was traced with.
    instructions: list[Instruction]
    weights: dict[str, tuple[tuple[int, ...], Any]]  # The shape and type of each that it reads.

    @property
    def kind(self) -> str:
        return self.tag.partition("_")[0]

    @property
    def tokens(self) -> int:
        if self.spec.is_tower:
            bucket = int(self.tag.partition("_")[2])
            return math.prod(tower_of(self.spec.model).attention_shape(bucket))
        # Every other graph has a second input with a value or two for each token.
        return int(list(self.inputs.values())[1].numel())

    def each(self, *operators: str) -> Iterator[Instruction]:
        return (each for each in self.instructions if each.operator in operators)


def parse(text: str, sources: Mapping[int, Source]) -> list[Instruction]:
    """Returns the entry computation's instructions. ``sources`` go by the parameters' numbers."""
    named: dict[str, Instruction] = {}
    for line in text[text.index("\nENTRY") :].splitlines()[2:]:
        if not (found := _LINE.match(line)):
            continue
        operator, rest = found["operator"], found["rest"]
        operands = [named[name] for name in re.findall(r"%[\w.-]+", rest) if name in named]
        source = sources[int(rest.partition(")")[0])] if operator == "parameter" else None
        is_fixed = source.role == "constant" if source else all(each.is_fixed for each in operands)
        shape = tuple(int(each) for each in found["shape"].split(",") if each)
        named[found["name"]] = Instruction(
            operator, found["dtype"], shape, operands, rest, source, is_fixed
        )
    return list(named.values())
