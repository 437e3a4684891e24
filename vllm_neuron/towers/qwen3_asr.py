"""Qwen3-ASR, whose encoder's vectors take the place of tokens, as an image's do.

It convolves each chunk of a spectrogram alone, and attends within windows of a few chunks. So a
clip of any length runs in calls of a few windows, which its buckets count.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vllm_neuron.device.buckets import fit
from vllm_neuron.towers.attention import attended, by_head
from vllm_neuron.towers.base import Fields, GraphInputs, Inputs, Tower, waves

_FEATURES = "input_audio_features"  # vLLM's name. It has cut the processor's padding off.
_BUCKETS = [1, 3]
_STRIDE = 8  # Three convolutions each halve a chunk's frames.
# Qwen's first checkpoints have these names.
_RENAMED = {
    "thinker.audio_tower.proj1.": "multi_modal_projector.linear_1.",
    "thinker.audio_tower.proj2.": "multi_modal_projector.linear_2.",
    "thinker.": "",
}


class Qwen3ASR(Tower):
    fields: ClassVar[Fields] = {"audio": (_FEATURES,)}
    kind = "audio"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._tower = tower = config.audio_config
        self._chunk = 2 * tower.n_window
        self._window = tower.n_window_infer // self._chunk * self._chunk  # In frames.
        self._window_tokens = self.audio_tokens(self._window)

    def audio_tokens(self, frames: int) -> int:
        chunks, rest = divmod(frames, self._chunk)
        return int(chunks * -(-self._chunk // _STRIDE) + -(-rest // _STRIDE))

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        bins, frames = inputs[_FEATURES].shape
        return (bins, self.audio_tokens(frames)) == (self._tower.num_mel_bins, tokens)

    def own_name(self, stored: str) -> str:
        old = next(filter(stored.startswith, _RENAMED), "")
        return _RENAMED.get(old, "") + stored.removeprefix(old)

    def buckets(self, max_len: int, most_patches: int) -> list[int]:
        return _BUCKETS

    def blank(self, bucket: int) -> GraphInputs:
        return {
            "features": torch.zeros(self._tower.num_mel_bins, bucket * self._window),
            "windows": torch.full((bucket * self._window_tokens,), -1.0),  # Each token's, or -1.
        }

    def calls(
        self, model: Any, inputs: Inputs, buckets: Sequence[int]
    ) -> Iterator[tuple[GraphInputs, int]]:
        for features in inputs[_FEATURES].split(_BUCKETS[-1] * self._window, 1):
            frames = features.shape[1]
            count, tokens = -(-frames // self._window), self.audio_tokens(frames)
            call = self.blank(fit(buckets, count) if buckets else count)
            call["features"][:, :frames] = features
            call["windows"][:tokens] = torch.arange(tokens) // self._window_tokens
            yield call, tokens

    def forward(self, model: Any, features: Tensor, windows: Tensor) -> Tensor:
        tower, heads = model.audio_tower, self._tower.encoder_attention_heads
        chunks = features.unflatten(1, (-1, 1, self._chunk)).permute(1, 2, 0, 3)
        states = chunks.to(tower.conv2d1.weight.dtype)
        for convolution in tower.conv2d1, tower.conv2d2, tower.conv2d3:
            states = functional.gelu(convolution(states))
        states = tower.conv_out(states.permute(0, 3, 1, 2).flatten(2))
        places = tower.positional_embedding(states.shape[1])
        states = (states + places.to(states.dtype)).flatten(0, 1)
        for layer in tower.layers:
            own, normed = layer.self_attn, layer.self_attn_layer_norm(states)
            query, key, value = (
                by_head(each(normed), heads) for each in (own.q_proj, own.k_proj, own.v_proj)
            )
            states = states + own.out_proj(attended(query, key, value, windows))
            normed = layer.final_layer_norm(states)
            states = states + layer.fc2(layer.activation_fn(layer.fc1(normed)))
        vectors: Tensor = model.multi_modal_projector(tower.ln_post(states))
        return vectors

    def attention_shape(self, bucket: int) -> tuple[int, int]:
        return 1, bucket * self._window_tokens

    @property
    def width_and_heads(self) -> tuple[int, int]:
        return self._tower.d_model, self._tower.encoder_attention_heads

    def samples(self, max_len: int) -> list[Inputs]:
        window = waves(1, self._tower.num_mel_bins, self._window)[0]
        return [{_FEATURES: window}, {_FEATURES: np.concatenate([-window, window], 1)}]

    def random_call(self, bucket: int, chance: np.random.Generator) -> GraphInputs:
        shape = self._tower.num_mel_bins, bucket * self._window - self._chunk // 2
        features = torch.tensor(chance.standard_normal(shape, np.float32))
        return next(self.calls(None, {_FEATURES: features}, [bucket]))[0]
