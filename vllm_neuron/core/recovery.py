"""Gets the device going again after a crash or a NaN, and finds the request that caused it.

A crash loses the whole cache. A NaN spreads through it, because attention multiplies the positions
that it masks by zero, and zero times NaN is NaN. So a result that is not finite is never delivered:
the blocks that may hold NaN are cleared, or else the whole cache is, and each request runs again
alone. A request fails only if it meets the fault alone, on a cache that is known to be sound.

With windows, a request often has too few blocks left to run again. vLLM then preempts it, and it
comes back to the fault's position many steps later. Its FaultRecord makes it run alone there.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from vllm_neuron.core.block_contents import BlockContents
from vllm_neuron.core.sequence import Sequence, Work
from vllm_neuron.device.interface import BlockCopies, Device, Outputs, Pending, Result, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.device.wrapper import DeviceWrapper
from vllm_neuron.errors import AdapterError, DeviceLostError

logger = logging.getLogger(__name__)

T = TypeVar("T")

# We give up on a device after _MOST_LOSSES crashes in a row. Crashes count as in a row unless the
# device runs _HEALTHY_STEPS steps between them.
_MOST_LOSSES, _HEALTHY_STEPS = 4, 8
_PROBE_TOKENS = range(3, 64)  # A test of the device after a crash uses one of these token ids.


class NotFiniteError(RuntimeError):
    """A call's output was not finite, so the cache may hold NaN too."""


class RequestError(ValueError):
    """The request met a fault while it ran alone. It fails, and the server goes on.

    A valid request should not do that, so the fault counts as the server's.
    """


FAULTS = DeviceLostError, NotFiniteError


