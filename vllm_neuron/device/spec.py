"""The engine's settings (Spec), and those of each part that a framework builds (GraphSpec)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from vllm_neuron.model.checkpoint import Checkpoint, DraftHead, Task
from vllm_neuron.model.locality import Locality

# The steps of the fallback chain. The compile cache stores these names.
PLAIN_GRAPHS = "plain graphs"
SLOT_CACHE = "slot cache"
NO_ATTENTION_KERNEL = "no attention kernel"
SEPARATE_DRAFT = "separate draft"
HOST_SAMPLING = "host sampling"
OTHER_FRAMEWORK = "other framework"
SMALLER_TOWER = "smaller tower"
HOST_TOWER = "host tower"
SHORTER_PREFILL = "shorter prefill"
HIGH_INSTRUCTION_LIMIT = "high instruction limit"
FEWER_BLOCKS = "fewer blocks"
FEW_BUCKETS = "few buckets"
FEWER_SEQUENCES = "fewer sequences"
NO_SNAPSHOTS = "no snapshots"
NO_DRAFT_HEAD = "no draft head"

_STATIC = "torch-neuronx"  # As in frameworks/registry.py, which this layer may not import.

# vLLM's names for the two formats of an 8-bit cache.
E4M3, E5M2 = "fp8", "fp8_e5m2"

_Self = TypeVar("_Self", bound="_Settings")
# After one of these steps, the draft model does without the device's sampler or the attention
# kernel whenever its target does.
_PLAIN_DRAFT = frozenset({NO_ATTENTION_KERNEL, HOST_SAMPLING})

# The draft model inherits only these overrides, which suit any model. The user tuned the others for
# the target model.
_DRAFT_OVERRIDES = (
    "context_encoding_buckets",
    "token_generation_buckets",
    "enable_bucketing",
    "skip_warmup",
    "async_mode",
    "logical_nc_config",
    "compilation_worker_count",
)


class Part(Enum):
    """A group of graphs that is built and loaded separately. The value is its build's subfolder."""

    TARGET = ""
    DRAFT = "draft"
    FUSED = "fused"  # The target and its draft model in one graph.
    TOWER = "vision"  # An audio tower's build has this folder too.


class Role(str, Enum):
    """What a part's graphs compute. The value of a fused role is vLLM's name for the method."""

    MODEL = "model"  # One model by itself, whether it is a target or a draft.
    TOWER = "tower"  # It turns images, video or audio into vectors.
    FUSED_DRAFT = "draft_model"
    FUSED_EAGLE = "eagle"
    FUSED_EAGLE3 = "eagle3"


@dataclass(frozen=True)
class Paging:
    """The layout of a paged cache."""

    block_size: int
    num_blocks: int
    chunk: int  # The scheduler's token budget for a step. No prefill graph needs to be longer.
    # vLLM keeps a block table for each of these, and frees the blocks that leave its window. All
    # draw on the same blocks. If there is one without a window, it is the first.
    groups: tuple[Locality, ...] = (Locality(),)
    snapshots: int = 0  # How many copies of a sequence's recurrent states it keeps for prefix hits.


@dataclass(frozen=True)
class Lora:
    max_loras: int
    max_rank: int
    # The kinds of layer that get tables, as model/peft.py names them. None means every projection.
    target_modules: list[str] | None = None
    max_expert_rank: int | None = None  # None means ``max_rank``.

    @property
    def max_ranks(self) -> tuple[int, int]:
        """The highest rank of an adapter for any other layer, and for a routed expert."""
        return self.max_rank, self.max_expert_rank or self.max_rank

    @property
    def table_size(self) -> int:
        """The number of rows in the device's adapter table.

        Up to ``max_loras`` adapters may be pinned, and vLLM schedules up to ``max_loras`` adapters
        without counting the pinned ones.
        """
        return 2 * self.max_loras


@dataclass(frozen=True)
class Speculation:
    method: str  # One of "ngram", "draft_model", "mtp", "eagle" and "eagle3".
    tokens: int  # The most draft tokens that one step checks.
    draft: Checkpoint | None = None
    fused: bool = False  # Whether one graph holds both the draft model and the target.
    # The shortest and the longest n-gram that prompt lookup matches.
    lookup_min: int = 0
    lookup_max: int = 0
    is_draft_recurrent: bool = False
    has_own_embeddings: bool = False  # Whether the checkpoint of an EAGLE-3 head has embeddings.


@dataclass(frozen=True)
class Adopted:
    """What a build that one of AWS's backends made can do.

    The settings that were saved with such a build are used instead of our defaults.
    """

    has_logits: bool
    is_greedy: bool  # Whether its sampler ignores a request's settings and is always greedy.


