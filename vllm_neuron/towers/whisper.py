"""Whisper's encoder. The decoder attends to its vectors, which take no place in the prompt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.towers.base import Fields, GraphInputs, Inputs, Tower, waves

_FRAMES_A_VECTOR, _FRAMES_A_SECOND = 2, 100


class Whisper(Tower):
    """The model was trained on clips that are padded to 30 seconds, so there is one graph."""

    fields: ClassVar[Fields] = {"audio": ("input_features",)}
    kind = "audio"
    is_attended = True
    other_modules = ("decoder",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._shape = config.num_mel_bins, config.max_source_positions * _FRAMES_A_VECTOR

    def audio_tokens(self, frames: int) -> int:
        if frames > self._shape[1]:  # vLLM would drop the rest without a word.
            raise ValueError(
                f"Whisper hears {self._shape[1] / _FRAMES_A_SECOND:g} seconds at once, and this "
                f"clip has {frames / _FRAMES_A_SECOND:g}. Cut it up, or send it to "
                "/v1/audio/transcriptions, which does so."
            )
        return 0

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        return tuple(inputs["input_features"].shape) == self._shape

    def _shrink_decoder(self) -> None:
        self.config.update({"decoder_layers": 0, "vocab_size": 2, "pad_token_id": None})

    def buckets(self, max_len: int, most_patches: int) -> list[int]:
        return [1]

    def blank(self, bucket: int) -> GraphInputs:
        return {"features": torch.zeros(bucket, *self._shape)}

    def calls(
        self, model: Any, inputs: Inputs, buckets: Sequence[int]
    ) -> Iterator[tuple[GraphInputs, int]]:
        yield {"features": inputs["input_features"][None]}, 1

    def forward(self, model: Any, features: Tensor) -> Tensor:
        states: Tensor = model.encoder(features.to(model.dtype))[0]
        return states

    def attention_shape(self, bucket: int) -> tuple[int, int]:
        return bucket, self.config.max_source_positions

    @property
    def width_and_heads(self) -> tuple[int, int]:
        return self.config.d_model, self.config.encoder_attention_heads

    def samples(self, max_len: int) -> list[Inputs]:
        return [{"input_features": waves(1, *self._shape)[0]}]

    def random_call(self, bucket: int, chance: np.random.Generator) -> GraphInputs:
        features = chance.standard_normal((bucket, *self._shape), np.float32)
        return {"features": torch.tensor(features)}
