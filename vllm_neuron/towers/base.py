"""What the rest of the package may ask of a tower."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray
from torch import Tensor

Fields = Mapping[str, tuple[str, ...]]
# The arrays that the model's processor made of one image, video or clip of audio, by field.
Inputs = Mapping[str, Any]
GraphInputs = dict[str, Tensor]  # By the names that ``Tower.forward`` gives them.
Settings = Mapping[str, Any]  # Those of a processor.
Size = tuple[int, int]  # The height and the width, in pixels.
Positions = NDArray[np.intp]
_WAVES = 6


class Cost(NamedTuple):
    tokens: int  # Those that stand for the image's vectors, without any marks around them.
    pixels: int  # At the processor's largest step.


class Tower:
    """A family's adapter. It holds no weights, so every process can make one from the config.

    ``config`` is the whole model's. A ``model`` below is what ``make_model`` returns. This class
    itself stands for no tower: it takes no media, and vectors are like text.
    """

    # For each modality that it takes, the processor's fields that it reads. The first is required.
    fields: ClassVar[Fields] = {}
    kind = "vision"  # The word for its graphs, in their tags and in the metrics.
    # The submodules of Hugging Face's base model that are not the tower's.
    other_modules: tuple[str, ...] = ("language_model",)
    fewest_tokens = 1  # No image takes fewer.
    # If the tokens of an image attend to each other in both directions, the most that there are.
    bidirectional_tokens = 0
    # After each of this many first layers, the decoder adds further vectors from the tower.
    deep_layers = 0
    has_rotary_axes = False  # Whether the decoder's RoPE gives a token a time, a row and a column.
    is_attended = False  # Whether the decoder reads the vectors by cross-attention.
    placeholder_id = 0  # The token that the decoder is given where it takes a vector.
    size_advice = "Leave the sizes to the model's processor."  # For inputs that it cannot take.

    def __init__(self, config: Any = None) -> None:
        self.config = config

    @classmethod
    def why_unsupported(cls, config: Mapping[str, Any]) -> str | None:
        """Says why this config.json describes a member of the family that we cannot run."""
        return None

    @classmethod
    def config_changes(cls, given: Settings) -> dict[str, Any]:
        """Returns changes to config.json that make the graphs suit a server's processor."""
        return {}

    # What becomes of a request.

    def costs(self, own: Settings, given: Settings, sizes: Sequence[Size]) -> list[Cost]:
        """Works out what the processor will make of each image of a prompt, from its size alone.

        ``own`` holds the processor's settings, and ``given`` is ``mm_processor_kwargs``. vLLM and
        transformers have such counters too, but several of them ignore ``given``, and none says how
        many pixels are made on the way.
        """
        return [self._cost(self._settings(own, given), *size) for size in sizes]

    def _settings(self, own: Settings, given: Settings, scope: str = "images_kwargs") -> Settings:
        layers = own, given, given.get(scope) or {}
        return {name: value for each in layers for name, value in each.items() if value is not None}

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        raise NotImplementedError

    def video_tokens(
        self, processor: Any, given: Settings, frames: int, size: Size, metadata: Settings
    ) -> int:
        """Returns what a video ``processor`` will make of frames that are yet to be decoded."""
        raise NotImplementedError

    def audio_tokens(self, frames: int) -> int:
        """Returns the prompt's tokens for a spectrogram, or raises ValueError if it is too long."""
        raise NotImplementedError

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        """Whether the tower can take what a processor made, for that many tokens of a prompt."""
        raise NotImplementedError

    def bidirectional_runs(self, positions: Positions) -> Sequence[Positions]:
        """Divides an image's positions into those that attend to each other."""
        return [positions] if self.bidirectional_tokens else []

    def is_bidirectional(self, is_sliding: bool) -> bool:
        """Whether they do so in the decoder's layers with a window, or in those without."""
        return bool(self.bidirectional_tokens)

    def rotary_axes(self, frequencies: int) -> list[int]:
        """Returns the axis of each of RoPE's frequencies, if it ``has_rotary_axes``."""
        raise NotImplementedError

    def rotary_runs(self, inputs: Inputs) -> Sequence[Positions]:
        """Returns [tokens, 3] for each run of tokens with no text in it, counted from its first."""
        return []

    # Its graphs. There is one for each bucket, whose unit is up to the family.

    def make_model(self, **options: Any) -> Any:
        """Returns Hugging Face's base model, with only the tower's modules."""
        self._shrink_decoder()
        model = transformers.AutoModel.from_config(self.config, **options)
        for name in self.other_modules:
            delattr(model, name)
        return model

    def _shrink_decoder(self) -> None:
        """The decoder is dropped once it is made, so it is made as small as it can be."""
        smallest = {"num_hidden_layers": 0, "vocab_size": 2, "pad_token_id": None}
        self.config.get_text_config().update(smallest)

    def own_name(self, stored: str) -> str:
        """Returns the model's name for a tensor that a checkpoint may store under another."""
        return stored

    def buckets(self, max_len: int, most_patches: int) -> list[int]:
        """``most_patches`` limits a graph whose size follows that of an image."""
        raise NotImplementedError

    def smallest_bucket(self, inputs: Inputs) -> int:
        """Returns the bucket that the largest must reach, for the graphs to take these inputs."""
        return 1

    def blank(self, bucket: int) -> GraphInputs:
        """Returns the inputs of a call that holds only padding."""
        raise NotImplementedError

    def calls(
        self, model: Any, inputs: Inputs, buckets: Sequence[int]
    ) -> Iterator[tuple[GraphInputs, int]]:
        """Yields each call for one item's tensors, with how many of its output's rows are real.

        Without ``buckets``, as little is padded as can be. The weights of ``model`` have no values.
        """
        raise NotImplementedError

    def forward(self, model: Any, *args: Any, **inputs: Any) -> Tensor:
        """The graph. It returns the vectors, with those for ``deep_layers`` side by side."""
        raise NotImplementedError

    def attention_shape(self, bucket: int) -> tuple[int, int]:
        """Returns how many sequences a graph attends within, and their length, for its memory."""
        raise NotImplementedError

    @property
    def width_and_heads(self) -> tuple[int, int]:
        return self.config.vision_config.hidden_size, self.config.vision_config.num_attention_heads

    # What the checks run.

    def samples(self, max_len: int) -> list[Inputs]:
        """Returns small inputs like a processor's. Each ends with the same tokens as the first."""
        raise NotImplementedError

    def random_call(self, bucket: int, chance: np.random.Generator) -> GraphInputs:
        """Returns inputs that differ in every row, for the lowering check."""
        raise NotImplementedError


def picture(side: int) -> Any:
    """Returns [3, side, side] of coloured waves, which are more like a photo than noise is."""
    return waves(3, side, side)


def waves(channels: int, height: int, width: int) -> Any:
    across, down, phase = np.random.default_rng(0).uniform(-20, 20, (3, _WAVES, channels, 1, 1))
    angles = across * np.linspace(0, 1, width) + down * np.linspace(0, 1, height)[:, None] + phase
    return np.tanh(np.sin(angles).sum(0)).astype(np.float32)
