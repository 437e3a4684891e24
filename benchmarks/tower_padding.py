"""What padding costs the towers at their published sizes, on the cost model.

Nothing is computed or timed. It needs transformers 5: VLLM=0.35.0.
"""

from __future__ import annotations

import json
import tempfile
from itertools import pairwise
from pathlib import Path

import transformers

from benchmarks import harness
from tests.support.published import TOWERS
from vllm_neuron.device.spec import Part, Spec
from vllm_neuron.frameworks.cost.rates import MEASURED
from vllm_neuron.frameworks.cost.towers import TowerCounter
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.settings.checkpoint import read_checkpoint


def counter_of(name: str) -> TowerCounter:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TOWERS[name]))
        spec = Spec(STATIC, read_checkpoint(folder), "bfloat16", 32768, 1, takes_media=True)
    return TowerCounter(spec.parts()[Part.TOWER])


def most_wasted(counter: TowerCounter) -> float:
    """The largest share of a graph's time that an input of its own size would not have taken."""
    # A clip may reach only a little into its last window. Tiles and tokens come whole.
    step = counter.tower.kind != "audio"
    return max(
        1 - MEASURED.ms(counter.count(max(below + step, 1))) / MEASURED.ms(counter.count(bucket))
        for below, bucket in pairwise([0, *counter.buckets])
    )


def main() -> None:
    transformers.logging.set_verbosity_error()
    rows = []
    for name in TOWERS:
        counter = counter_of(name)
        ends = (MEASURED.ms(counter.count(counter.buckets[at])) for at in (0, -1))
        rows.append([name, len(counter.buckets), *ends, most_wasted(counter)])
    harness.print_table(["Tower", "Graphs", "Smallest ms", "Largest ms", "Most wasted"], rows)


if __name__ == "__main__":
    main()
