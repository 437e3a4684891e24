"""Tracks what each block of the cache in host memory really holds."""

from __future__ import annotations


class HostContents:
    """The scheduler takes a host block to be filled as soon as it has asked for that.

    But the device may not have computed the block yet, or may lose it first. The scheduler never
    asks twice, so such a block stays missing here until any sequence has computed its contents.
    Contents are known by the hashes of BlockContents.
    """

    def __init__(self) -> None:
        # The device's blocks that got the contents of a missing block, and may still have them.
        self.sources: dict[int, int] = {}
        self.missing: dict[int, int] = {}  # The host's block for each hash that has yet to come.
        self.filled: dict[int, int] = {}  # The hash of each block that is filled.
        self._assigned: dict[int, int] = {}  # The hash of each block, whether it is filled or not.

    def assign(self, host_block: int, contents: int | None) -> None:
        """Gives a block a new purpose, or none."""
        self.filled.pop(host_block, None)
        earlier = self._assigned.pop(host_block, None)
        if earlier is not None and self.missing.get(earlier) == host_block:
            del self.missing[earlier]
        if contents is not None:
            self._assigned[host_block], self.missing[contents] = contents, host_block

    def offer(self, block: int, contents: int) -> None:
        """Notes what one of the device's blocks now holds."""
        if contents in self.missing:
            self.sources[block] = contents

    def mark_filled(self, contents: int) -> None:
        self.filled[self.missing.pop(contents)] = contents

    def clear(self) -> None:
        self.missing |= {contents: block for block, contents in self.filled.items()}
        self.filled.clear()
