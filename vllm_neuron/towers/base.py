"""What the rest of the package may ask of a tower."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Fields = Mapping[str, tuple[str, ...]]
Inputs = Mapping[str, Any]  # The arrays that the model's processor made of one image, by field.
GraphInputs = dict[str, Tensor]  # By the names that ``Tower.forward`` gives them.
Settings = Mapping[str, Any]  # Those of an image processor.
Size = tuple[int, int]  # The height and the width, in pixels.
_WAVES = 6


class Cost(NamedTuple):
    tokens: int  # Those that stand for the image's vectors, without any marks around them.
    pixels: int  # At the processor's largest step.


class Tower:
    """A family's adapter. It holds no weights, so every process can make one from the config.

    ``config`` is the whole model's. A ``model`` below is Hugging Face's base model without its
    decoder. This class itself stands for no tower: it takes no media, and vectors are like text.
    """

    # For each modality that it takes, the processor's fields that it reads. The first is required.
    fields: ClassVar[Fields] = {}
    decoder_name = "language_model"  # The submodule of the base model that is not the tower's.
    fewest_tokens = 1  # No image takes fewer.
    # If the tokens of an image attend to each other in both directions, how many there are.
    bidirectional_tokens = 0
    # After each of this many first layers, the decoder adds further vectors from the tower.
    deep_layers = 0

    def __init__(self, config: Any = None) -> None:
        self.config = config

    @classmethod
    def why_unsupported(cls, config: Mapping[str, Any]) -> str | None:
        """Says why this config.json describes a member of the family that we cannot run."""
        return None

    # What becomes of a request.

    def costs(self, own: Settings, given: Settings, sizes: Sequence[Size]) -> list[Cost]:
        """Works out what the processor will make of each image of a prompt, from its size alone.

        ``own`` holds the processor's settings, and ``given`` is ``mm_processor_kwargs``. vLLM and
        transformers have such counters too, but several of them ignore ``given``, and none says how
        many pixels are made on the way.
        """
        return [self._cost(self._settings(own, given), *size) for size in sizes]

    def _settings(self, own: Settings, given: Settings) -> Settings:
        layers = own, given, given.get("images_kwargs") or {}
        return {name: value for each in layers for name, value in each.items() if value is not None}

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        raise NotImplementedError

    def fits(self, inputs: Inputs, tokens: int) -> bool:
        """Whether the tower can take what a processor made, for that many tokens of a prompt."""
        raise NotImplementedError

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        """If the decoder's RoPE has three axes (time, row and column), each frequency's axis."""
        return ()

    def rotary_positions(self, inputs: Inputs, tokens: int) -> NDArray[np.intp]:
        """Returns [tokens, 3], counted from the first token. Only ``rotary_axes`` call for it."""
        raise NotImplementedError

    # Its graphs. There is one for each bucket, whose unit is up to the family.

    def buckets(self, max_len: int) -> list[int]:
        raise NotImplementedError

    def blank(self, bucket: int) -> GraphInputs:
        """Returns the inputs of a call that holds only padding."""
        raise NotImplementedError

    def calls(
        self, model: Any, inputs: Inputs, buckets: Sequence[int]
    ) -> Iterator[tuple[GraphInputs, int]]:
        """Yields each call for an image's tensors, with how many of its output's rows are real.

        Without ``buckets``, nothing is padded. The weights of ``model`` have no values.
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
    across, down, phase = np.random.default_rng(0).uniform(-20, 20, (3, _WAVES, 3, 1, 1))
    points = np.linspace(0, 1, side)
    waves = np.sin(across * points + down * points[:, None] + phase)
    return np.tanh(waves.sum(0)).astype(np.float32)
