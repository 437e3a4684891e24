"""Everything that a Device is built from."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from typing import Any

from vllm_neuron.model.checkpoint import Checkpoint, Task

# The steps of the fallback ladder. The compile cache stores these names.
SLOT_CACHE = "slot cache"
NO_ATTENTION_KERNEL = "no attention kernel"
SEPARATE_DRAFT = "separate draft"
HOST_SAMPLING = "host sampling"
OTHER_FRAMEWORK = "other framework"

# The overrides that suit any model. The others are tuned for the target.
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
    """A model's graphs that are built and loaded apart. The value is the build's subfolder."""

    TARGET = ""
    DRAFT = "draft"
    FUSED = "fused"  # The target and its draft model in one graph.


@dataclass(frozen=True)
class Paging:
    block_size: int
    num_blocks: int
    chunk: int  # The scheduler's token budget: prefill graphs need be no longer.


@dataclass(frozen=True)
class Lora:
    max_loras: int
    max_rank: int
    target_modules: list[str] | None = None  # None: every projection of attention and MLP.
    preloaded: dict[str, str] = field(default_factory=dict)  # Name to path.

    @property
    def table_size(self) -> int:
        """vLLM schedules up to ``max_loras`` adapters without counting the pinned ones."""
        return 2 * self.max_loras


@dataclass(frozen=True)
class Speculation:
    method: str  # "ngram", "draft_model" or "eagle"; "verify" for a target whose draft is apart.
    tokens: int
    draft: Checkpoint | None = None
    fused: bool = False
    lookup_min: int = 0
    lookup_max: int = 0


@dataclass(frozen=True)
class Adopted:
    """What a build by one of AWS's backends can do. Its own settings stand."""

    has_logits: bool
    is_greedy: bool  # Its sampler takes no settings.


@dataclass(frozen=True)
class Spec:
    framework: str
    model: Checkpoint
    dtype: str
    max_len: int
    slots: int
    tp: int = 1
    cpu: bool = False
    sampling: str = "exact"  # or "device" or "host"
    paging: Paging | None = None  # None: each slot has a cache line of its own.
    prefill_buckets: list[int] | None = None
    decode_buckets: list[int] | None = None
    scoring_width: int = 0
    speculation: Speculation | None = None
    lora: Lora | None = None
    quantization: str | None = None  # "s8" or "f8e4m3fn": quantize the weights while loading.
    overrides: dict[str, Any] = field(default_factory=dict)  # The library's own settings.
    taps: list[str] = field(default_factory=list)  # Modules whose outputs the graphs return too.
    adopted: Adopted | None = None
    # After a fallback, the draft model gives up the sampler and the kernel that its target has.
    plain_draft: bool = False
    build: str | None = None  # The folder of a part's compiled graphs, once there is one.
    graph_version: int | None = None  # Of our graph code in that build. None means the newest.

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def lookahead(self) -> int:
        return self.speculation.tokens if self.speculation else 0

    @property
    def verify_width(self) -> int:
        """Tokens that a row of the graph for speculation or scoring takes. 0 without one."""
        return self.lookahead + 1 if self.speculation else self.scoring_width

    @property
    def lora_modules(self) -> list[str] | None:
        """The kinds of layer that get adapters. None means every projection."""
        return self.lora.target_modules if self.lora else None

    @property
    def is_fused(self) -> bool:
        return bool(self.speculation and self.speculation.fused)

    @property
    def draft(self) -> Checkpoint:
        assert self.speculation and self.speculation.draft
        return self.speculation.draft

    def for_draft(self) -> Spec:
        """The draft model as a model of its own."""
        overrides = {key: self.overrides[key] for key in _DRAFT_OVERRIDES if key in self.overrides}
        plain = replace(self, paging=None, speculation=None, lora=None, quantization=None)
        sampling = "host" if self.plain_draft and self.sampling == "host" else "device"
        if self.plain_draft and self.overrides.get("attn_kernel_enabled") is False:
            overrides["attn_kernel_enabled"] = False
        return replace(plain, model=self.draft, sampling=sampling, overrides=overrides)

    def parts(self) -> dict[Part, Spec]:
        """A Spec for each part. EAGLE's one graph counts as the target."""
        if not self.speculation or self.speculation.method != "draft_model":
            return {Part.TARGET: self}
        target = replace(self, speculation=Speculation("verify", self.lookahead))
        fused = {Part.FUSED: self} if self.is_fused else {}
        return {Part.TARGET: target, Part.DRAFT: self.for_draft(), **fused}

    @property
    def target(self) -> Spec:
        return self.parts()[Part.TARGET]

    @property
    def block_size(self) -> int:
        """The block that vLLM's scheduler counts in. For a slot cache, a whole sequence."""
        return self.paging.block_size if self.paging else self.max_len + self.lookahead

    @property
    def num_blocks(self) -> int:
        """A slot cache has one over: V1's null block, or the free one that V0's decodes want."""
        return self.paging.num_blocks if self.paging else self.slots + 1

    def require_blocks(self, on_device: int, on_host: int) -> None:
        if (on_device, on_host) != (self.num_blocks, 0):
            raise ValueError(
                f"The graphs are built for {self.num_blocks} device blocks and no host blocks, "
                f"not {on_device} and {on_host}. Size the cache with max_num_seqs."
            )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Spec:
        parts = {**data, "model": Checkpoint(**data["model"])}
        if paging := data["paging"]:
            parts["paging"] = Paging(**paging)
        if adopted := data["adopted"]:
            parts["adopted"] = Adopted(**adopted)
        if lora := data["lora"]:
            parts["lora"] = Lora(**lora)
        if speculation := data["speculation"]:
            draft = speculation["draft"] and Checkpoint(**speculation["draft"])
            parts["speculation"] = Speculation(**{**speculation, "draft": draft})
        return cls(**parts)
