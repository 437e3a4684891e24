"""Step time over device time for each kind of request, on the paced stand-in.

On vLLM 0.9.2 the in-tree backend runs beside ours. With an argument, plots to that file.
"""

from __future__ import annotations

import sys
from typing import Any

from benchmarks import harness
from benchmarks.harness import GREEDY, PENALISED
from tests.support import sdk

BATCH = 32
# By name: the first request, the others, and the target.
CASES: dict[str, tuple[dict[str, Any], dict[str, Any], float]] = {
    "greedy": (GREEDY, GREEDY, 1.05),
    "top_k 50": (*[{"temperature": 0.8, "top_k": 50}] * 2, 1.05),
    "one penalised": (PENALISED, GREEDY, 2.0),
    "all penalised": (PENALISED, PENALISED, 3.3),
    "temperature 1": (*[{"temperature": 1.0}] * 2, 4.0),
}


def ratios(model: str, batch: int, steps: int = 40, **arguments: Any) -> list[float]:
    with harness.opened(model, max_num_seqs=batch, **arguments) as llm:
        return [
            harness.step_ms(llm, [first, *[rest] * (batch - 1)], steps) / harness.DEVICE_MS
            for first, rest, _ in CASES.values()
        ]


def in_tree(model: str) -> dict[str, list[float]]:
    """With its device sampler it ignores penalties, so only its first two figures compare."""
    variables = harness.PACED | {"VLLM_PLUGINS": "", "VLLM_USE_V1": "0"}
    on_host = {"override_neuron_config": {"on_device_sampling_config": None}}
    host_variables = variables | {"NEURON_ON_DEVICE_SAMPLING_DISABLED": "1"}
    return {
        "in-tree, device sampling": harness.apart(variables, ratios, model, BATCH),
        "in-tree, host sampling": harness.apart(host_variables, ratios, model, BATCH, 2, **on_host),
    }


def plot(measured: list[float], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(
        axes.barh(list(CASES), measured, label="measured"), fmt="%.2f", label_type="center"
    )
    targets = [target for *_, target in CASES.values()]
    axes.scatter(targets, list(CASES), marker="|", s=300, color="black", label="target")
    axes.set_xlabel(f"Step time over device time (simulated device, batch {BATCH})")
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(file)


def main(plot_file: str | None = None) -> None:
    with harness.wide_llama() as model:
        columns = {f"batch {BATCH}": harness.apart(harness.PACED, ratios, model, BATCH)}
        if sdk.IS_V0:
            columns |= in_tree(model)
        else:
            columns |= {
                f"batch {n}": harness.apart(harness.PACED, ratios, model, n, 10) for n in (1, 128)
            }
    targets = [target for *_, target in CASES.values()]
    rows = list(zip(CASES, targets, *columns.values(), strict=True))
    harness.print_table(["Requests", f"Target at batch {BATCH}", *columns], rows)
    if plot_file:
        plot(columns[f"batch {BATCH}"], plot_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
