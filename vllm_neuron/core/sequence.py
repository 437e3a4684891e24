"""The core's view of a request, of its work in one step, and of that work's outcome."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from vllm_neuron.core.adapter_files import Adapter
from vllm_neuron.core.media import Media
from vllm_neuron.core.options import Options
from vllm_neuron.core.sampler import Sampler
from vllm_neuron.sampling.types import GREEDY, Bitmask, LibrarySampling, Logprobs


class SampledBy(Enum):
    """Who chooses a sequence's tokens. The host takes over in any step where the device cannot."""

    HOST = auto()
    LIBRARY_SAMPLER = auto()  # The sampler that NxDI or TNX puts in its graphs.
    EXACT_SAMPLER = auto()  # Our own sampler in the graph, with the host's random numbers.
    FUSED_GRAPH = auto()  # A graph that drafts and verifies tokens in one call.


@dataclass(slots=True)
class FaultRecord:
    """The faults that a request may have caused. Unlike its Sequence, this outlasts preemption."""

    count: int = 0  # How often it has been preempted after a fault in a step that it was in.
    positions: range = range(0)  # Those that it computed in such steps.
    may_draft: bool = True

    @property
    def is_suspect(self) -> bool:
        return self.count > 1

    def add(self, positions: range) -> None:
        earlier = self.positions if self.count else positions
        self.positions = range(
            min(earlier.start, positions.start), max(earlier.stop, positions.stop)
        )
        self.count += 1
        self.may_draft &= not self.is_suspect


@dataclass(eq=False, slots=True)
class Sequence:
    """One request's tokens and options, and how much of it the device holds."""

    tokens: list[int]  # The prompt, then the output.
    prompt_len: int
    options: Options
    sampler: Sampler
    sampled_by: SampledBy = SampledBy.HOST
    # The settings to send to a library's sampler, if that sampler can serve the request.
    library_sampling: LibrarySampling = GREEDY
    adapter: Adapter | None = None
    media: Media | None = None  # The images or embeddings in its prompt.
    blocks: list[int] = field(default_factory=list)  # The block table that the scheduler gave it.
    other_blocks: list[list[int]] = field(default_factory=list)  # Those of further cache groups.
    # With windows, the positions of its latest Work. They tell which of its blocks it still has.
    scheduled: range = range(0)
    slot: int | None = None
    cached_length: int = 0  # How many of its tokens the device's cache has.
    earliest_start: int = 0  # How far its recurrent states can go back.
    draft_cached_length: int = 0  # How many of its tokens the draft model's cache has.
    # How many of its tokens the exact sampler's counts have, or None if they are another's counts.
    counted_length: int | None = None
    # BlockContents keeps a hash of each full block of its tokens here.
    block_hashes: list[int] = field(default_factory=list)
    valid_blocks: int = 0  # How many of its leading blocks BlockContents has recorded as valid.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    last_step: int = 0  # The number of the last step that it was in.
    faults: FaultRecord = field(default_factory=FaultRecord)
    faulted_at: range | None = None  # What it was computing when the device last met a fault.
    is_lost: bool = False  # See Outcome. It runs no more, and its request gets a new Sequence.
    ended: bool = False

    @property
    def block_tables(self) -> list[list[int]]:
        return [self.blocks, *self.other_blocks]

    @property
    def is_scoring(self) -> bool:
        """Whether its prompt's logprobs are still due. They are returned with the first token."""
        return self.options.prompt_logprobs is not None and len(self.tokens) == self.prompt_len


@dataclass(slots=True)
class Work:
    """What the scheduler asks for one sequence in one step.

    Positions ``start`` to ``end`` are to be computed, and ``drafts`` are to be checked. When steps
    overlap, ``end`` counts a token that the previous step has not delivered yet.
    """

    sequence: Sequence
    start: int
    end: int
    drafts: list[int] = field(default_factory=list)
    # The grammar's mask, with a row for each position. It may be set until the step is finished.
    grammar: Bitmask | None = None
    # The planner sets this to the position from which the device really computes. After a prefix
    # hit, that may be before ``start``.
    resumed_at: int = 0


@dataclass(slots=True)
class Outcome:
    """What one Work produced, for the engine to pass on to vLLM."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    error: Exception | None = None  # An error ends this request, and no other.
    # Whether nothing was computed, because the cache has lost positions whose blocks the scheduler
    # has freed. The scheduler must then preempt the request, which makes it start again.
    is_lost: bool = False
