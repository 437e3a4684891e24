"""What the engine would make of a model on some number of cores, stages and hosts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from vllm_neuron.cli.plan import speed
from vllm_neuron.cli.plan.place import Place
from vllm_neuron.cli.plan.reading import Wanted
from vllm_neuron.cli.plan.speed import Request
from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint, most_instructions
from vllm_neuron.frameworks.memory.loaded_graphs import LOAD_LIMIT, MOST_INSTRUCTIONS
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.machine import cores
from vllm_neuron.machine.instances import Instance
from vllm_neuron.settings import (
    cache,
    framework,
    memory_budget,
    paging,
    pipeline,
    precision,
    sizing,
)
from vllm_neuron.settings.paging import HOST_SHARE


@dataclass
class Option:
    """What one layout would give, or the ``problem`` that rules it out.

    The fields are the keys that --json prints. Bytes are those of a pipeline's fullest stage.
    """

    tensor_parallel_size: int
    framework: str | None = None
    weight_type: str | None = None
    max_model_len: int = 0
    max_num_seqs: int = 0
    weight_bytes_per_core: int = 0
    cache_bytes_per_core: int = 0
    graph_bytes_per_core: int = 0
    floor_ms: float = 0  # The time to read a core's weights and its running sequences' cache once.
    problem: str | None = None
    lacks_memory: bool = False
    num_blocks: int | None = None  # A slot cache has none.
    block_size: int | None = None
    divides_cache: bool = False  # Whether cores that would copy the cache divide it instead.
    cached_tokens: int = 0  # How many of the sequences' tokens one replica's cache holds at once.
    may_preempt: bool = False  # Whether that is less than the sizes call for.
    is_cut: bool = False  # Whether a size that the user left open is below the usual one.
    why_not_longer: str | None = None  # Why a length that was left open is not the model's own.
    names_batch: bool = False  # Whether max_num_seqs is chosen for the goal, not by the engine.
    has_few_buckets: bool = False  # Whether it fits only with as few graphs as possible.
    spare_bytes_per_core: int = 0  # What the tensors and the graphs leave of a core.
    is_tight: bool = False
    has_large_graphs: bool = False  # Whether one may exceed the compiler's limit on instructions.
    pipeline_parallel_size: int = 1
    layers_by_stage: list[int] = field(default_factory=list)
    hosts: int = 1
    replicas: int = 1
    idle_cores: int = 0  # On each host.
    visible_cores: str | None = None  # Those that it uses, if it may not use the whole instance.
    host_weight_bytes: int = 0  # What all the workers of one host load.
    host_cache_bytes: int = 0  # What they keep there of their caches.
    # The rest is for all replicas together, and only for a model that generates text.
    conversations: int = 0  # How many of max_model_len tokens the caches hold.
    typical_conversations: int = 0
    running: int = 0  # How many of the typical ones decode at once.
    first_token_ms: float | None = None
    token_ms: float | None = None
    tokens_per_second: float | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it holds all the sequences that were wanted, and all graphs."""
        return not (self.problem or self.is_cut or self.may_preempt or self.has_few_buckets)

    @property
    def workers(self) -> int:
        """The number of processes on each host that drive cores."""
        return self.replicas * self.pipeline_parallel_size // self.hosts

    def strains_host(self, machine: Instance) -> bool:
        held = self.host_weight_bytes + self.host_cache_bytes
        return held > HOST_SHARE * (machine.host_gib << 30)


