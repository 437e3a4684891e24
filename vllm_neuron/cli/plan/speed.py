"""Estimates how long a decode step takes, from the step times that AWS has published."""

from __future__ import annotations

import statistics

from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.machine.instances import CORE_BYTES_PER_SECOND, PUBLISHED_STEPS
from vllm_neuron.model.architecture import experts_per_token, shared_meta_model

_SLOPE, _FIXED_MS = statistics.linear_regression(*zip(*PUBLISHED_STEPS, strict=True))
_WORST_MISS = max(abs((_FIXED_MS + _SLOPE * floor) / ms - 1) for floor, ms in PUBLISHED_STEPS)
BASIS = (
    f"Speeds are estimates, not measurements. A decode step is taken as {_FIXED_MS:.1f} ms plus "
    f"{_SLOPE:.1f} times the time to read a core's weights and full cache at "
    f"{CORE_BYTES_PER_SECOND >> 30} GiB/s. That line fits {len(PUBLISHED_STEPS)} step times that "
    f"AWS published for dense models on 24 and 32 cores, and misses them by up to "
    f"{_WORST_MISS:.0%}. Prefills and the network between hosts are not counted."
)
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"


def floor_ms(size: float) -> float:
    """Returns the time that a core needs to read this many bytes."""
    return size / CORE_BYTES_PER_SECOND * 1e3


class Speed:
    """Estimates the time between two tokens of a sequence, while all slots are decoding."""

    def __init__(self, spec: Spec) -> None:
        model = shared_meta_model(spec.model)
        picked, count = experts_per_token(model.config), _first(model.config, _EXPERTS)
        self._picked = picked / count if picked and count else 1
        sizes = {name: each.numel() for name, each in model.named_parameters()}
        routed = sum(size for name, size in sizes.items() if ".experts." in name)
        self._routed = routed / sum(sizes.values())

    def token_ms(self, spec: Spec, footprint: Footprint) -> float:
        """A token passes through all stages in turn, in a step with a share of the sequences."""
        stages = len(spec.stages) or 1
        batch = -(-spec.slots // stages)
        # A step reads only the experts that its tokens pick. We assume that they all pick others.
        unread = self._routed * max(1 - batch * self._picked, 0)
        read = footprint.weights * (1 - unread) + footprint.cache * batch / spec.slots
        return stages * (_FIXED_MS + _SLOPE * floor_ms(read))


def _first(config: object, keys: tuple[str, ...]) -> int:
    values = (getattr(config, key, None) for key in keys)
    return next((each for each in values if isinstance(each, int)), 0)
