"""Starts Neuron's profiler in whichever process drives a Device's cores."""

from __future__ import annotations

from vllm_neuron.device.interface import Device
from vllm_neuron.machine import runtime_library


def profile(device: Device, folder: str | None) -> None:
    """None stops it. Only a Device that runs in other processes has a method for this."""
    getattr(device, "profile", runtime_library.profile)(folder)
