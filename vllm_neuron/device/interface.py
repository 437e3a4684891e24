"""What a framework implements.

One rule: a Row writes its tokens from ``start`` on, and what the sequence held from there on is
void. So there is no free, insert or rollback.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from vllm_neuron.device.spec import Spec
from vllm_neuron.sampling.types import GREEDY, DeviceSampling, Draw, Logits, Logprobs

# In place of a decode's token: the one that the device sampled for this slot in the last call.
LAST_SAMPLED = -1


class Want(IntEnum):
    """What a Row asks for besides writing its tokens."""

    NOTHING = 0
    TOKEN = 1  # The next token, from the device's sampler.
    LOGITS = 2  # Logits of the last position.
    TOKEN_AND_LOGITS = 3
    ALL_TOKENS = 4  # The greedy token after each position.
    ALL_LOGITS = 5  # Logits of each position.
    RUN = 6  # As many greedy tokens as a fused draft-and-verify graph accepts.
    DRAFTS = 7  # The draft model's guesses. The row goes to its cache, not to the target's.
    DRAW = 8  # The token that ``draw`` selects, with its logprobs; or else the logits.
    EMBEDDING = 9  # The pooled vector of a whole prompt, in the place of logits.


@dataclass(slots=True)
class Row:
    """All of one sequence's step, so that sorting cannot pull it apart."""

    slot: int
    start: int
    tokens: list[int]
    want: Want
    sampling: DeviceSampling = GREEDY
    adapter: int | None = None
    blocks: Sequence[int] = ()
    # Paged cache: the tokens before ``start``, on a chunk of a prompt or a slot's first row.
    prefix: Sequence[int] = ()
    draw: Draw | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def is_prefill(self) -> bool:
        return self.start == 0 or bool(self.prefix)


@dataclass(slots=True)
class Result:
    tokens: list[int] = field(default_factory=list)
    # [positions, vocabulary]. Read-only, and valid until the device's next results are taken.
    logits: Logits | None = None
    logprobs: Logprobs | None = None
    tapped: list[Logits] = field(
        default_factory=list
    )  # For each of the Spec's taps: [tokens, width].
    is_finite: bool = True  # False if the device sampled ``tokens`` from logits that were not.


@dataclass(frozen=True)
class Caps:
    """What was really built."""

    cache_bytes: int  # Of the whole key/value cache, over all ranks.
    top_k: int = 0  # The device's sampler draws among this many tokens at most; 0 if it has none.
    logits: bool = True
    chains: bool = False  # Takes LAST_SAMPLED while the last call, also all decodes, still runs.
    verifies: bool = True  # Runs a row of several tokens past position 0 in one call.
    fuses: bool = False  # Serves Want.RUN.
    drafts: bool = False  # Serves Want.DRAFTS.
    draws: bool = False  # Serves Want.DRAW.
    # If given, a prefill goes back to the nearest of these positions and recomputes from there.
    resumes_at: Sequence[int] = ()


class Tally(dict[str, list[int]]):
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
    caps: Caps
    tally: Tally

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


class Host(Protocol):
    """Where the frameworks run: in this process, or in a child."""

    def build(self, spec: Spec, folder: str, work: str) -> None:
        """Compile one of a Spec's parts into ``folder``, with a log for each graph in ``work``."""

    def quantize(self, spec: Spec, folder: str) -> None: ...

    def load(self, spec: Spec, parts: list[Spec]) -> Device:
        """``parts`` are the Spec's, each with its build. The Device's ``close`` closes the Host."""

    def close(self) -> None: ...
