"""The interface that every framework implements, and the rule that it keeps.

A Row's results depend only on its sequence's tokens up to the Row's end. A Device says from which
positions it can resume, and the core starts a Row at one of them or gives the tokens before it.
Padding and idle slots change no sequence's state.

A key/value cache can resume anywhere, so there is no call to free, insert or roll back: a Row with
a lower ``start`` simply replaces what the sequence held from there on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import ClassVar, Protocol

from vllm_neuron.device.spec import Part, Spec
from vllm_neuron.sampling.types import GREEDY, ExactSampling, LibrarySampling, Logits, Logprobs

# A decode may carry this in the place of its token. It stands for the token that the device
# sampled for the same slot in its last call, which the host has not seen yet.
LAST_SAMPLED = -1


@dataclass(frozen=True, slots=True)
class Outputs:
    """What a Row asks to get back. The constants below name the combinations that are in use."""

    tokens: bool = False  # The next token, as the device samples it.
    logits: bool = False
    pooled: bool = False  # The embedding of a whole prompt.
    every_position: bool = False  # Otherwise, tokens and logits are those of the last position.

    NOTHING: ClassVar[Outputs]
    TOKEN: ClassVar[Outputs]
    LOGITS: ClassVar[Outputs]
    TOKEN_AND_LOGITS: ClassVar[Outputs]
    ALL_TOKENS: ClassVar[Outputs]  # These are always greedy.
    ALL_LOGITS: ClassVar[Outputs]
    POOLED: ClassVar[Outputs]

    def __str__(self) -> str:
        asked = (each.name for each in fields(self) if getattr(self, each.name))
        return ", ".join(asked).replace("_", " ") or "nothing"


Outputs.NOTHING = Outputs()
Outputs.TOKEN = Outputs(tokens=True)
Outputs.LOGITS = Outputs(logits=True)
Outputs.TOKEN_AND_LOGITS = Outputs(tokens=True, logits=True)
Outputs.ALL_TOKENS = Outputs(tokens=True, every_position=True)
Outputs.ALL_LOGITS = Outputs(logits=True, every_position=True)
Outputs.POOLED = Outputs(pooled=True)


class Mode(IntEnum):
    """Which model runs a Row."""

    PLAIN = 0  # The target model does.
    PROPOSE_DRAFTS = 1  # The draft model does, in its own cache, and returns its next guesses.
    DRAFT_AND_VERIFY = 2  # The fused graph does, and returns as many greedy tokens as it accepts.


@dataclass(slots=True)
class Row:
    """One sequence's part of a step. It holds all of it, so that sorting cannot mix rows up."""

    slot: int
    start: int  # The position of the first of ``tokens``.
    tokens: list[int]
    outputs: Outputs
    # If the exact sampler cannot settle a token, the Result has the logits in its place.
    sampling: LibrarySampling | ExactSampling = GREEDY
    adapter: int | None = None  # A row of the device's table of LoRA adapters.
    blocks: Sequence[int] = ()  # The sequence's block table, if the cache is paged.
    # With a paged cache, a chunk of a prompt and a slot's first Row carry the tokens before
    # ``start`` here. The device may compute some of them again.
    prefix: Sequence[int] = ()
    mode: Mode = Mode.PLAIN

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_prefill(self) -> bool:
        return self.start == 0 or bool(self.prefix)

    @property
    def library_sampling(self) -> LibrarySampling:
        """The settings for a library's sampler, which runs on every row whether it is used or not."""
        return self.sampling if isinstance(self.sampling, LibrarySampling) else GREEDY


@dataclass(slots=True)
class Result:
    """What a Row gets back. Its arrays are read-only, and valid until the next results are taken."""

    tokens: list[int] = field(default_factory=list)
    logits: Logits | None = None  # [positions, vocabulary]
    logprobs: Logprobs | None = None  # Only the exact sampler reports these.
    tapped: list[Logits] = field(default_factory=list)  # [tokens, width] for each of the taps.
    is_finite: bool = True  # False if the device sampled ``tokens`` from logits that were not.
    pooled: Logits | None = None  # [1, hidden size]


@dataclass(frozen=True)
class Capabilities:
    """What a loaded device can do. It describes the graphs that were really built."""

    cache_bytes: int  # The size of the key/value cache, over all cores.
    max_top_k: int = 0  # The largest top-k that its library's sampler takes, or 0 with no sampler.
    returns_logits: bool = True
    # It takes LAST_SAMPLED while its last call, which also held only decodes, is still running.
    feeds_back_tokens: bool = False
    verifies_drafts: bool = True  # It runs a Row of several tokens past position 0 in one call.
    has_fused_speculation: bool = False  # It serves Mode.DRAFT_AND_VERIFY.
    has_draft_model: bool = False  # It serves Mode.PROPOSE_DRAFTS.
    has_exact_sampler: bool = False  # It takes ExactSampling.
    # If there are any, a prefill can resume only at these positions. It goes back to the nearest
    # one, and computes the Row's prefix again from there.
    resume_positions: Sequence[int] = ()
    has_8_bit_weights: bool = False
    has_8_bit_cache: bool = False


class GraphCounts(dict[str, list[int]]):
    """By graph, as in "decode 256": its calls, and the real and padding positions in them."""

    def count(self, graph: str, bucket: int, real: int, positions: int) -> None:
        self.add({f"{graph} {bucket}": [1, real, positions - real]})

    def add(self, other: dict[str, list[int]]) -> None:
        for name, counts in other.items():
            self[name] = [a + b for a, b in zip(self.get(name, (0, 0, 0)), counts, strict=True)]

    def take(self) -> dict[str, list[int]]:
        counts = dict(self)
        self.clear()
        return counts


Pending = Callable[[], list[Result]]


class Device(Protocol):
    capabilities: Capabilities
    graph_counts: GraphCounts

    def submit(self, rows: list[Row]) -> Pending:
        """Start a step. Calling what it returns waits for one Result a Row, in the same order.

        Decodes run first, then prefills in the order given, so a prefill may read blocks that an
        earlier row writes. Results are taken once, and in the order of submission.
        """

    def set_adapter(self, index: int, path: str | None) -> None:
        """Put the PEFT adapter at ``path`` in row ``index`` of the adapter table, or clear it."""

    def clear_cache(self) -> None:
        """Fills the key/value cache with zeros. Results that were not taken yet never will be."""

    def close(self) -> None: ...


class DeviceFactory(Protocol):
    """Compiles and loads with a framework, either in this process or in a child."""

    def build(self, spec: Spec, folder: str, work: str) -> None:
        """Compile one of a Spec's parts into ``folder``, with a log for each graph in ``work``."""

    def quantize(self, spec: Spec, folder: str) -> None: ...

    def load(self, spec: Spec, parts: dict[Part, Spec]) -> Device:
        """``parts`` are the Spec's, each with its build. The Device's ``close`` ends the child."""

    def close(self) -> None: ...
