"""Decides what a part's graphs have beyond NxDI's own, and whether they return logits."""

from __future__ import annotations

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi.support import architecture_of


def has_additions(spec: GraphSpec) -> bool:
    """Whether this part's graphs have what graph_patches.py adds to NxDI's plain graphs.

    That is the exact sampler, and prefills that resume at any position of a paged cache. We do not
    add those to a user's own class.
    """
    may_add = architecture_of(spec) and not (spec.plain_graphs or spec.adopted)
    return bool(may_add and (spec.paging or _wants_exact_sampler(spec)))


def has_exact_sampler(spec: GraphSpec) -> bool:
    return has_additions(spec) and _wants_exact_sampler(spec)


def _wants_exact_sampler(spec: GraphSpec) -> bool:
    """Either of these overrides asks for NxDI's own sampler."""
    configures_library = spec.overrides.get("on_device_sampling_config")
    return spec.sampling != "host" and not configures_library and returns_logits(spec)


def returns_logits(spec: GraphSpec) -> bool:
    """Whether the graphs return all logits. Otherwise they return only the first."""
    return spec.sampling != "device" or bool(spec.overrides.get("output_logits", True))
