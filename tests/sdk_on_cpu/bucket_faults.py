"""Makes some of NxD's graphs slow or wrong, by the shapes of their inputs.

Each variable holds a regular expression, which is matched at the start of a text such as
"4x1 4x128 4x1 4 ...": the shapes of a call's inputs, in order.

- SDK_ON_CPU_SLOW_SHAPES: those graphs take three times as long as the others.
- SDK_ON_CPU_WRONG_SHAPES: their logits, or their other outputs, are finite but wrong.

``time.perf_counter`` then moves only while a graph runs, so times do not depend on the machine.
"""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from nxdi_on_cpu.runtime import Runtime
from nxdi_on_cpu.spmd import SPMDModel
from torch import Tensor

_CALL_SECONDS = 0.01


def install(patch: Callable[[Any, str, Any], None] = setattr) -> None:
    clock, calls = [0.0], Counter[str]()

    def with_faults(compute: Callable[..., Any]) -> Callable[..., Any]:
        def run(graphs: Any, ranked: Sequence[Sequence[Tensor]]) -> Any:
            shapes = "".join("x".join(map(str, each.shape)) + " " for each in ranked[0])
            calls[shapes] += 1
            clock[0] += _CALL_SECONDS * (3 if _is_named("SLOW", shapes) else 1)
            clock[0] += calls[shapes] == 1  # A first call takes a second longer.
            by_rank = compute(graphs, ranked)
            return list(map(_wrong, by_rank)) if _is_named("WRONG", shapes) else by_rank

        return run

    patch(time, "perf_counter", lambda: clock[0])
    for graphs in Runtime, SPMDModel:
        patch(graphs, "_run", with_faults(graphs._run))


def _is_named(fault: str, shapes: str) -> bool:
    pattern = os.environ.get(f"SDK_ON_CPU_{fault}_SHAPES")
    return bool(pattern and re.match(pattern, shapes))


def _wrong(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Moves each value of the first output that holds floats one place on."""
    first = next(each for each in outputs if each.is_floating_point())
    return [each.roll(1, -1) if each is first else each for each in outputs]
