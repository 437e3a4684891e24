"""The `check` command, which tests whether a model lowers to static graphs.

The lowering runs in a subprocess, under the interpreter that has torch-xla.
"""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import replace
from typing import Any

from vllm_neuron.cli.output import Report
from vllm_neuron.device.spec import GraphSpec, Spec
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static import transformers_version
from vllm_neuron.machine import interpreter
from vllm_neuron.settings import pooling
from vllm_neuron.settings.checkpoint import read_checkpoint
from vllm_neuron.towers.registry import why_no_tower


def check(
    model: str, revision: str | None, trust: bool, embeds: bool, max_len: int, degree: int
) -> Report:
    checkpoint = read_checkpoint(model, revision, trust)
    checkpoint = replace(checkpoint, pooling="mean") if embeds else pooling.expected(checkpoint)
    max_len = pooling.longest(checkpoint, max_len)
    limits = "max_position_embeddings", "max_target_positions"
    max_len = min(max_len, *(checkpoint.config.get(each) or max_len for each in limits))
    has_tower = not (why_no_tower(checkpoint) or checkpoint.classifier)
    spec = Spec(STATIC, checkpoint, "bfloat16", max_len, slots=3, tp=degree, takes_media=has_tower)
    report, *others = lower(list(spec.parts().values()))
    for tower in others:
        for name in "graphs", "problems":
            report[name] = [*report.get(name, ()), *tower.get(name, ())]
    passed = (
        f"{model} lowers to {len(report.get('graphs', ()))} graphs, one for each bucket. They "
        "agree with PyTorch in every row, and break none of the rules for graphs. The Neuron "
        "compiler has not seen them."
    )
    return Report(report, report["problems"] or [passed], ok=not report["problems"])


def lower(specs: list[GraphSpec]) -> list[dict[str, Any]]:
    """Lowers each part in a subprocess, and returns one report for each."""
    python = interpreter.chosen() or sys.executable
    is_newer = any(map(transformers_version.wants_newer, specs))
    if "torch-xla" not in installed.current().versions:
        raise ValueError(
            f"{python} has no torch-xla. The Neuron SDK brings it; without one, install "
            "torch==2.9.0, torch-xla==2.9.0 and transformers in an environment of their own, "
            "and name its python in VLLM_NEURON_PYTHON."
        )
    done = subprocess.run(
        interpreter.command(python, "vllm_neuron.frameworks.static.checks.lowering.check"),
        env=interpreter.environment(python, is_newer),
        input=json.dumps([spec.to_dict() for spec in specs]),
        stdout=subprocess.PIPE,
        text=True,
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"lowered"')]
    if len(lines) != len(specs):
        raise RuntimeError(f"Lowering ended with status {done.returncode}. Its output is above.")
    return [json.loads(line)["lowered"] for line in lines]
