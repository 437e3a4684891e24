"""What each core holds of one model, in bytes: its weights, its adapters and its cache."""

from __future__ import annotations

from abc import ABC, abstractmethod

from vllm_neuron.device.spec import Spec


class Holding(ABC):
    """An estimate of the bytes that one model takes on each core.

    It reads the model once, so that many sizes can then be tried quickly. The methods take the
    part's Spec again, with whatever length, number of slots and paging are being tried.
    """

    weights: int
    per_token: int  # The bytes of one position's keys and values.

    def cache(self, part: Spec) -> int:
        if part.paging:  # There is one extra block, to which padding is written.
            return self.per_token * (part.paging.num_blocks + 1) * part.paging.block_size
        return self.per_token * self.slot_cache_positions(part)

    @abstractmethod
    def slot_cache_positions(self, part: Spec) -> int:
        """Returns how many positions a core holds if the part has a slot cache."""

    def adapters(self, part: Spec) -> int:
        return 0

    def buffers(self, part: Spec) -> int:
        """Returns the bytes of the other tensors that stay on a core between calls."""
        return 0


def sampler_state_bytes(part: Spec, width: int) -> int:
    """Returns the bytes of the exact sampler's state, on a core that has ``width`` tokens."""
    return (part.slots + 1) * (width + 1) * 4