@dataclass(frozen=True)
class _Settings:
    """What a Spec and a GraphSpec have in common."""

    framework: str
    model: Checkpoint
    dtype: str
    max_len: int
    slots: int  # How many sequences the device can hold at once.
    tp: int = 1  # The tensor-parallel degree.
    cpu: bool = False
    # With "exact", the device samples only the requests that it can sample exactly. With "device",
    # it may also approximate. With "host", the host samples every request.
    sampling: str = "exact"
    paging: Paging | None = None  # None means a slot cache, of which each slot owns a fixed part.
    # Whether cores that would each hold a copy of a cache divide its positions instead.
    divides_cache: bool = False
    prefill_buckets: list[int] | None = None
    decode_buckets: list[int] | None = None
    scoring_width: int = 0  # The tokens in a row of the graph for prompt logprobs, or 0 if not set.
    lora: Lora | None = None
    # If this is "s8" or "f8e4m3fn", the weights are quantized to that type while they load.
    quantization: str | None = None
    cache_dtype: str | None = None  # E4M3 or E5M2. None means the model's dtype.
    overrides: dict[str, Any] = field(default_factory=dict)  # The library's own settings.
    taps: list[str] = field(default_factory=list)  # Modules whose outputs the graphs return too.
    takes_media: bool = False  # Whether a tower runs, for images, video or audio.
    takes_prompt_embeds: bool = False
    adopted: Adopted | None = None
    # The steps of the fallback chain that are in force, apart from those that only change a size
    # or another field.
    fallbacks: frozenset[str] = frozenset()
    # Whether the child uses the transformers 5 that is installed beside the SDK's transformers 4.
    newer_transformers: bool = False
    # In a pipeline, the number of layers in each stage. Every stage has ``tp`` cores of its own.
    stages: list[int] = field(default_factory=list)
    stage: int | None = None  # Which stage this is for. None means the whole model.

    def after(self: _Self, *steps: str) -> _Self:
        """Returns a copy in which these fallbacks are in force too."""
        return replace(self, fallbacks=frozenset({*self.fallbacks, *steps}))

    @property
    def plain_graphs(self) -> bool:
        """Whether the graphs lack the exact sampler and our other additions to the library's."""
        return PLAIN_GRAPHS in self.fallbacks

    @property
    def few_buckets(self) -> bool:
        """Whether to load as few graphs as can serve every length. The user's buckets stay."""
        return FEW_BUCKETS in self.fallbacks

    @property
    def is_first_stage(self) -> bool:
        """Whether it holds the model's embeddings, as a whole model does."""
        return not self.stage

    @property
    def is_last_stage(self) -> bool:
        """Whether it holds the model's output head, as a whole model does."""
        return self.stage in (None, len(self.stages) - 1)

    @property
    def stage_layers(self) -> range:
        assert self.stage is not None
        first = sum(self.stages[: self.stage])
        return range(first, first + self.stages[self.stage])

    @property
    def steps_in_flight(self) -> int:
        """How many steps a pipeline works on at once, each with a share of the sequences.

        One more than there are stages keeps them all busy while the host handles a step.
        """
        return len(self.stages) + 1

    def by_stage(self: _Self) -> list[_Self]:
        """Returns a copy for each stage of a whole pipeline, and otherwise just this one."""
        if not self.stages or self.stage is not None:
            return [self]
        return [replace(self, stage=index) for index in range(len(self.stages))]

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def cache_groups(self) -> tuple[Locality, ...]:
        return self.paging.groups if self.paging else (Locality(),)

    @property
    def snapshots(self) -> int:
        return self.paging.snapshots if self.paging and NO_SNAPSHOTS not in self.fallbacks else 0

    @property
    def frees_blocks(self) -> bool:
        """Whether vLLM frees some of a running sequence's blocks, as they leave a window."""
        return any(each.size for each in self.cache_groups)

    @property
    def lora_modules(self) -> list[str] | None:
        """The kinds of layer that get adapters. None means every projection."""
        return self.lora.target_modules if self.lora else None

    @property
    def takes_vectors(self) -> bool:
        """Whether the decoder's graphs can take vectors in place of tokens."""
        return (self.takes_media and not self.model.encoder_positions) or self.takes_prompt_embeds

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields in types that JSON can hold."""
        return asdict(self) | {"fallbacks": sorted(self.fallbacks)}

    @classmethod
    def from_dict(cls: type[_Self], data: dict[str, Any]) -> _Self:
        return cls(**_read(data))


@dataclass(frozen=True)
class GraphSpec(_Settings):
    """All that a framework is told of one part. builds/key.py makes the build's key from it."""

    role: Role = Role.MODEL
    lookahead: int = 0  # The most draft tokens that one step checks, or 0 without speculation.
    fused_draft: Checkpoint | None = None  # The draft model, if the role is a fused one.
    draft_head: DraftHead | None = None
    suppressed_count: int = 0  # How many tokens no request may generate.
    # A recurrent draft model must go back by several decodes. So each slot keeps its states at this
    # many of the latest positions.
    states_per_slot: int = 1

    @property
    def is_tower(self) -> bool:
        return self.role is Role.TOWER

    @property
    def is_fused(self) -> bool:
        return self.is_eagle or self.role is Role.FUSED_DRAFT

    @property
    def is_eagle(self) -> bool:
        return self.role in (Role.FUSED_EAGLE, Role.FUSED_EAGLE3)

    @property
    def draft(self) -> Checkpoint:
        assert self.fused_draft
        return self.fused_draft

    @property
    def verify_width(self) -> int:
        """The tokens in a row of the graph for speculation or scoring, or 0 if neither is set."""
        return self.lookahead + 1 if self.lookahead else self.scoring_width

    def unfused(self) -> GraphSpec:
        """Returns the GraphSpec of the target alone, which verifies drafts from elsewhere."""
        fallbacks = self.fallbacks - _PLAIN_DRAFT
        return replace(self, role=Role.MODEL, fused_draft=None, fallbacks=fallbacks)

    def for_draft(self) -> GraphSpec:
        """Returns a GraphSpec that describes the fused draft model as a model of its own."""
        overrides = {key: self.overrides[key] for key in _DRAFT_OVERRIDES if key in self.overrides}
        is_plain = bool(self.fallbacks & _PLAIN_DRAFT)
        if is_plain and self.overrides.get("attn_kernel_enabled") is False:
            overrides["attn_kernel_enabled"] = False
        sampling = "host" if is_plain and self.sampling == "host" else "device"
        alone = replace(self.unfused(), paging=None, lookahead=0, lora=None, quantization=None)
        alone = replace(alone, cache_dtype=None, takes_media=False, takes_prompt_embeds=False)
        alone = replace(alone, divides_cache=False)  # Its collectives would slow every draft.
        return replace(alone, model=self.draft, sampling=sampling, overrides=overrides)


