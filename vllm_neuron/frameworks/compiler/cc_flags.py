"""Compiler flags that every framework applies in the same way."""

from __future__ import annotations

import os
import re

from vllm_neuron.device.spec import HIGH_INSTRUCTION_LIMIT, GraphSpec

# With these, foxl-ai/kiln compiled graphs on Trn1 that had failed with NCC_EBVF030
# (docs/neuron-notes.md at fc21e10). The compiler's own limit is 5 million instructions.
_HIGH_LIMIT = "-O2 --internal-max-instruction-limit=15000000"
LEVEL = re.compile(r"(?<!\S)(?:-O ?|--optlevel[= ])\d(?!\S)")


def with_instruction_limit(flags: str, spec: GraphSpec) -> str:
    """Returns ``flags`` with the higher limit and its optimisation level, if the part asks."""
    is_high = HIGH_INSTRUCTION_LIMIT in spec.fallbacks
    return f"{LEVEL.sub('', flags)} {_HIGH_LIMIT}" if is_high else flags


def allow_fp8_casts() -> None:
    """Sets the variables with which NxDI's own examples trace graphs that hold 8-bit floats."""
    os.environ["XLA_HANDLE_SPECIAL_SCALAR"] = os.environ["UNSAFE_FP8FNCAST"] = "1"
