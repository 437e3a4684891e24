"""Says which of a sequence's blocks vLLM keeps, in the cache groups that have a window."""

from __future__ import annotations

from vllm_neuron.device.spec import Spec
from vllm_neuron.model.locality import Locality
from vllm_neuron.towers.registry import served_tower


def kept_localities(spec: Spec) -> tuple[Locality, ...]:
    """Returns what vLLM is told that each cache group attends to.

    A sliding window is declared a little longer than it is. A Row can then go back to the start of
    its block, or of an image whose tokens see each other, and still find its whole window.
    """
    groups = spec.paging.groups if spec.paging else (Locality(),)
    if not any(each.window for each in groups):
        return groups
    slack = spec.block_size + served_tower(spec).bidirectional_tokens
    return tuple(Locality(window=each.window + slack) if each.window else each for each in groups)
