"""What the child process adds to a step, on the paced test bed."""

from __future__ import annotations

from benchmarks import bed, step_time
from tests.support import sdk

TARGETS = {"greedy": 1.05, "one penalised": 1.25, "all penalised": 1.25, "temperature 1": 1.25}


def main() -> None:
    in_child = bed.PACED | {"VLLM_NEURON_PYTHON": sdk.child_python()}
    with bed.wide_llama() as model:
        here, there = (
            bed.apart(each, step_time.ratios, model, step_time.BATCH)
            for each in (bed.PACED, in_child)
        )
    rows = [
        [name, a * bed.DEVICE_MS, b * bed.DEVICE_MS, b / a, TARGETS[name]]
        for name, a, b in zip(step_time.CASES, here, there, strict=True)
        if name in TARGETS
    ]
    bed.print_table(["Requests", "In process, ms", "In a child, ms", "Ratio", "Target"], rows)


if __name__ == "__main__":
    main()
