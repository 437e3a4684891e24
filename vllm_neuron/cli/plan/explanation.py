"""Puts the options into a table, and explains the chosen one in sentences."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from vllm_neuron.cli.output import table
from vllm_neuron.cli.plan.options import Option
from vllm_neuron.cli.plan.reading import Wanted
from vllm_neuron.compat import versions
from vllm_neuron.frameworks.memory.footprint import gib
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.machine.instances import Instance
from vllm_neuron.towers.registry import tower_of

_SHORT_NAMES: dict[str | None, str] = {NXDI: "NxDI", TNX: "TNX", STATIC: "static"}
_HEADER = "Cores Framework Length Seqs Weights Cache Holds ms/token Tokens/s".split()


def degrees(options: list[Option]) -> Any:
    rows = [
        (each.tensor_parallel_size, "does not fit" if each.lacks_memory else "not valid")
        if each.problem
        else (
            each.tensor_parallel_size,
            _SHORT_NAMES[each.framework],
            each.max_model_len,
            each.max_num_seqs,
            gib(each.weight_bytes_per_core),
            gib(each.cache_bytes_per_core),
            each.conversations or "",
            each.token_ms or "",
            each.tokens_per_second or "",
        )
        for each in options
    ]
    return table(_HEADER, rows)


def described(wanted: Wanted, option: Option) -> Iterator[str]:
    spec, tp = wanted.spec, option.tensor_parallel_size
    if option.layers_by_stage:
        yield (
            f"It is a pipeline of {option.pipeline_parallel_size} stages of {tp} cores on "
            f"{_counted(option.hosts, 'host')}. The stages hold "
            f"{', '.join(map(str, option.layers_by_stage))} layers."
        )
    unpacked = "are unpacked on the host, and " if spec.model.stored_format else ""
    yield (
        f"It runs on {option.framework}. Its weights {unpacked}are held as {option.weight_type}, "
        f"in {'up to ' * bool(option.layers_by_stage)}{gib(option.weight_bytes_per_core)} on "
        f"{f'each of {tp} cores' if tp > 1 else 'one core'}."
    )
    if option.framework == STATIC:
        yield "Those are our own static graphs, which the Neuron compiler has not seen."
    if spec.takes_media and option.layers_by_stage:
        yield "A pipeline takes only text."
    elif spec.takes_media:
        kind = tower_of(spec.model).kind
        yield f"That counts its {kind} tower, of which every core holds a copy."
    elif wanted.lacks_processor:
        yield "It has no preprocessor_config.json, so it is served without its tower."
    if not spec.task.generates:
        yield f"It is served to {'classify' if spec.model.classifier else 'embed'} text."
    is_default = "max_model_len" not in wanted.flags and not option.is_cut
    if is_default and (wanted.longest or 0) > option.max_model_len:
        yield (
            f"The length of {option.max_model_len} tokens is the default. The model takes "
            f"{wanted.longest}, which --max-model-len can ask for."
        )
    if option.conversations:
        whose = f"The caches of its {option.replicas} replicas hold"
        divided = " Cores that share a key head divide its cache by position."
        yield (
            f"{whose if option.replicas > 1 else 'Its cache holds'} "
            f"{_counted(option.conversations, 'whole conversation')} of {option.max_model_len} "
            f"tokens.{divided * option.divides_cache}"
        )
    if option.token_ms:
        each = f" in each of {option.replicas} replicas" * (option.replicas > 1)
        yield (
            f"Estimated: {option.token_ms} ms a token, and {option.tokens_per_second} tokens a "
            f"second with {_counted(option.max_num_seqs, 'sequence')} running{each}."
        )


def warnings(wanted: Wanted, option: Option, machine: Instance) -> dict[str, str]:
    """Returns a sentence for each thing that the user may not expect, by a name for programs."""
    found = {}
    sizes = f"{_counted(option.max_num_seqs, 'sequence')} of {option.max_model_len} tokens"
    if option.is_cut:
        shorter = option.max_model_len < wanted.spec.max_len
        what = f"length was cut from {wanted.spec.max_len}" if shorter else "batch was cut"
        found["cut"] = f"The {what} to fit in memory, which leaves {sizes}."
    if option.may_preempt:
        found["preemption"] = (
            f"The cache holds {option.cached_tokens} tokens, which is less than {sizes}. Requests "
            "wait or are computed again when it is full."
        )
    if option.has_few_buckets:
        found["few_buckets"] = (
            "It fits only with as few graphs as possible, so short sequences are padded much more."
        )
    if option.is_tight:
        found["device_memory"] = (
            f"Memory is tight: {gib(option.spare_bytes_per_core)} is left on a core beside an "
            f"estimated {gib(option.graph_bytes_per_core)} for the graphs and their activations at "
            f"{option.max_model_len} tokens. If the model fails to load, use more cores or a lower "
            "--max-model-len."
        )
    if option.strains_host(machine):
        found["host_memory"] = (
            f"The weights pass through {machine.host_gib} GiB of host memory. Add swap."
        )
    if option.idle_cores:
        cause = (
            "Replicas need vLLM 0.13 or later"
            if versions.IS_V0 and option.idle_cores >= option.tensor_parallel_size
            else f"They are too few for another group of {option.tensor_parallel_size}"
        )
        found["idle_cores"] = (
            f"It leaves {option.idle_cores} of the {machine.cores} cores idle. {cause}."
        )
    return found


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
