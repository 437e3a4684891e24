"""Runs the one step of some pooling requests, which keep nothing on the device."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from vllm_neuron.core.encoder import Encoder
from vllm_neuron.core.media import Media
from vllm_neuron.core.recovery import FAULTS, Recovery, RequestError
from vllm_neuron.core.stats import TimedDevice
from vllm_neuron.device.interface import Device, Outputs, Row
from vllm_neuron.errors import DeviceLostError, MediaError
from vllm_neuron.sampling.types import Logits


class Prompt(NamedTuple):
    tokens: list[int]
    second_text: tuple[int, ...] = ()  # As in a Row.
    media: Media | None = None


def run(
    device: TimedDevice, recovery: Recovery, encoder: Encoder, prompts: list[Prompt]
) -> list[Logits | ValueError]:
    def alone(prompt: Prompt) -> Logits | ValueError:
        """After a fault the prompts run alone, so that only the cause fails."""
        try:
            action = partial(_pooled, device, encoder, [prompt])
            return recovery.run_alone(action, prompt.tokens, crashes)[0]
        except RequestError as error:
            return error

    device.resume()
    embeddings, crashes = None, 0
    while embeddings is None:
        recovery.require_device()
        try:
            embeddings = _pooled(device, encoder, prompts)
        except FAULTS as fault:
            crashes += isinstance(fault, DeviceLostError)
            if recovery.recover(fault):
                embeddings = list(map(alone, prompts))
    recovery.note_step()
    device.end_step()
    return embeddings


def _pooled(device: Device, encoder: Encoder, prompts: list[Prompt]) -> list[Logits | ValueError]:
    rows, outputs = [], dict[int, Logits | ValueError]()
    for slot, (tokens, second_text, media) in enumerate(prompts):
        try:
            embedded = media.embedded(0, len(tokens), encoder) if media else None
        except MediaError as error:
            outputs[slot] = error
            continue
        rows.append(
            Row(slot, 0, tokens, Outputs.POOLED, second_text=second_text, embedded=embedded)
        )
    for row, result in zip(rows, device.submit(rows)() if rows else (), strict=True):
        assert result.pooled is not None
        outputs[row.slot] = result.pooled.copy()
    return [outputs[slot] for slot in range(len(prompts))]
