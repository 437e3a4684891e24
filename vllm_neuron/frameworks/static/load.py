"""Builds and loads a Hugging Face model as static graphs. CPU mode needs no Neuron package."""

from __future__ import annotations

from pathlib import Path

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import require_known
from vllm_neuron.frameworks.compiler.jobs import WORKER_COUNT
from vllm_neuron.frameworks.static.checks import equivalence
from vllm_neuron.frameworks.static.graph import builder, encoder, weights
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.runtime.devices import device_for
from vllm_neuron.frameworks.static.runtime.eager import Eager


def build(spec: GraphSpec, folder: Path, work: Path) -> None:
    from vllm_neuron.frameworks.static.runtime import compiled

    require_known(spec.overrides, [WORKER_COUNT], "override_neuron_config")
    equivalence.require(spec)
    compiled.build(spec, folder, work)


def load(spec: GraphSpec, folder: str | None) -> Device:
    require_known(spec.overrides, [WORKER_COUNT], "override_neuron_config")
    if folder is None:
        equivalence.require(spec)
        if spec.is_tower:
            module = encoder.filled(spec)
        else:
            module = builder.for_cpu(weights.fill(weights.empty_model(spec), spec), spec)
        return device_for(Eager(module), spec, Plan(1))
    from vllm_neuron.frameworks.static.runtime import compiled

    return compiled.load(spec, folder)
