"""Runs the one step of a model that embeds or classifies its prompts."""

from __future__ import annotations

from vllm_neuron.core.recovery import FAULTS, Recovery, RequestError
from vllm_neuron.core.stats import TimedDevice
from vllm_neuron.device.interface import Row
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.sampling.types import Logits


def pooled(
    rows: list[Row], timed_device: TimedDevice, recovery: Recovery
) -> list[Logits | RequestError]:
    """Returns each Row's result. After a fault the Rows run alone, so that only the cause fails."""

    def run(batch: list[Row]) -> list[Logits | RequestError]:
        results = timed_device.submit(batch)()
        return [each.pooled.copy() for each in results if each.pooled is not None]

    def run_alone(row: Row) -> Logits | RequestError:
        try:
            return recovery.run_alone(lambda: run([row]), row.tokens, crashes)[0]
        except RequestError as error:
            return error

    timed_device.resume()
    embeddings, crashes = None, 0
    while embeddings is None:
        recovery.require_device()
        try:
            embeddings = run(rows)
        except FAULTS as fault:
            crashes += isinstance(fault, DeviceLostError)
            if recovery.recover(fault):
                embeddings = [run_alone(row) for row in rows]
    recovery.note_step()
    timed_device.end_step()
    return embeddings
