"""The block of the start-up log that says what was chosen, and why."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from vllm_neuron.builds.failures import Fallback
from vllm_neuron.device.interface import Capabilities
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.memory.footprint import gib
from vllm_neuron.settings import paging, precision, reasons
from vllm_neuron.settings.fallbacks import choice_changed_by, in_force

_SOURCES = {
    "compiled": "compiled now",
    "local": "reused from the compile cache",
    "shared": "reused from the shared cache",
}


def describe(
    config: Any,
    spec: Spec,
    capabilities: Capabilities | None,
    fallbacks: list[Fallback],
    sources: Mapping[str, int],
) -> str:
    """Returns a line for each choice. ``sources`` counts the builds by where they came from.

    A pipeline's earlier stages have no ``capabilities``, and leave the rest to the last stage.
    """
    rows = {
        "framework": f"{spec.framework}, with {precision.weight_type(spec)} weights",
        "cores": _cores(spec),
    }
    why = dict(config.additional_config.get(reasons.KEY, {}))
    if spec.cpu:
        why["cores"] = "since CPU mode runs on the host"
    if capabilities:
        rows["cache"] = _cache(config, spec, capabilities)
        rows["length"] = f"{spec.max_len} tokens"
        rows["sequences"] = f"{spec.slots} at once"
        rows["sampler"], why["sampler"] = _sampler(spec, capabilities)
    if not spec.task.generates:
        del rows["cache"], rows["sampler"]
    rows["graphs"] = _graphs(spec, sources)
    fallbacks = in_force(fallbacks, spec)
    for step in fallbacks:
        why[choice_changed_by(step.step, spec)] = "after a fallback"
    if fallbacks and spec.divides_cache and not paging.is_divided(spec):
        why["cache"] = "after a fallback"
    lines = [
        f"  {name + ':':<11}{text}" + (f" ({why[name]})" if why.get(name) else "")
        for name, text in rows.items()
    ]
    return "\n".join(lines + [f"  fallback:  {step.gave_up}" for step in fallbacks])


def _cores(spec: Spec) -> str:
    text = "none" if spec.cpu else f"{spec.tp}"
    if not spec.cpu and (visible := os.environ.get("NEURON_RT_VISIBLE_CORES")):
        text += f" of those numbered {visible}"
    if spec.stage is not None:
        layers = spec.stage_layers
        text += f", for stage {spec.stage} with layers {layers[0]} to {layers[-1]}"
    return text


def _cache(config: Any, spec: Spec, capabilities: Capabilities) -> str:
    if spec.paging:
        text = f"paged, {spec.num_blocks} blocks of {spec.block_size} tokens"
        text += " divided among cores" * paging.is_divided(spec)
        text += f", {int(paging.sequences_held(spec))} x the length"
    else:
        text = "a fixed slot for each sequence"
    text += f", {gib(capabilities.cache_bytes)}" + " in 8 bits" * capabilities.has_8_bit_cache
    text += ", with prefix caching" * bool(config.cache_config.enable_prefix_caching)
    if config.cache_config.enable_prefix_caching and capabilities.is_recurrent:
        text += f" and {spec.snapshots} snapshots of recurrent states"
        text += ", so no prefix is reused" * (not spec.snapshots)
    return text + f" and {gib(spec.offload_bytes)} more on the host" * bool(spec.offload_bytes)


def _sampler(spec: Spec, capabilities: Capabilities) -> tuple[str, str]:
    """Returns who samples, and why."""
    if spec.sampling == "host":
        return "on the host", "as you set"
    if capabilities.has_exact_sampler:
        return "on the device, exact", "the host takes only requests that it cannot serve"
    if not capabilities.max_top_k:
        return "on the host", "these graphs have no sampler"
    top_k = capabilities.max_top_k
    text = "on the device, " + (f"for a top_k up to {top_k}" if top_k > 1 else "greedy only")
    if not capabilities.returns_logits:
        return text, "these graphs return no logits for the host"
    if spec.sampling == "device":
        return text, "as you set; it may approximate a request's settings"
    return text, "these graphs have no exact sampler, so the host takes the other requests"


def _graphs(spec: Spec, sources: Mapping[str, int]) -> str:
    if spec.cpu:
        return "not compiled, since CPU mode runs them as they are"
    counts = [
        f"{count} build{'s' * (count > 1)} {_SOURCES.get(source, source)}"
        for source, count in sources.items()
    ]
    return ", ".join(counts) or "reused from NEURON_COMPILED_ARTIFACTS"
