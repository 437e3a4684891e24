"""The block of the start-up log that says what was chosen, and why."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from vllm_neuron.builds.failures import Fallback
from vllm_neuron.compat import versions
from vllm_neuron.device.interface import Capabilities
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.memory.footprint import gib
from vllm_neuron.settings import ignored_flags, media, paging, precision, reasons
from vllm_neuron.settings.checkpoint import architecture_name
from vllm_neuron.settings.fallbacks import choice_changed_by, in_force
from vllm_neuron.settings.resolve import user_args_of
from vllm_neuron.towers.patch_lists import PatchTower
from vllm_neuron.towers.registry import served_tower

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
        "model": architecture_name(spec.model),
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
        if spec.speculation:
            rows["drafts"] = f"{spec.speculation.method}, up to {spec.lookahead} in a step"
        if spec.takes_media:
            rows["media"] = _media(config, spec, capabilities)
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
    if capabilities:
        off = _switched_off(config, spec, capabilities, why.get("cache", ""))
        lines += [f"  off:       {feature} ({reason})" for feature, reason in off.items()]
    if ignored := config.additional_config.get(ignored_flags.KEY):
        lines.append(f"  ignored:   {', '.join(ignored)} (no effect here, and no answer changes)")
    return "\n".join(lines + [f"  fallback:  {step.gave_up}" for step in fallbacks])


def _switched_off(
    config: Any, spec: Spec, capabilities: Capabilities, why_this_cache: str
) -> dict[str, str]:
    """Returns why each feature is off that vLLM would have on by default beside a GPU."""
    off = {}
    if reason := media.why_none_in(config.model_config):
        off["media"] = f"because {reason}"
    if not spec.task.generates:
        return off
    user_args, scheduler = user_args_of(config), config.scheduler_config

    def why(flag: str, otherwise: str) -> str:
        return "as you set" if user_args.get(flag) is False else otherwise

    no_paging = "the default on vLLM 0.9.2" if spec.paging else why_this_cache
    if not config.cache_config.enable_prefix_caching:
        off["prefix caching"] = why("enable_prefix_caching", no_paging)
    elif capabilities.is_recurrent and not spec.snapshots:
        off["prefix caching"] = "because no snapshots of recurrent states are kept"
    if not scheduler.enable_chunked_prefill:
        off["chunked prefill"] = why("enable_chunked_prefill", no_paging)
    if versions.IS_V0:
        off["async scheduling"] = "because it needs vLLM 0.13 or later"
    elif spec.stages:
        off["async scheduling"] = "because a pipeline's stages overlap their steps in another way"
    elif not scheduler.async_scheduling:
        no_overlap = "because these drafts are made from the last step's tokens"
        off["async scheduling"] = why("async_scheduling", no_overlap)
    return off


def _media(config: Any, spec: Spec, capabilities: Capabilities) -> str:
    text = " and ".join(media.modalities_in(config.model_config))
    largest = capabilities.largest_tower_bucket
    if spec.cpu or not largest:
        return f"{text}, encoded on the host"
    tower = served_tower(spec)
    if isinstance(tower, PatchTower) and largest < min(tower.most_tokens, spec.max_len):
        return f"{text}; the host encodes an image or a frame of more than {largest} tokens"
    return f"{text}, encoded on the device"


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
    return text + f" and {gib(spec.offload_bytes)} more on the host" * bool(spec.offload_bytes)


def _sampler(spec: Spec, capabilities: Capabilities) -> tuple[str, str]:
    """Returns who samples, and why."""
    if spec.cpu:
        return "on the host", "since CPU mode has no device"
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
