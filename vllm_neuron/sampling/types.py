"""What a device is told about how to sample, and what it reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Logits = NDArray[np.float32]
# Another interpreter must be able to import this without NumPy, so that its handshake can report
# that NumPy is missing.
else:
    Logits = Any


class LibrarySampling(NamedTuple):
    """One row's settings for a library's sampler, which NxDI or TNX puts in its graphs."""

    top_k: int
    top_p: float
    temperature: float


GREEDY = LibrarySampling(1, 1.0, 1.0)


class ExactSampling(NamedTuple):
    """One row's settings for the exact sampler, which picks the token that the host would pick."""

    uniform: float  # The host's random number for this position, in [0, 1).
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_p_last: bool = False
    logprobs: int | None = None
    logprobs_mode: str = "raw_logprobs"


class Logprobs(NamedTuple):
    """The logprobs of one position. The chosen token comes first, then the likeliest in order."""

    tokens: list[int]
    values: list[float]
    rank: int  # The chosen token's rank in the vocabulary, where 1 is the likeliest.
