"""Chooses the Device for a part."""

from __future__ import annotations

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.runtime.decoder import Runtime, StaticDevice
from vllm_neuron.frameworks.static.runtime.encoder import TowerDevice
from vllm_neuron.frameworks.static.runtime.pooler import PoolingDevice


def device_for(runtime: Runtime, spec: GraphSpec, plan: Plan) -> Device:
    """Returns the Device for the model's task, on top of ``runtime``."""
    if spec.is_tower:
        return TowerDevice(runtime, spec)
    if not spec.task.generates:
        return PoolingDevice(runtime, spec)
    return StaticDevice(runtime, spec, AdapterTable(spec, plan) if spec.lora else None)