@dataclass(frozen=True)
class Spec(_Settings):
    """The engine's settings. Beside those that it passes on to each part, it has the host's."""

    speculation: Speculation | None = None
    suppressed_tokens: list[int] = field(default_factory=list)  # No request may generate these.
    # The path of each LoRA adapter that is loaded at the start, by its name.
    preloaded_adapters: dict[str, str] = field(default_factory=dict)
    offload_bytes: int = 0  # The host memory for blocks that the device's cache has evicted.

    def parts(self) -> dict[Part, GraphSpec]:
        """Returns a GraphSpec for each part. EAGLE's one graph counts as the target."""
        whole = self._whole()
        parts = {Part.TARGET: whole if whole.is_eagle else whole.unfused()}
        if whole.role is Role.FUSED_DRAFT:
            parts[Part.DRAFT] = self.for_draft()
            parts |= {Part.FUSED: whole} if self.is_fused else {}
        if self.takes_media and HOST_TOWER not in self.fallbacks:
            parts[Part.TOWER] = self._tower()
        return parts

    def _tower(self) -> GraphSpec:
        """Few settings change the tower, so it is told of few."""
        sizes = self.framework, self.model, self.dtype, self.max_len, 1, self.tp, self.cpu
        tower = GraphSpec(*sizes, role=Role.TOWER, newer_transformers=self.newer_transformers)
        return tower.after(*self.fallbacks & {SMALLER_TOWER})

    @property
    def tower_on_host(self) -> GraphSpec:
        """The tower as the engine's own process runs it. Many CPUs are slow in 16 bits."""
        return replace(self._tower(), cpu=True, tp=1, dtype="float32")

    def compiled_parts(self) -> dict[Part, GraphSpec]:
        """Returns the parts that need a build, which those on the host do not."""
        return {name: part for name, part in self.parts().items() if not part.cpu}

    @property
    def target(self) -> GraphSpec:
        return self.parts()[Part.TARGET]

    def for_draft(self) -> GraphSpec:
        """Returns a GraphSpec that describes the draft model as a model of its own."""
        assert self.speculation
        kept = self.lookahead if self.speculation.is_draft_recurrent else 1
        return replace(self._whole().for_draft(), states_per_slot=kept)

    def adjusted(self, adjust: Callable[[GraphSpec], GraphSpec]) -> Spec:
        """Returns the Spec with the changes that ``adjust`` makes to the target's settings."""
        before = self.target
        after = vars(adjust(before))
        return replace(self, **{k: v for k, v in after.items() if v != getattr(before, k)})

    def following(self, last: Spec) -> Spec:
        """Returns this stage's Spec with the fallbacks of the pipeline's last stage.

        The check at start cannot tell which stage is wrong, so all fall back together. Only the
        steps for graphs that are too large are each stage's own.
        """
        return self.after(*last.fallbacks - {FEW_BUCKETS, HIGH_INSTRUCTION_LIMIT})

    def _whole(self) -> GraphSpec:
        """Returns the GraphSpec of the target together with its draft model, if it has one."""
        draft = self.speculation.draft if self.speculation else None
        head = None
        if self.speculation and self.asks_for_draft_head:
            head, draft = DraftHead(draft, self.speculation.has_own_embeddings), None
        shared = {each.name: getattr(self, each.name) for each in fields(_Settings)}
        shared["fallbacks"] = self.fallbacks - {SMALLER_TOWER, HOST_TOWER}
        return GraphSpec(
            **shared,
            role=Role(self.speculation.method) if self.speculation and draft else Role.MODEL,
            lookahead=self.lookahead,
            fused_draft=draft,
            draft_head=head if self.has_draft_head else None,
            suppressed_count=len(self.suppressed_tokens),
        )

    @property
    def lookahead(self) -> int:
        """The most draft tokens that one step checks, or 0 without speculation."""
        return self.speculation.tokens if self.speculation else 0

    @property
    def is_fused(self) -> bool:
        return self.is_eagle or bool(
            self.speculation and self.speculation.fused and self.has_draft_model
        )

    @property
    def asks_for_draft_head(self) -> bool:
        """Only static graphs take MTP. On NxDI, EAGLE-3 is a fused graph and not a draft head."""
        method = self.speculation and self.speculation.method
        return method == "mtp" or (method == "eagle3" and self.framework == _STATIC)

    @property
    def has_draft_head(self) -> bool:
        return self.asks_for_draft_head and NO_DRAFT_HEAD not in self.fallbacks

    @property
    def has_draft_model(self) -> bool:
        """Whether the drafts come from a checkpoint that a framework loads as a model."""
        return bool(self.speculation and self.speculation.draft and not self.asks_for_draft_head)

    @property
    def is_eagle(self) -> bool:
        """Whether it has EAGLE as one fused graph."""
        method = self.speculation and self.speculation.method
        return method in ("eagle", "eagle3") and not self.asks_for_draft_head

    @property
    def draft(self) -> Checkpoint:
        assert self.speculation and self.speculation.draft
        return self.speculation.draft

    @property
    def block_size(self) -> int:
        """The block size that vLLM's scheduler uses. A slot cache has one block per sequence."""
        return self.paging.block_size if self.paging else self.max_len + self.lookahead

    @property
    def num_blocks(self) -> int:
        """The number of blocks that vLLM's scheduler is told of.

        A slot cache reports one extra block. V1 reserves a null block, and V0 schedules a decode
        only while a block is free.
        """
        return self.paging.num_blocks if self.paging else self.slots + 1

    def require_blocks(self, on_device: int, on_host: int) -> None:
        """Refuses block counts from vLLM that differ from those that the graphs are built for."""
        if (on_device, on_host) != (self.num_blocks, 0):
            raise ValueError(
                f"The graphs are built for {self.num_blocks} device blocks and no host blocks, "
                f"not {on_device} and {on_host}. Size the cache with max_num_seqs."
            )


class Build(NamedTuple):
    """A part, and the folder of its compiled graphs. A part that runs on the host has none."""

    part: GraphSpec
    folder: str | None = None


def _read(data: dict[str, Any]) -> dict[str, Any]:
    """Gives back their types to the members of what ``to_dict`` returned."""
    members = dict(data)
    for name, value in data.items():
        if value is not None and (kind := _TYPES.get(name)):
            members[name] = kind(**_read(value)) if isinstance(value, dict) else kind(value)
    return members


_TYPES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("model", "draft", "fused_draft"), Checkpoint),
    "paging": Paging,
    "groups": lambda groups: tuple(Locality(*each) for each in groups),
    "lora": Lora,
    "adopted": Adopted,
    "speculation": Speculation,
    "draft_head": DraftHead,
    "fallbacks": frozenset,
    "role": Role,
}