class CheckedDevice(DeviceWrapper):
    """Wraps a Device, and raises one of FAULTS if a call fails or its output is not finite."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.is_clean = False  # Whether nothing has run since the cache was cleared.
        self.has_kept_blocks = False  # Whether only a part of it was cleared then.

    def submit(self, rows: list[Row]) -> Pending:
        self.is_clean = False
        pending = super().submit(rows)

        def collect() -> list[Result]:
            results = _call_device(pending)
            if not all(map(_is_finite, results)):
                raise NotFiniteError("The model's output is not finite.")
            return results

        return collect

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        super().clear_cache(blocks)
        self.is_clean, self.has_kept_blocks = True, blocks is not None

    def copy_blocks(self, copies: BlockCopies) -> None:
        self.is_clean &= not copies.loads
        super().copy_blocks(copies)

    def _forward(self, method: str, *arguments: Any) -> Any:
        return _call_device(lambda: getattr(self.device, method)(*arguments))


def _call_device(call: Callable[[], T]) -> T:
    """Makes a call of the device, and turns the exception of a failed graph into DeviceLostError.

    A device in this process raises such an exception instead of crashing, and may well work again.
    """
    try:
        return call()
    except (AdapterError, DeviceLostError):
        raise
    except Exception as error:  # AWS's libraries raise many types, and assert too.
        logger.exception("A call of the device failed.")
        raise DeviceLostError(f"A call of the device failed ({error!r}).") from error


def _is_finite(result: Result) -> bool:
    if result.pooled is not None:
        return bool(np.isfinite(result.pooled).all())
    if result.logits is None:
        return result.is_finite
    # A NaN in the cache reaches every logit, so it is enough to check each position's first. The
    # host's sampler notices a NaN in any other.
    return result.is_finite and not np.isnan(result.logits[:, 0]).any()


def _other_than(tokens: Collection[int]) -> int:
    return min(set(_PROBE_TOKENS).difference(tokens), default=_PROBE_TOKENS[0])


def _test_row(start: int, token: int, outputs: Outputs, tables: list[list[int]]) -> Row:
    return Row(0, start, [token], outputs, blocks=tables[0], other_blocks=tables[1:])


class Recovery:
    """Resets the device after a fault, and decides whether to retry, fail a request or give up."""

    def __init__(
        self,
        device: CheckedDevice,
        spec: Spec,
        forget: Callable[[bool], None],
        contents: BlockContents | None,
    ) -> None:
        """``forget`` is called after each fault, to drop all records of what the slots hold.

        Its argument is True after a crash, and False after an output that was not finite.
        """
        self._device, self._spec, self._forget = device, spec, forget
        self._contents = contents
        self._losses = self._steps_since_loss = 0
        self._given_up: RuntimeError | None = None

    @property
    def keeps_crashing(self) -> bool:
        """Whether the device has crashed several times in a row, so a request may be the cause."""
        return self._losses > 1

    def forgive_crashes(self) -> None:
        """Stops counting the crashes so far against the device, because their cause is gone."""
        self._losses = 0

    def note_step(self) -> None:
        self._steps_since_loss += 1

    def require_device(self) -> None:
        """Raises the same error again if we have given up on the device.

        This is needed because vLLM still collects a step after its launch has failed.
        """
        if self._given_up:
            raise self._given_up

    def recover(self, fault: RuntimeError) -> bool:
        """Makes the device ready for a replay. Returns whether requests should now run alone."""
        self._reset(fault)
        runs_alone = isinstance(fault, NotFiniteError) or self.keeps_crashing
        # Several requests may each crash the device twice, before any of them comes to run alone.
        is_last_chance = self._spec.frees_blocks and self._losses == _MOST_LOSSES - 1
        if is_last_chance and isinstance(fault, DeviceLostError) and self._works_without(()):
            self.forgive_crashes()
        self._give_up_if_hopeless(fault)
        return runs_alone

    def has_suspect(self, works: list[Work]) -> bool:
        """Whether one of them is where its request met faults. Those well past it are cleared."""
        found = False
        for work in works:
            if (faults := work.sequence.faults).count:
                if work.start >= faults.positions.stop + _HEALTHY_STEPS:
                    faults.count = 0
                found |= faults.is_suspect and work.end > faults.positions.start
        return found

    def run_alone(
        self,
        action: Callable[[], T],
        tokens: Collection[int],
        crashes: int = 0,
        sequence: Sequence | None = None,
    ) -> T:
        """Repeats one request's ``action`` until it works, or raises RequestError.

        ``tokens`` are the request's tokens, which a test of the device avoids. ``crashes`` counts
        how often the request's batch has already crashed. A request that generates text also gives
        its ``sequence``.
        """
        while True:
            self.require_device()
            was_clean, had_blocks = self._device.is_clean, self._device.has_kept_blocks
            try:
                return action()
            except NotFiniteError as fault:
                self._reset(fault)
                if was_clean:
                    is_to_blame = not had_blocks or self._has_sound_prefix(sequence)
                else:  # A suspect has met the fault before, and could not run again at once.
                    is_to_blame = bool(sequence and sequence.faults.is_suspect)
                if is_to_blame:
                    raise RequestError(
                        "The model's output for this request is not finite. Its prompt or its LoRA "
                        f"adapter overflows {self._spec.dtype}."
                    ) from None
            except DeviceLostError as fault:
                crashes += 1
                self._reset(fault)
                if crashes > 1 and self._works_without(tokens):
                    self.forgive_crashes()
                    raise RequestError(
                        f"This request crashes the device every time that it runs. {fault}"
                    ) from None
                self._give_up_if_hopeless(fault)

    def _works_without(self, tokens: Collection[int]) -> bool:
        """Whether the device survives a tiny request that has none of these ``tokens``.

        This tells a request that crashes the device from a device that crashes on anything.
        """
        token = _other_than(tokens)
        if not self._spec.task.generates:
            rows = [Row(0, 0, [token], Outputs.POOLED)]
        else:
            outputs = Outputs.LOGITS if self._device.capabilities.returns_logits else Outputs.TOKEN
            tables = [[0, 1]] * len(self._spec.cache_groups)
            rows = [_test_row(start, token, outputs, tables) for start in (0, 1)]
        try:
            for row in rows:
                self._device.submit([row])()
        except FAULTS as fault:
            self._reset(fault, keeps_blocks=False)
            return isinstance(fault, NotFiniteError)
        return True

    def _has_sound_prefix(self, sequence: Sequence | None) -> bool:
        """Whether another token has a finite result after the blocks that the sequence reuses.

        If not, there is a NaN where none should be, and the whole cache is cleared.
        """
        if not (sequence and self._contents and self._device.has_kept_blocks):
            return False
        token, tables = _other_than(sequence.tokens), self._contents.lend(sequence)
        if tables is None:
            return False
        # The prefill only readies the slot. Unlike a prefill, the decode computes nothing again.
        start = max((len(tables[0]) - 1) * self._spec.block_size, 1)
        try:
            self._device.submit(
                [_test_row(0, token, Outputs.LOGITS, [each[-1:] for each in tables])]
            )()
            self._device.submit([_test_row(start, token, Outputs.LOGITS, tables)])()
        except FAULTS as fault:
            self._reset(fault, keeps_blocks=False)
            return False
        return True

    def _reset(self, fault: RuntimeError, keeps_blocks: bool = True) -> None:
        """Counts the fault and clears the cache. It tries again if the device crashes meanwhile."""
        while True:
            is_lost = isinstance(fault, DeviceLostError)
            if is_lost:
                is_new_run = self._steps_since_loss >= _HEALTHY_STEPS
                self._losses, self._steps_since_loss = 1 if is_new_run else self._losses + 1, 0
                logger.warning("%s Restarting it, and replaying the running requests.", fault)
            blocks = self._forget_blocks(keeps_some=keeps_blocks and not is_lost)
            if not is_lost:
                if blocks is None and self._contents:  # The NaN may have come from the host.
                    self._contents.host.clear()
                part = "the cache" if blocks is None else f"{len(blocks)} of the cache's blocks"
                logger.warning("%s Clearing %s, and replaying the running requests.", fault, part)
            self._forget(is_lost)
            try:
                self._device.clear_cache(blocks)
                return
            except DeviceLostError as another:
                self._give_up_if_hopeless(fault := another)

    def _forget_blocks(self, keeps_some: bool) -> list[int] | None:
        """Returns the blocks that are to be cleared, or None for the whole cache."""
        if self._contents is None:
            return None
        if keeps_some and self._device.capabilities.clears_blocks:
            return self._contents.take_unchecked()
        self._contents.clear()
        return None

    def _give_up_if_hopeless(self, fault: RuntimeError) -> None:
        if self._losses >= _MOST_LOSSES:
            message = f"The device failed {self._losses} times in a row. {fault}"
            self._given_up = RuntimeError(message)
            raise self._given_up from fault
