"""The interface that every framework implements, and the rule that it keeps.

A Row's results depend only on its sequence's tokens up to the Row's end. A Device says from which
positions it can resume, and the core either starts a Row at one of them or also gives it the
earlier tokens. Padding and idle slots change no sequence's state.

A key/value cache can resume anywhere, so there is no call to free, insert or roll back: a Row with
a lower ``start`` simply replaces what the sequence held from there on. A recurrent state can take
back only a decode. So there a Row starts at 0, at a snapshot, where its slot's last Row ended, or
within that Row if it was a decode, with or without drafts.

In a cache group with a window, a Row uses no block before its first token's window. Such entries of
its table may name blocks that now belong to other sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from vllm_neuron.device.spec import Build, GraphSpec, Part, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import runtime_library
from vllm_neuron.sampling.types import GREEDY, ExactSampling, LibrarySampling, Logits, Logprobs

# A decode may carry this value instead of a token. It stands for the token that the device sampled
# for the same slot in the previous step, which the host has not seen yet.
LAST_SAMPLED = -1
# A prefill may save this many snapshots of recurrent states, and so may a step's decodes together.
SAVES_PER_CALL = 2


@dataclass(frozen=True, slots=True)
class Outputs:
    """What a Row asks to get back. The constants below name the combinations that are in use."""

    tokens: bool = False  # The next token, as the device samples it.
    logits: bool = False
    pooled: bool = False  # The embedding of a whole prompt, or a classifier's logits for it.
    kept: bool = False  # The logits stay on the device, for a Row of Mode.SAMPLE.
    every_position: bool = False  # Otherwise, tokens and logits are those of the last position.

    NOTHING: ClassVar[Outputs]
    TOKEN: ClassVar[Outputs]
    LOGITS: ClassVar[Outputs]
    TOKEN_AND_LOGITS: ClassVar[Outputs]
    ALL_TOKENS: ClassVar[Outputs]  # A library's sampler picks these greedily.
    ALL_LOGITS: ClassVar[Outputs]
    POOLED: ClassVar[Outputs]
    KEPT: ClassVar[Outputs]
    ALL_KEPT: ClassVar[Outputs]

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
Outputs.KEPT = Outputs(kept=True)
Outputs.ALL_KEPT = Outputs(kept=True, every_position=True)


class Mode(IntEnum):
    """Which model runs a Row."""

    PLAIN = 0  # The target model runs it.
    # The draft model runs it, in its own cache, and returns draft tokens. For a draft head it has
    # only the sequence's last token, all before which are cached, and is submitted with its like.
    PROPOSE_DRAFTS = 1
    DRAFT_AND_VERIFY = 2  # The fused graph runs it, and returns the tokens that it accepts.
    ENCODE = 3  # The tower runs its ``encoder_inputs``, and returns ``Result.encoded``.
    # The exact sampler alone runs it, on the logits that the slot's last Row kept, and applies the
    # masks of its ExactSampling. Its tokens are the inputs of the positions that it samples.
    SAMPLE = 4


# The columns of ``Embedded.mm_positions``. A token attends to the positions from its first to its
# last seen one even if they lie ahead, and RoPE may have three axes.
IS_EMBEDDED, FIRST_SEEN, LAST_SEEN, ROTARY = 0, 1, 2, slice(3, 6)


def text_positions(start: int, end: int, shift: int = 0) -> NDArray[np.int32]:
    mm_positions = np.tile(np.arange(start, end, dtype=np.int32)[:, None], ROTARY.stop)
    mm_positions[:, IS_EMBEDDED] = 0
    mm_positions[:, ROTARY] += shift
    return mm_positions


class Embedded(NamedTuple):
    """What a Row needs if its prompt has media, or embeddings in place of tokens."""

    shift: int  # For a token past ``mm_positions``, this is added to its position to give RoPE's.
    mm_positions: NDArray[np.int32] | None = None  # A line for each of its tokens in the prompt.
    vectors: Logits | None = None  # One for each line that is marked as embedded.

    def split(self, count: int) -> tuple[Embedded, Embedded]:
        if self.mm_positions is None:
            return self, self
        first, rest = self.mm_positions[:count], self.mm_positions[count:]
        used = int(first[:, IS_EMBEDDED].sum())
        vectors = (None, None) if self.vectors is None else np.split(self.vectors, [used])
        return Embedded(self.shift, first, vectors[0]), Embedded(self.shift, rest, vectors[1])


@dataclass(slots=True)
class Row:
    """One sequence's share of a step: the tokens to run, and what to return for them.

    Everything about the sequence is in this one object, rather than in parallel arrays, so that
    reordering a batch cannot mix up two sequences.
    """

    slot: int
    start: int  # The position of the first of ``tokens``.
    tokens: list[int]
    outputs: Outputs
    sampling: LibrarySampling | ExactSampling = GREEDY
    adapter: int | None = None  # A row of the device's table of LoRA adapters.
    blocks: Sequence[int] = ()  # The sequence's block table, if the cache is paged.
    # Its tables of any further cache groups. These have windows, so they may leave out this many
    # blocks at the start.
    other_blocks: Sequence[Sequence[int]] = ()
    other_blocks_from: int = 0
    # With a paged cache, a chunk of a prompt and a slot's first Row carry the tokens before
    # ``start`` here. The device may compute some of them again.
    prefix: Sequence[int] = ()
    # The snapshot of recurrent states that it starts from, in place of its slot's states.
    restores: int | None = None
    # The snapshots that it overwrites, each after the position whose states it gets.
    saves: Sequence[tuple[int, int]] = ()
    mode: Mode = Mode.PLAIN
    embedded: Embedded | None = None
    encoder_inputs: Mapping[str, Any] | None = None  # The processor's arrays, for Mode.ENCODE.
    # [positions, width]: what a decoder with cross-attention attends to. A Row at position 0 gives
    # them to its slot, and zeros if it has none.
    encoder_states: Logits | None = None
    # If a pooled prompt is a pair of texts, the start and the end of the tokens of type 1.
    second_text: Sequence[int] = ()
    hidden: Logits | None = None  # In a pipeline, what the stage before made of these tokens.
    # The check at start sets this, to run a few tokens in the largest graph of their kind.
    in_largest_graph: bool = False

    @classmethod
    def to_encode(cls, inputs: Mapping[str, Any]) -> Row:
        return cls(0, 0, [], Outputs.NOTHING, mode=Mode.ENCODE, encoder_inputs=inputs)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def block_tables(self) -> tuple[Sequence[int], ...]:
        return self.blocks, *self.other_blocks

    @property
    def is_prefill(self) -> bool:
        return self.start == 0 or bool(self.prefix)

    @property
    def library_sampling(self) -> LibrarySampling:
        """The settings for a library's sampler, which runs even on rows that do not use it."""
        return self.sampling if isinstance(self.sampling, LibrarySampling) else GREEDY


