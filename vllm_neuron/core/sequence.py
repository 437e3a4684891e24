"""One request as the core sees it, its share of a step, and what comes of that."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from vllm_neuron.core.adapter_files import Adapter
from vllm_neuron.core.options import Options
from vllm_neuron.core.sampler import Bitmask, Sampler
from vllm_neuron.sampling.types import GREEDY, LibrarySampling, Logprobs


class SampledBy(Enum):
    """Who chooses a sequence's tokens. The host takes over for a step in which the other cannot."""

    HOST = auto()
    LIBRARY_SAMPLER = auto()  # The sampler that NxDI or TNX puts in its graphs.
    EXACT_SAMPLER = auto()  # Our own sampler in the graph, with the host's random numbers.
    FUSED_GRAPH = auto()  # A graph that drafts and verifies greedy tokens in one call.


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # The prompt, then the output.
    prompt_len: int
    options: Options
    sampler: Sampler
    sampled_by: SampledBy = SampledBy.HOST
    library_sampling: LibrarySampling = GREEDY  # Its settings, if the library's sampler takes it.
    adapter: Adapter | None = None
    blocks: list[int] = field(default_factory=list)
    slot: int | None = None
    cached_length: int = 0  # How many of its tokens the device's cache has.
    draft_cached_length: int = 0
    block_hashes: list[int] = field(default_factory=list)
    valid_blocks: int = 0  # How many of its blocks the ledger has been told of.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    last_step: int = 0
    ended: bool = False

    @property
    def is_scoring(self) -> bool:
        """Whether it still owes the prompt's logprobs, which go out with the first token."""
        return self.options.prompt_logprobs is not None and len(self.tokens) == self.prompt_len


@dataclass(slots=True)
class Work:
    """The scheduler wants positions ``start`` to ``end`` computed, and ``drafts`` checked.

    When steps overlap, ``end`` counts a token that the step before has yet to deliver.
    """

    sequence: Sequence
    start: int
    end: int
    drafts: list[int] = field(default_factory=list)
    grammar: Bitmask | None = None  # A row for each position; given any time before finishing.


@dataclass(slots=True)
class Outcome:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    error: Exception | None = None  # Ends this request alone.
