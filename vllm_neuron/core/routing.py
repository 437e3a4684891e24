"""Decides who samples a request's tokens: one of the device's samplers, or the host."""

from __future__ import annotations

from vllm_neuron.core.options import Options
from vllm_neuron.core.sequence import SampledBy
from vllm_neuron.device.interface import Capabilities
from vllm_neuron.sampling.types import GREEDY, LibrarySampling


def route(
    options: Options, capabilities: Capabilities, mode: str, replica: int
) -> tuple[SampledBy, LibrarySampling]:
    """Also returns the settings for a library's sampler, which runs whether it is used or not."""
    top_k = 0 if mode == "host" else capabilities.max_top_k
    if replica and mode == "exact" and capabilities.returns_logits:
        # A library's sampler cannot be seeded, so every data-parallel replica would draw the
        # same random numbers. The replicas after the first use it only for greedy requests.
        top_k = min(top_k, 1)
    library_sampling = options.library_sampling(top_k, mode == "device")
    suits_fused = options.is_plain_greedy or (
        capabilities.fuses_exact_sampler
        and options.suits_exact_sampler
        and not (options.has_masks or options.masked_at_first or options.thinking)
        and options.prompt_logprobs is None
    )
    if capabilities.has_fused_speculation and suits_fused:
        sampled_by = SampledBy.FUSED_GRAPH
    elif capabilities.has_exact_sampler and mode != "host" and options.suits_exact_sampler:
        sampled_by = SampledBy.EXACT_SAMPLER
    else:
        sampled_by = SampledBy.LIBRARY_SAMPLER if library_sampling else SampledBy.HOST
    return sampled_by, library_sampling or GREEDY
