"""What is known of a prompt's media before they are decoded and processed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL import Image

from vllm_neuron.compat.failures import BadRequest


class Measured(NamedTuple):
    """All of a prompt's items of one kind."""

    name: str  # As in "2 image(s)".
    tokens: int
    remedy: str  # For when they take too many.
    excess: str | None = None  # Why they would take too much of the host's memory, if they would.


@dataclass(frozen=True)
class Undecoded:
    """A chat's image or video of which only the header has been read."""

    name: str  # As in "An image".
    height: int
    width: int
    decode: Callable[[], Any]
    frames: int = 1  # How many vLLM will decode.
    metadata: Mapping[str, Any] = field(default_factory=dict)  # As vLLM will describe a video.

    def decoded(self) -> Any:
        with reading(self.name):
            return self.decode()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns what a decoder raises for a bad file into a refusal."""
    try:
        yield
    except (OSError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadRequest(f"{name} cannot be read: {error}") from error
