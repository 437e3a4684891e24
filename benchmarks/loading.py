"""Peak host memory while torch-neuronx loads a build's weights, over the checkpoint's size."""

from __future__ import annotations

import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks import harness
from vllm_neuron.builds.opening import Opener, Places
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.table import STATIC
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights import weight_files
from vllm_neuron.settings.checkpoint import download, read_config

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def build(spec: Spec, cache: Path) -> None:
    with closing(Opener(Places(cache))) as opener:
        opener.build(spec)


def growth(spec: Spec, cache: Path) -> int:
    from vllm_neuron.frameworks.static import compiled  # noqa: F401  Imports are not weights.
    from vllm_neuron.model.architecture import skeleton

    skeleton(spec.model)
    before = harness.peak_bytes()
    with closing(Opener(Places(cache, may_compile=False))) as opener:
        device = opener.open(spec)
        # The real runtime reads every weight to copy it, and the stand-in only keeps it.
        for shard in device.runtime._graphs.weights:
            for tensor in shard.values():
                tensor.flatten()[::512].sum()
    return harness.peak_bytes() - before


def main() -> None:
    model = download(Checkpoint(MODEL, read_config(MODEL)))
    size = sum(file.stat().st_size for file in weight_files(model.path))
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for tp in 1, 2:
            spec = Spec(STATIC, model, "bfloat16", max_len=16, slots=1, tp=tp)
            harness.apart({}, build, spec, Path(cache))
            peak = harness.apart({}, growth, spec, Path(cache))
            rows.append([tp, peak / 2**20, size / 2**20, peak / size])
    harness.print_table(["Cores", "Peak MiB", "Checkpoint MiB", "Ratio"], rows)


if __name__ == "__main__":
    main()
