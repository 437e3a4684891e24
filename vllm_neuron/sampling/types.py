"""What a device is told about how to sample, and what it reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Logits = NDArray[np.float32]
    Bitmask = NDArray[np.int32]  # It has a bit for each token, which is set if that is allowed.
# Another interpreter must be able to import this without NumPy, so that its handshake can report
# that NumPy is missing.
else:
    Logits = Bitmask = Any


class LibrarySampling(NamedTuple):
    """One row's settings for a library's sampler, which NxDI or TNX puts in its graphs."""

    top_k: int
    top_p: float
    temperature: float


GREEDY = LibrarySampling(1, 1.0, 1.0)


# The exact sampler sorts this many of the likeliest tokens. If top-p or top-k keeps more, it draws
# from the uncut distribution instead, up to TRIES times, and takes the first token that is kept.
# The host's sampler follows the same rule, so that a seed gives the same tokens on both. Changing
# either number therefore changes what a seed gives.
CANDIDATES, TRIES = 64, 2
# Each token that the exact sampler suppresses costs a pass over the logits. With more than this
# many, the host samples.
MOST_SUPPRESSED = 16


class PenaltyUpdate(NamedTuple):
    """A row's penalties, and the news for the device's counts of the tokens in its slot.

    The counts only ever get tokens that the host has settled. The Row's own tokens may yet be
    rejected or replaced, so they count in this call alone.
    """

    repetition: float
    frequency: float
    presence: float
    prompt: Sequence[int] | None  # Unless this is None, the counts start again from this prompt.
    settled: Sequence[int]  # The tokens of the output that the counts lack.
    # Whether the token that the first sampled position takes as its input belongs to the output.
    counts_input: bool


class TokenMask(NamedTuple):
    """The tokens that one position may have: those in every bitmask, but for the banned ones."""

    bitmasks: Sequence[Bitmask] = ()  # A short one allows no token past its end.
    banned: Sequence[int] = ()


class ExactSampling(NamedTuple):
    """One row's settings for the exact sampler, which picks the token that the host would pick."""

    uniforms: Sequence[float]  # The host's random numbers in [0, 1): TRIES for each position.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_p_last: bool = False
    logprobs: int | None = None
    logprobs_mode: str = "raw_logprobs"
    suppressed: Sequence[int] = ()  # The tokens that may not be picked.
    penalties: PenaltyUpdate | None = None
    masks: Sequence[TokenMask] = ()  # One for each position, in a Row of Mode.SAMPLE.
    reports_masked: bool = False  # Whether raw logprobs come after the masks, as with a grammar.

    def from_position(self, index: int) -> ExactSampling:
        return self._replace(uniforms=self.uniforms[TRIES * index :], masks=self.masks[index:])


class Logprobs(NamedTuple):
    """The logprobs of one position. The chosen token comes first, then the likeliest in order."""

    tokens: list[int]
    values: list[float]
    rank: int  # The chosen token's rank in the vocabulary, where 1 is the likeliest.
