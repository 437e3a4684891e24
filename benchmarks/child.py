"""What the child process adds to a step, on the paced stand-in."""

from __future__ import annotations

import os
import statistics
from contextlib import ExitStack
from typing import Any

from benchmarks import harness
from benchmarks.step_time import BATCH, CASES
from tests.support import sdk

TARGETS = {"greedy": 1.05, "one penalised": 1.25, "all penalised": 1.25, "temperature 1": 1.25}
_TURNS, _STEPS = 5, 10


def compare(model: str, python: str) -> list[list[Any]]:
    """Both engines are open, and take turns, so that a busy spell of the machine hits both."""
    rows = []
    with ExitStack() as stack:
        engines = [stack.enter_context(harness.opened(model, max_num_seqs=BATCH))]
        os.environ["VLLM_NEURON_PYTHON"] = python
        engines.append(stack.enter_context(harness.opened(model, max_num_seqs=BATCH)))
        for name, target in TARGETS.items():
            first, rest, _ = CASES[name]
            batch = [first, *[rest] * (BATCH - 1)]
            turns = [
                [harness.step_ms(llm, batch, _STEPS) for llm in engines] for _ in range(_TURNS)
            ]
            here, there = (statistics.median(each) for each in zip(*turns, strict=True))
            rows.append([name, here, there, there / here, target])
    return rows


def main() -> None:
    with harness.wide_llama() as model:
        rows = harness.apart(harness.PACED, compare, model, sdk.child_python())
    harness.print_table(["Requests", "In process, ms", "In a child, ms", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
