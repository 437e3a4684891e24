"""What each core holds of one model, in bytes: its weights, its adapters and its cache."""

from __future__ import annotations

from abc import ABC, abstractmethod

from vllm_neuron.device.spec import Spec


class Holding(ABC):
    """It reads the model once, so that many lengths and counts can then be tried quickly.

    The methods take the part again, with whatever length, slots and paging are being tried.
    """

    weights: int
    per_token: int  # The keys and values of one position.

    def cache(self, part: Spec) -> int:
        if part.paging:  # Padding writes to one more block.
            return self.per_token * (part.paging.num_blocks + 1) * part.paging.block_size
        return self.per_token * self.slot_cache_positions(part)

    @abstractmethod
    def slot_cache_positions(self, part: Spec) -> int: ...

    def adapters(self, part: Spec) -> int:
        return 0

    def buffers(self, part: Spec) -> int:
        """The tensors that stay on a core between calls, beside the weights and the cache."""
        return 0

    @abstractmethod
    def first_release_estimate(self, spec: Spec) -> tuple[int, int]:
        """The weights on all cores, and one position on one core, as our first release counted.

        That count chose the sizes of the builds which it stored, so it must never change.
        """
