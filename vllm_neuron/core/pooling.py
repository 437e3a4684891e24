"""Runs the one step of some pooling requests, which keep nothing on the device."""

from __future__ import annotations

from vllm_neuron.core.recovery import FAULTS, Recovery, RequestError
from vllm_neuron.core.stats import TimedDevice
from vllm_neuron.device.interface import Device, Outputs, Row
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.sampling.types import Logits


def run(
    device: TimedDevice,
    recovery: Recovery,
    prompts: list[list[int]],
    second_texts: list[tuple[int, ...]] | None,
) -> list[Logits | RequestError]:
    pairs = zip(prompts, second_texts or [()] * len(prompts), strict=True)
    rows = [
        Row(slot, 0, prompt, Outputs.POOLED, second_text=second)
        for slot, (prompt, second) in enumerate(pairs)
    ]
    device.resume()
    embeddings, crashes = None, 0
    while embeddings is None:
        recovery.require_device()
        try:
            embeddings = _pooled(device, rows)
        except FAULTS as fault:
            crashes += isinstance(fault, DeviceLostError)
            if recovery.recover(fault):
                embeddings = [_pooled_alone(device, recovery, row, crashes) for row in rows]
    recovery.note_step()
    device.end_step()
    return embeddings


def _pooled(device: Device, rows: list[Row]) -> list[Logits | RequestError]:
    return [each.pooled.copy() for each in device.submit(rows)() if each.pooled is not None]


def _pooled_alone(
    device: Device, recovery: Recovery, row: Row, crashes: int
) -> Logits | RequestError:
    """After a fault the Rows run alone, so that only the cause fails."""
    try:
        return recovery.run_alone(lambda: _pooled(device, [row]), row.tokens, crashes)[0]
    except RequestError as error:
        return error
