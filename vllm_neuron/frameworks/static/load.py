"""Builds and loads a Hugging Face model as static graphs. CPU mode needs no Neuron package."""

from __future__ import annotations

from pathlib import Path

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import require_known
from vllm_neuron.frameworks.compilers import WORKER_COUNT
from vllm_neuron.frameworks.static import assembly, equivalence, weights
from vllm_neuron.frameworks.static.sharding import Plan
from vllm_neuron.frameworks.static.towers import loading


def build(spec: Spec, folder: Path, work: Path) -> None:
    from vllm_neuron.frameworks.static import compiled

    require_known(spec.overrides, [WORKER_COUNT], "override_neuron_config")
    equivalence.require(spec)
    compiled.build(spec, folder, work)


def load(spec: Spec) -> Device:
    require_known(spec.overrides, [WORKER_COUNT], "override_neuron_config")
    if spec.cpu:
        equivalence.require(spec)
        if spec.is_tower:
            module = loading.filled(spec)
        else:
            module = assembly.for_cpu(weights.fill(weights.hollow(spec), spec), spec)
        return assembly.device(assembly.Eager(module), spec, Plan(1))
    from vllm_neuron.frameworks.static import compiled

    return compiled.load(spec)