@dataclass(slots=True)
class Result:
    """What a Row gets back.

    Its arrays are read-only, and are valid only until the next step's results are taken.
    """

    tokens: list[int] = field(default_factory=list)
    logits: Logits | None = None  # [positions, vocabulary]
    logprobs: list[Logprobs] = field(default_factory=list)  # The exact sampler's, for each token.
    tapped: list[Logits] = field(default_factory=list)  # [tokens, width] for each of the taps.
    is_finite: bool = True  # False if ``tokens`` were sampled from NaN or infinite logits.
    pooled: Logits | None = None  # [1, hidden size], [1, labels] or [tokens, labels]
    # If the exact sampler cannot decide a position, this is its index, and the Result has logits
    # for the host to sample from. Any tokens from there on are only guesses.
    undecided_from: int | None = None
    # [tokens, hidden size]. A pipeline's stages before the last return this and nothing else.
    hidden: Logits | None = None
    encoded: Logits | None = None  # [tokens, width]: the vectors that a tower made.


@dataclass(frozen=True)
class Capabilities:
    """What a loaded device can do. It describes the graphs that were really built."""

    cache_bytes: int  # The size of the key/value cache, over all cores.
    # The largest top-k that LibrarySampling may ask for. It is 1 if the device can only be greedy,
    # and 0 if it has no such sampler.
    max_top_k: int = 0
    returns_logits: bool = True
    # Whether a decode may carry LAST_SAMPLED while the previous call is still running. That call
    # must also have held only decodes.
    feeds_back_tokens: bool = False
    # Whether it keeps each slot's last token itself. A step may then mix LAST_SAMPLED with any
    # other Rows, and may follow any step that is still running.
    keeps_last_tokens: bool = False
    # Whether one call can run several tokens that start past position 0.
    verifies_drafts: bool = True
    has_fused_speculation: bool = False  # Whether it can run Mode.DRAFT_AND_VERIFY.
    fuses_exact_sampler: bool = False  # Whether a Row of that Mode may carry ExactSampling.
    has_draft_model: bool = False  # Whether it can run Mode.PROPOSE_DRAFTS.
    has_draft_head: bool = False  # Whether a head in the target's own graphs runs that Mode.
    has_exact_sampler: bool = False  # Whether a Row may carry ExactSampling.
    applies_masks: bool = False  # Whether it can keep logits, and run Mode.SAMPLE on them.
    # Unless this is empty, a prefill can resume only at these positions. The device goes back to
    # the nearest one, and computes the Row's prefix again from there.
    resume_positions: Sequence[int] = ()
    # Unless this is 0, a prompt is cheapest in calls of this many tokens, however it is scheduled.
    prefill_chunk: int = 0
    # Whether it keeps a recurrent state, which limits where a Row can start.
    is_recurrent: bool = False
    # Whether it has graphs of several sizes, and heeds a Row's ``in_largest_graph``.
    can_choose_graphs: bool = False
    # Whether ``clear_cache`` can clear some blocks of a paged cache, and keep the others.
    clears_blocks: bool = False
    largest_tower_bucket: int = 0  # It is 0 if there is no tower, or none that is compiled.
    has_8_bit_weights: bool = False
    has_8_bit_cache: bool = False
    # How many steps it can work on at once, if the host knows all of their tokens.
    independent_steps: int = 1

    def without_feedback(self) -> Capabilities:
        return replace(self, feeds_back_tokens=False, keeps_last_tokens=False)


