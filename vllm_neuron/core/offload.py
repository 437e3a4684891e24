"""Decides when blocks are copied to and from the cache in host memory.

The scheduler says which blocks to save and to load. A copy has to wait until the device is idle,
which costs that step its overlap. So saves are put off until there are many, or until their blocks
are needed for something else. A block is saved only after a finite result has vouched for it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import islice

from vllm_neuron.core.block_contents import BlockContents
from vllm_neuron.core.recovery import FAULTS, Recovery
from vllm_neuron.core.sequence import Sequence, Work
from vllm_neuron.device.interface import BlockCopies, Device

# A step saves this many tokens' blocks at once, so that a long prompt does not stall the decodes.
_TOKENS_AT_ONCE = 1024

Pair = tuple[int, int]  # A block on the device, and one on the host.


@dataclass(frozen=True)
class Copied:
    """How many blocks a step copied, and how long that took."""

    saved: int = 0
    loaded: int = 0
    seconds: float = 0.0


class Offload:
    def __init__(
        self,
        device: Device,
        contents: BlockContents,
        recovery: Recovery,
        drain: Callable[[], None],
        path: str,
    ) -> None:
        """``drain`` finishes the steps in flight, and ``path`` names the host's memory."""
        self._device, self._contents, self._recovery = device, contents, recovery
        self._drain, self._path, self._host = drain, path, contents.host
        self._at_once = max(_TOKENS_AT_ONCE // contents.block_size, 1)

    def save_later(self, sequence: Sequence | None, pairs: Iterable[Pair]) -> None:
        """Notes that some of a sequence's blocks belong on the host, computed by now or not."""
        pairs = list(pairs)
        blocks = {block for block, _ in pairs}
        wanted = self._contents.wanted_in(sequence, blocks) if sequence else {}
        for block, host_block in pairs:
            held = self._contents.held_in(block)
            self._host.assign(host_block, wanted.get(block, held))
            if held is not None:
                self._host.offer(block, held)

    def copy(self, works: Collection[Work], loads: Collection[Pair], is_idle: bool) -> Copied:
        """Makes the copies that must or should come before these works are launched.

        If the engine ``is_idle``, no request waits for them, so all that are due are made.
        """
        if not (loads or self._host.sources):
            return Copied()
        urgent = {block for block, _ in loads}.union(*map(self._contents.scheduled_blocks, works))
        sources = self._sources()
        has_many = sum(map(self._contents.is_checked, sources)) >= self._at_once
        if not (loads or has_many or (sources and is_idle) or urgent & sources.keys()):
            return Copied()
        self._drain()
        ready = {
            contents: (block, self._host.missing[contents])
            for block, contents in self._sources().items()
            if self._contents.is_checked(block)
        }
        to_load = {host_block for _, host_block in loads}
        saves = dict(islice(ready.items(), None if is_idle else self._at_once))
        for contents, (block, host_block) in ready.items():
            if block in urgent or host_block in to_load:
                saves[contents] = block, host_block
        for block, _ in loads:
            self._contents.note_load(block, None)
        filled = {host_block for _, host_block in saves.values()}
        loads = [each for each in loads if each[1] in filled or each[1] in self._host.filled]
        return self._run(saves, loads) if saves or loads else Copied()

    def forget(self) -> None:
        """Has every block on the host computed again before it is used."""
        self._host.clear()

    def _sources(self) -> dict[int, int]:
        """Returns the device's blocks that hold what the host misses, with their hashes."""
        host = self._host
        host.sources = {
            block: contents
            for block, contents in host.sources.items()
            if contents in host.missing and self._contents.held_in(block) == contents
        }
        return host.sources

    def _run(self, saves: dict[int, Pair], loads: list[Pair]) -> Copied:
        """If the device is lost meanwhile, the blocks are computed again, like all that it held."""
        self._recovery.require_device()
        started = time.perf_counter()
        try:
            self._device.copy_blocks(BlockCopies(self._path, list(saves.values()), loads))
        except FAULTS as fault:
            self._recovery.recover(fault)
            return Copied()
        for contents in saves:
            self._host.mark_filled(contents)
        for block, host_block in loads:
            self._contents.note_load(block, self._host.filled[host_block])
        return Copied(len(saves), len(loads), time.perf_counter() - started)