class Sizer:
    """Runs the engine's sizing for each layout that it is asked about, once."""

    def __init__(self, wanted: Wanted, request: Request) -> None:
        self.wanted, self.request = wanted, request
        self._known: dict[tuple[int, int, int | None], tuple[Option, Spec | None]] = {}
        self._timed: dict[tuple[int, int, int | None], speed.Speed | None] = {}

    def sizes(self, tp: int, stages: int = 1, batch: int | None = None) -> Option:
        """Returns one replica, without the speeds, which take time to estimate."""
        if (key := (tp, stages, batch)) not in self._known:
            self._known[key] = self._sized(*key)
        return self._known[key][0]

    def option(
        self,
        place: Place,
        tp: int,
        stages: int = 1,
        hosts: int = 1,
        replicas: int | None = None,
        batch: int | None = None,
    ) -> Option:
        """Without a number of ``replicas``, as many as there is room for fill one host."""
        groups = place.groups(tp)
        if versions.IS_V0 or hosts > 1:  # That release has no replicas.
            replicas = replicas or 1
        replicas = replicas or max(len(groups) // stages, 1)
        workers = replicas * stages // hosts
        if tp not in place.machine.degrees:
            return Option(tp, problem=f"The chips of {place.instance} form no group of {tp} cores.")
        if workers > len(groups):
            problem = f"There is room for {len(groups)} groups of {tp} cores, not for {workers}."
            return Option(tp, problem=problem)
        if (one := self.sizes(tp, stages, batch)).problem:
            return one
        used = range(groups[0][0], groups[workers - 1].stop)
        option = replace(
            one,
            hosts=hosts,
            replicas=replicas,
            idle_cores=len(place.cores) - len(used),
            visible_cores=None if place.is_whole else cores.spelt(used),
            host_weight_bytes=one.weight_bytes_per_core * len(used),
            host_cache_bytes=self.wanted.spec.offload_bytes * replicas,
            conversations=one.conversations * replicas,
            typical_conversations=one.typical_conversations * replicas,
            running=one.running * replicas,
        )
        if times := self._speed((tp, stages, batch)):
            option.first_token_ms = round(times.first_token_ms)
            option.token_ms = round(times.token_ms, 1)
            rate = times.tokens_per_second * replicas
            option.tokens_per_second = round(rate) if rate >= 10 else float(f"{rate:.2g}")
        return option

    def in_one_stage(self, tp: int) -> Footprint | None:
        """Returns what a pipeline's stages would divide, or None if ``tp`` cores cannot run it."""
        spec = replace(self.wanted.spec, framework=STATIC, tp=tp, takes_media=False, stages=[])
        if framework.why_unsupported(spec):
            return None
        if self.wanted.flags.get("enable_prefix_caching") is False:
            return Footprint.of(spec)
        smallest = paging.forms(spec, self.wanted.flags)[-1]
        blocks = paging.wanted_blocks(smallest, self.wanted.flags)
        return Footprint.of(paging.with_blocks(smallest, blocks))

    def _speed(self, key: tuple[int, int, int | None]) -> speed.Speed | None:
        one, spec = self._known[key]
        if key not in self._timed and spec and spec.task.generates:
            hits = bool(spec.paging) and self.wanted.flags.get("enable_prefix_caching", True)
            self._timed[key] = speed.of(spec, self.request.within(spec.max_len), one.running, hits)
        return self._timed.get(key)

    def _sized(self, tp: int, stages: int, batch: int | None) -> tuple[Option, Spec | None]:
        wanted = self.wanted.with_batch(batch) if batch else self.wanted
        flags, takes_media = wanted.flags, wanted.spec.takes_media and stages == 1
        asked = replace(wanted.spec, tp=tp, takes_media=takes_media, stages=[])
        try:
            if stages > 1:
                pipeline.refuse_flags(flags | {"pipeline_parallel_size": stages, "nnodes": 1})
            asked = pipeline.with_stages(asked, stages)
            decision = sizing.sized(
                asked, flags, wanted.frameworks, not versions.IS_V0, longest=wanted.longest
            )
        except UnsupportedError as error:
            lacks_memory = isinstance(error, DoesNotFitError)
            return Option(tp, problem=str(error), lacks_memory=lacks_memory), None
        spec = decision.spec
        usual = cache.with_default_slots(replace(asked, framework=spec.framework), flags)
        footprint = Footprint.of(spec)
        spare, running = (
            LOAD_LIMIT - footprint.with_graphs,
            paging.without_spare_blocks(spec, flags),
        )
        read = footprint if running == spec else Footprint.of(running)
        option = Option(
            tensor_parallel_size=tp,
            framework=spec.framework,
            # NxDI's Spec has the quantization among its overrides, so we read the one from before.
            weight_type=precision.weight_type(asked),
            max_model_len=spec.max_len,
            max_num_seqs=spec.slots,
            weight_bytes_per_core=footprint.weights,
            cache_bytes_per_core=footprint.cache,
            graph_bytes_per_core=footprint.graphs,
            floor_ms=round(speed.floor_ms(read.total), 2),
            num_blocks=spec.num_blocks if spec.paging else None,
            block_size=spec.block_size if spec.paging else None,
            divides_cache=paging.is_divided(spec),
            cached_tokens=paging.running_tokens(spec),
            may_preempt=bool(spec.paging) and spec.num_blocks < paging.wanted_blocks(spec, flags),
            is_cut=spec.max_len < usual.max_len or spec.slots < usual.slots,
            why_not_longer=decision.why_not_longer,
            names_batch=bool(batch),
            has_few_buckets=spec.few_buckets,
            spare_bytes_per_core=spare,
            is_tight=spare < memory_budget.margin(spec, footprint),
            has_large_graphs=most_instructions(spec) > MOST_INSTRUCTIONS,
            pipeline_parallel_size=stages,
            layers_by_stage=spec.stages,
        )
        if spec.task.generates:
            typical = speed.conversations(spec, min(self.request.length, spec.max_len))
            option.conversations = speed.conversations(spec, spec.max_len)
            option.typical_conversations, option.running = typical, min(typical, spec.slots)
        return option, spec
