"""What the static graphs would cost on an inf2.48xlarge, against the least that they could.

The cost model counts the graphs at the models' published sizes, so nothing is computed or timed. It
needs transformers 5: VLLM=0.35.0. Arguments select models by a part of their names.
"""

from __future__ import annotations

import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from benchmarks import harness
from benchmarks.device_limit import Limit, Step, agent_steps
from tests.support.published import CHECKPOINTS
from vllm_neuron.cli.plan import reading
from vllm_neuron.cli.plan.line import Line
from vllm_neuron.core.snapshots import answer_interval
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.cost.graphs import GraphCounter
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.cost.rates import MEASURED, NOMINAL, Rates, Work
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.memory.loaded_graphs import LOAD_LIMIT, MOST_INSTRUCTIONS
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.graph.attention.choice import COPIED_CACHE, DENSE_ATTENTION
from vllm_neuron.frameworks.static.graph.shapes import Graph, GraphShapes
from vllm_neuron.frameworks.static.memory import StaticEstimate
from vllm_neuron.settings import memory_budget, paging, sizing

CORES, SLOTS, LENGTH, LONGEST = 24, 32, 32768, 131072
_GIB = 2**30
MODELS = (
    "meta-llama/Llama-3.1-8B",
    "Qwen/Qwen3-32B-FP8",  # Its weights are held in bfloat16 too.
    "google/gemma-3-27b-it",
    "Qwen/Qwen3.5-27B",
    "openai/gpt-oss-20b",
    "openai/gpt-oss-120b",
    "Qwen/Qwen3-30B-A3B",
    "Qwen/Qwen3.5-35B-A3B",
    "deepseek-ai/DeepSeek-V2-Lite",
)
_pick = random.Random(0)
LOADS = {
    "32 x 1k": Step([1000] * 32),
    "32 mixed": Step([30000] + [int(_pick.lognormvariate(7.6, 0.8)) for _ in range(31)]),
    "1 x 1k": Step([1000]),
    "Prompt of 8k": Step(chunks=[(0, 8192)]),
    "200 on 30k": Step(chunks=[(30016, 30216)]),
}


def sized(name: str, length: int, slots: int, **changes: Any) -> Spec:
    """Returns the Spec that the engine would make for the model's text on static graphs."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CHECKPOINTS[name]))
        wanted = reading.read(Line(folder)).with_sizes(length, slots)
        flags = wanted.flags | {"override_neuron_config": {}}
        return sizing.sized(
            replace(wanted.spec, **{"tp": CORES} | changes), flags, [STATIC], True
        ).spec


def calls(model: CostModel, steps: Sequence[Step]) -> Counter[Work]:
    found = Counter[Work]()
    for step in steps:
        found.update(model.decode(step.lengths) if step.lengths else ())
        found.update(each for chunk in step.chunks for each in model.prefill(*chunk))
    return found


def ms(works: Counter[Work], rates: Rates) -> float:
    return sum(count * rates.ms(work) for work, count in works.items())


def times(spec: Spec, limit: Limit) -> Iterator[list[Any]]:
    """The limit for agents is that of the best of three budgets for a step."""
    assert spec.paging
    models = CostModel(spec), CostModel(spec.after(DENSE_ATTENTION, COPIED_CACHE))
    interval = answer_interval(spec) if spec.snapshots else 1
    loads = {
        name: (
            [step._replace(chunks=[(a // interval * interval, b) for a, b in step.chunks])],
            [[step]],
        )
        for name, step in LOADS.items()
    }
    schedules = [agent_steps(budget, False) for budget in (256, 512, 2048)]
    loads["Agents"] = agent_steps(spec.paging.chunk, True, interval), schedules
    for name, (steps, schedules) in loads.items():
        ours, plain = (calls(model, steps) for model in models)
        needed = [Counter(map(limit.work, each)) for each in schedules]
        row: list[Any] = [name]
        for rates in NOMINAL, MEASURED:
            least = min(ms(each, rates) for each in needed)
            row += [ms(ours, rates), ms(ours, rates) / least, ms(plain, rates) / least]
        yield [*row, ms(ours, MEASURED) / ms(plain, MEASURED)]


def capacity(name: str, limit: Limit, spec: Spec) -> list[Any]:
    """The engine is asked for as many sequences as the limit holds, which counts no graphs."""
    room = memory_budget.budget(spec, {}) * CORES - limit.weight_bytes
    most = room // limit.conversation_bytes(LENGTH)
    full = sized(name, LENGTH, most)
    held = int(min(paging.sequences_held(full), full.slots))
    graphs = (len(GraphShapes(each.target).graphs()) for each in (spec, full))
    return [held, most, held / most, Footprint.of(full).graphs / _GIB, max(graphs)]


def longest_graphs(spec: Spec) -> list[Any]:
    part = spec.target
    estimate, counter = StaticEstimate(part), GraphCounter(part)
    graphs = estimate.graphs(part)
    longest = {each[:3]: each for each in sorted(graphs)}.values()
    counted = [counter.count(Graph(*each)) for each in longest]
    return [
        len(graphs),
        max(each.largest_bytes for each in counted) / _GIB,
        max(estimate.scratchpad(each, part) for each in graphs) / _GIB,
        Footprint.of(spec).with_graphs / _GIB,
        max(each.instructions for each in counted) / 1e6,
        max(map(estimate.layers.instructions, graphs)) / 1e6,
    ]


def main() -> None:
    transformers.logging.set_verbosity_error()
    by_load, held, longest = [], [], []
    for name in (each for each in MODELS if any(part in each for part in sys.argv[1:] or [""])):
        spec, short = sized(name, LENGTH, SLOTS), name.partition("/")[2].removesuffix("-FP8")
        limit, form = Limit(spec.target), "divided" if spec.divides_cache else "copied"
        by_load += [[short, form, *row] for row in times(spec, limit)]
        held.append([short, *capacity(name, limit, spec)])
        longest.append([short, *longest_graphs(sized(name, LONGEST, SLOTS))])
    print("Times at 32k. The fallbacks are those to dense attention and to a copied cache.\n")
    columns = "ms", "over the limit", "with fallbacks"
    header = [f"{rates.name.title()} {each}" for rates in (NOMINAL, MEASURED) for each in columns]
    harness.print_table(["Model", "Cache", "Load", *header, "Measured over fallbacks"], by_load)
    header = ["Model", "Conversations of 32k", "Limit", "Share", "GiB of graphs", "Most graphs"]
    harness.print_table(header, held)
    print(
        f"At 128k. A core loads {LOAD_LIMIT / _GIB:.1f} GiB, and the compiler takes "
        f"{MOST_INSTRUCTIONS / 1e6:.0f} million instructions.\n"
    )
    header = ["Model", "Graphs", "Largest tensor GiB", "Scratchpad GiB", "GiB on a core"]
    harness.print_table([*header, "Million products", "Million instructions"], longest)


if __name__ == "__main__":
    main()
