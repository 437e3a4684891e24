"""What the engine would make of a model on some number of cores, stages and hosts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from vllm_neuron.cli.plan import speed
from vllm_neuron.cli.plan.reading import Wanted
from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.memory.loaded_graphs import LOAD_LIMIT
from vllm_neuron.frameworks.registry import FRAMEWORKS, MAIN_SDK, STATIC
from vllm_neuron.machine.instances import Instance
from vllm_neuron.settings import (
    cache,
    environment,
    framework,
    memory_budget,
    paging,
    pipeline,
    precision,
    sizing,
)
from vllm_neuron.settings.paging import HOST_SHARE

# The plan is for another machine, so what is installed on this one does not count.
_IN_MAIN_SDK = [name for name, entry in FRAMEWORKS.items() if entry.sdk == MAIN_SDK]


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
    conversations: int = 0  # How many of max_model_len tokens all replicas' caches hold together.
    cached_tokens: int = 0  # How many of the sequences' tokens the cache holds at once.
    is_cut: bool = False  # Whether a size that the user left open is below its default.
    has_few_buckets: bool = False  # Whether it fits only with as few graphs as possible.
    spare_bytes_per_core: int = 0  # What the tensors and the graphs leave of a core.
    is_tight: bool = False
    pipeline_parallel_size: int = 1
    layers_by_stage: list[int] = field(default_factory=list)
    hosts: int = 1
    replicas: int = 1
    idle_cores: int = 0  # On each host.
    host_weight_bytes: int = 0  # What all the workers of one host load.
    # These estimates are None for a model that generates no text.
    token_ms: float | None = None
    tokens_per_second: float | None = None  # Of all replicas together.

    @property
    def may_preempt(self) -> bool:
        return self.cached_tokens < self.max_model_len * self.max_num_seqs

    @property
    def is_whole(self) -> bool:
        """Whether it holds all the sequences that were wanted, in full and with all graphs."""
        return not (self.problem or self.is_cut or self.may_preempt or self.has_few_buckets)

    def strains_host(self, machine: Instance) -> bool:
        return self.host_weight_bytes > HOST_SHARE * (machine.host_gib << 30)


class Sizer:
    """Runs the engine's sizing for each layout that it is asked about, once."""

    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted
        self._known: dict[tuple[int, int, int | None], Option] = {}

    def option(
        self, machine: Instance, tp: int, hosts: int = 0, sequences: int | None = None
    ) -> Option:
        """With ``hosts``, a pipeline's stages fill that many. Otherwise replicas fill one."""
        workers = machine.cores // tp
        key = tp, workers * hosts or 1, sequences
        if key not in self._known:
            self._known[key] = self._sized(*key)
        option = self._known[key]
        if option.problem:
            return option
        if versions.IS_V0:  # This release has no replicas.
            workers = 1
        replicas = 1 if hosts else workers
        rate = option.token_ms and round(replicas * option.max_num_seqs * 1e3 / option.token_ms)
        return replace(
            option,
            hosts=hosts or 1,
            replicas=replicas,
            conversations=option.conversations * replicas,
            idle_cores=machine.cores - workers * tp,
            host_weight_bytes=option.weight_bytes_per_core * tp * workers,
            tokens_per_second=rate,
        )

    def in_one_stage(self, tp: int) -> Footprint | None:
        """Returns what a pipeline's stages would divide, or None if ``tp`` cores cannot run it."""
        spec = replace(self.wanted.spec, framework=STATIC, tp=tp, takes_media=False)
        if framework.why_unsupported(spec):
            return None
        if self.wanted.flags.get("enable_prefix_caching") is False:
            return Footprint.of(spec)
        smallest = paging.forms(spec, self.wanted.flags)[-1]
        blocks = paging.blocks_for(spec.slots, smallest, self.wanted.flags)
        return Footprint.of(paging.with_blocks(smallest, blocks))

    def _sized(self, tp: int, stages: int, sequences: int | None) -> Option:
        wanted = self.wanted
        if sequences:
            wanted = wanted.with_sizes(wanted.spec.max_len, sequences)
        asked = replace(wanted.spec, tp=tp, takes_media=wanted.spec.takes_media and stages == 1)
        try:
            asked = pipeline.with_stages(asked, stages)
            spec = _as_the_engine(asked, wanted)
            slots = cache.with_default_slots(replace(asked, framework=spec.framework), wanted.flags)
            is_cut = spec.max_len < asked.max_len or spec.slots < slots.slots
            named = wanted.with_sizes(spec.max_len, spec.slots)
            if named.flags != wanted.flags:
                # The line names these sizes, and another framework or cache may suit them better.
                sizes = replace(asked, max_len=spec.max_len, slots=spec.slots)
                spec = _as_the_engine(sizes, named)
        except UnsupportedError as error:
            return Option(tp, problem=str(error), lacks_memory=isinstance(error, DoesNotFitError))
        footprint = Footprint.of(spec)
        spare, running = (
            LOAD_LIMIT - footprint.with_graphs,
            paging.without_spare_blocks(spec, wanted.flags),
        )
        read = footprint if running == spec else Footprint.of(running)
        token_ms = speed.token_ms(spec) if spec.task.generates else None
        return Option(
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
            conversations=int(paging.sequences_held(spec)) if spec.task.generates else 0,
            cached_tokens=paging.running_tokens(spec),
            is_cut=is_cut,
            has_few_buckets=spec.few_buckets,
            spare_bytes_per_core=spare,
            is_tight=spare < memory_budget.margin(spec, footprint),
            pipeline_parallel_size=stages,
            layers_by_stage=spec.stages,
            token_ms=token_ms and round(token_ms, 1),
        )


def _as_the_engine(spec: Spec, wanted: Wanted) -> Spec:
    named = environment.FRAMEWORK.get()
    user_args: dict[str, Any] = wanted.flags | {"override_neuron_config": {}}
    return sizing.sized(
        spec, user_args, [named] if named else _IN_MAIN_SDK, not versions.IS_V0
    ).spec
