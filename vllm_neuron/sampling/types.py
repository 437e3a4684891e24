"""What a device is told about how to sample, and what it reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Logits = NDArray[np.float32]
else:  # The handshake with another interpreter must not need NumPy to say that it is missing.
    Logits = Any


class LibrarySampling(NamedTuple):
    top_k: int
    top_p: float
    temperature: float


GREEDY = LibrarySampling(1, 1.0, 1.0)


class ExactSampling(NamedTuple):
    """Sampling exactly as the host does it, with the host's noise."""

    uniform: float
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_p_last: bool = False
    logprobs: int | None = None
    logprobs_mode: str = "raw_logprobs"


class Logprobs(NamedTuple):
    """The position's own token first, then the likeliest in order."""

    tokens: list[int]
    values: list[float]
    rank: int  # Of the position's own token, from 1.
