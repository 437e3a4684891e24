"""How a Spec says that its key/value cache holds 8-bit floats.

The request stays among the overrides under a key of our own, which no library reads. Each framework
translates it only when it builds, so it survives a fallback from one library to the other, and a
framework that lacks the format sees it and objects.
"""

from __future__ import annotations

from vllm_neuron.device.spec import GraphSpec

KEY = "kv_cache_dtype"
# These are vLLM's names for the two formats.
E4M3, E5M2 = "fp8", "fp8_e5m2"
# E4M3 ends at 448 on a GPU. These chips read the codes above 240 as infinity or NaN.
LARGEST_E4M3 = 240.0
# Why a build by one of AWS's backends is refused if it has an 8-bit cache.
NOT_SATURATED = "its 8-bit cache is not known to limit keys and values to the format's range"


def asked(spec: GraphSpec) -> str | None:
    """Returns the format that ``--kv-cache-dtype`` asks for, or None for the model's dtype."""
    return spec.overrides.get(KEY)
