"""The Spec, which holds every setting that a Device is built from."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from typing import Any

from vllm_neuron.model.checkpoint import Checkpoint, Task

# The steps of the fallback chain. The compile cache stores these names.
PLAIN_GRAPHS = "plain graphs"
SLOT_CACHE = "slot cache"
NO_ATTENTION_KERNEL = "no attention kernel"
SEPARATE_DRAFT = "separate draft"
HOST_SAMPLING = "host sampling"
OTHER_FRAMEWORK = "other framework"
HOST_TOWER = "host tower"
SHORTER_PREFILL = "shorter prefill"
HIGH_INSTRUCTION_LIMIT = "high instruction limit"
FEWER_BLOCKS = "fewer blocks"
FEW_BUCKETS = "few buckets"
FEWER_SEQUENCES = "fewer sequences"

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
    VISION = "vision"


@dataclass(frozen=True)
class Paging:
    """The layout of a paged cache."""

    block_size: int
    num_blocks: int
    chunk: int  # The scheduler's token budget for a step. No prefill graph needs to be longer.


@dataclass(frozen=True)
class Lora:
    max_loras: int
    max_rank: int
    # None means every projection of attention and of the MLP.
    target_modules: list[str] | None = None
    # The path of each adapter, by its name.
    preloaded: dict[str, str] = field(default_factory=dict)

    @property
    def table_size(self) -> int:
        """The number of rows in the device's adapter table.

        Up to ``max_loras`` adapters may be pinned, and vLLM schedules up to ``max_loras`` adapters
        without counting the pinned ones.
        """
        return 2 * self.max_loras


@dataclass(frozen=True)
class Speculation:
    # One of "ngram", "draft_model", "eagle" and "eagle3". It is "verify" in the Spec of a target
    # whose draft model is a separate part.
    method: str
    tokens: int  # The most draft tokens that one step checks.
    draft: Checkpoint | None = None
    fused: bool = False  # Whether one graph holds both the draft model and the target.
    # The shortest and the longest n-gram that prompt lookup matches.
    lookup_min: int = 0
    lookup_max: int = 0


@dataclass(frozen=True)
class Adopted:
    """What a build that one of AWS's backends made can do.

    The settings that were saved with such a build are used instead of our defaults.
    """

    has_logits: bool
    is_greedy: bool  # Whether its sampler ignores a request's settings and is always greedy.


@dataclass(frozen=True)
class Spec:
    """The model, and every setting that a framework needs to compile and load it."""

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
    prefill_buckets: list[int] | None = None
    decode_buckets: list[int] | None = None
    scoring_width: int = 0  # The tokens in a row of the graph for prompt logprobs, or 0 if not set.
    speculation: Speculation | None = None
    lora: Lora | None = None
    # If this is "s8" or "f8e4m3fn", the weights are quantized to that type while they load.
    quantization: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # The library's own settings.
    taps: list[str] = field(default_factory=list)  # Modules whose outputs the graphs return too.
    takes_images: bool = False
    takes_prompt_embeds: bool = False
    suppressed_tokens: list[int] = field(default_factory=list)  # No request may generate these.
    is_tower: bool = False  # Whether this is the part that holds the vision tower alone.
    adopted: Adopted | None = None
    # The fallback chain sets this. The draft model then does without the device's sampler or the
    # attention kernel whenever its target does.
    plain_draft: bool = False
    # The fallback chain sets this too. The graphs then do without the exact sampler of
    # sampling/in_graph.py and our other additions. On NxDI, they are the library's own.
    plain_graphs: bool = False
    # Whether to load as few graphs as can serve every length, because the usual ones do not fit.
    # Buckets that the user chose stay as they are.
    few_buckets: bool = False
    # The fallback chain sets this to let the compiler make graphs with more instructions.
    high_instruction_limit: bool = False
    host_tower: bool = False  # The fallback chain sets this to run the vision tower on the host.
    # Whether the child uses the transformers 5 that is installed beside the SDK's transformers 4.
    newer_transformers: bool = False
    build: str | None = None  # The folder of a part's compiled graphs, once there is one.
    # In a pipeline, the number of layers in each stage. Every stage has ``tp`` cores of its own.
    stages: list[int] = field(default_factory=list)
    stage: int | None = None  # Which stage this Spec is for. None means the whole model.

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

    def by_stage(self) -> list[Spec]:
        """Returns a Spec for each stage of a whole pipeline, and otherwise just this one."""
        if not self.stages or self.stage is not None:
            return [self]
        return [replace(self, stage=index) for index in range(len(self.stages))]

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def lookahead(self) -> int:
        """The most draft tokens that one step checks, or 0 without speculation."""
        return self.speculation.tokens if self.speculation else 0

    @property
    def verify_width(self) -> int:
        """The tokens in a row of the graph for speculation or scoring, or 0 if neither is set."""
        return self.lookahead + 1 if self.speculation else self.scoring_width

    @property
    def lora_modules(self) -> list[str] | None:
        """The kinds of layer that get adapters. None means every projection."""
        return self.lora.target_modules if self.lora else None

    @property
    def takes_vectors(self) -> bool:
        """Whether the decoder's graphs can take vectors in place of tokens."""
        return self.takes_images or self.takes_prompt_embeds

    @property
    def is_fused(self) -> bool:
        return bool(self.speculation and self.speculation.fused)

    @property
    def is_eagle(self) -> bool:
        return bool(self.speculation and self.speculation.method in ("eagle", "eagle3"))

    @property
    def draft(self) -> Checkpoint:
        assert self.speculation and self.speculation.draft
        return self.speculation.draft

    def for_draft(self) -> Spec:
        """Returns a Spec that describes the draft model as a model of its own."""
        overrides = {key: self.overrides[key] for key in _DRAFT_OVERRIDES if key in self.overrides}
        plain = replace(self, paging=None, speculation=None, lora=None, quantization=None)
        plain = replace(plain, takes_images=False, takes_prompt_embeds=False)
        sampling = "host" if self.plain_draft and self.sampling == "host" else "device"
        if self.plain_draft and self.overrides.get("attn_kernel_enabled") is False:
            overrides["attn_kernel_enabled"] = False
        return replace(plain, model=self.draft, sampling=sampling, overrides=overrides)

    def parts(self) -> dict[Part, Spec]:
        """Returns a Spec for each part. EAGLE has only one part, which counts as the target."""
        vision = {}
        if self.takes_images:  # Few settings change the tower, so few enter its build's key.
            sizes = self.framework, self.model, self.dtype, self.max_len, 1, self.tp, self.cpu
            tower = Spec(*sizes, is_tower=True, newer_transformers=self.newer_transformers)
            if self.host_tower:  # Many CPUs are slow in 16 bits.
                tower = replace(tower, cpu=True, tp=1, dtype="float32")
            vision[Part.VISION] = tower
        if not self.speculation or self.speculation.method != "draft_model":
            return {Part.TARGET: self, **vision}
        target = replace(self, speculation=Speculation("verify", self.lookahead))
        fused = {Part.FUSED: self} if self.is_fused else {}
        return {Part.TARGET: target, Part.DRAFT: self.for_draft(), **fused, **vision}

    def compiled_parts(self) -> dict[Part, Spec]:
        """Returns the parts that need a build, which those on the host do not."""
        return {name: part for name, part in self.parts().items() if not part.cpu}

    @property
    def target(self) -> Spec:
        return self.parts()[Part.TARGET]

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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Spec:
        members = {**data, "model": Checkpoint(**data["model"])}
        if paging := data["paging"]:
            members["paging"] = Paging(**paging)
        if adopted := data["adopted"]:
            members["adopted"] = Adopted(**adopted)
        if lora := data["lora"]:
            members["lora"] = Lora(**lora)
        if speculation := data["speculation"]:
            draft = speculation["draft"] and Checkpoint(**speculation["draft"])
            members["speculation"] = Speculation(**{**speculation, "draft": draft})
        return cls(**members)


GraphSpec = Spec