class GraphCounts(dict[str, list[int]]):
    """How much each graph has been used, for the metrics.

    A key names a graph and its bucket, as in "decode 256". Its value holds three counts: the calls,
    the real positions in those calls, and the positions that were padding.
    """

    def count(self, graph: str, bucket: int, real: int, positions: int) -> None:
        """Records a call that computed ``positions`` positions, ``real`` of them not padding."""
        self.add({f"{graph} {bucket}": [1, real, positions - real]})

    def add(self, other: dict[str, list[int]]) -> None:
        for name, counts in other.items():
            self[name] = [a + b for a, b in zip(self.get(name, (0, 0, 0)), counts, strict=True)]

    def take(self) -> dict[str, list[int]]:
        """Returns the counts, and starts again from zero."""
        counts = dict(self)
        self.clear()
        return counts


class BlockCopies(NamedTuple):
    """One step's copies between the blocks of a paged cache and blocks in the host's memory."""

    path: str  # The file to map for that memory.
    # Each pair is a block on the device, and one on the host. The saves come first.
    saves: Sequence[tuple[int, int]]
    loads: Sequence[tuple[int, int]]


# A step that has been submitted. Calling it waits for the step and returns its results.
Pending = Callable[[], list[Result]]


class Device(Protocol):
    """A model that a framework has loaded, together with its cache.

    A framework's Device inherits from this class, and one that passes calls on to another Device
    from ``DeviceWrapper``. A new method goes into those two.
    """

    capabilities: Capabilities
    graph_counts: GraphCounts

    @property
    def is_remote(self) -> bool:
        """Whether another process drives the cores."""
        return False

    def submit(self, rows: list[Row]) -> Pending:
        """Starts a step, and returns a function that waits for one Result per Row, in order.

        Decodes run first, then prefills in the order given, so a prefill may read blocks that an
        earlier row writes. The caller takes each step's results once, in the order of submission.
        """

    def set_adapter(self, index: int, path: str | None) -> None:
        """Puts the PEFT adapter at ``path`` in the adapter table's row ``index``, or clears it."""

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        """Fills the key/value cache with zeros, and abandons any results not yet taken.

        Only a Device that ``clears_blocks`` is given ``blocks``. It then keeps the other blocks of
        the block tables, and clears everything else that a Row reads, such as a block for padding.
        """

    def copy_blocks(self, copies: BlockCopies) -> None:
        """Waits for the submitted steps, and then makes the copies. Only static graphs can."""
        raise UnsupportedError("This framework cannot copy its cache to the host.")

    def profile(self, folder: str | None) -> None:
        """Starts Neuron's profiler in the process that drives the cores. None stops it."""
        runtime_library.profile(folder)

    def close(self) -> None: ...


class DeviceFactory(Protocol):
    """Compiles and loads models with a framework, either in this process or in the child."""

    def build(self, spec: GraphSpec, folder: str, work: str) -> None:
        """Compiles one of a Spec's parts into ``folder``, with a log for each graph in ``work``."""

    def quantize(self, spec: GraphSpec, folder: str) -> None: ...

    def load(self, spec: Spec, builds: dict[Part, Build]) -> Device:
        """Loads the model. ``builds`` are those of the parts of ``spec``.

        If the Device runs in the child, closing the Device ends the child.
        """

    def close(self) -> None: ...
