"""Holds the memory estimate against what a loaded model really keeps."""

from contextlib import nullcontext

from tests.support import sdk
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import STATIC, TNX


def counting(spec, in_child=False):
    """Counts what the stand-in loads within the block. Gives None where it loads nothing here."""
    if spec.cpu or in_child or sdk.IS_REAL:
        return nullcontext()
    if spec.framework == STATIC:
        import vllm_neuron.frameworks.static.runtime.nxd  # noqa: F401  It must be the first to import NxD.
    import core_memory

    return core_memory.counting(spec.framework == TNX)


def held_on_host(device):
    """The bytes of a device in CPU mode."""
    if parts := getattr(device, "_parts", None):
        return sum(map(held_on_host, parts.values()))
    if hasattr(device, "_tower"):
        return held_on_host(device.device) + held_on_host(device._tower)
    module = device.runtime.module
    tensors = *module.parameters(), *module.buffers()
    return sum(each.numel() * each.element_size() for each in tensors)


def estimate(spec):
    return Footprint.of(spec).total


def assert_estimate_covers(spec, by_rank):
    assert len(by_rank) == spec.tp and min(by_rank) > 0
    assert max(by_rank) <= estimate(spec), "The memory estimate is too low."
