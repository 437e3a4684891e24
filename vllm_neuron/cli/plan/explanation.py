"""Puts the options into a table, and explains the chosen one in sentences."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from vllm_neuron.cli.output import table
from vllm_neuron.cli.plan.choosing import MERITS
from vllm_neuron.cli.plan.options import Option
from vllm_neuron.cli.plan.place import Place
from vllm_neuron.cli.plan.reading import Wanted
from vllm_neuron.cli.plan.speed import Request
from vllm_neuron.compat import versions
from vllm_neuron.frameworks.memory.footprint import gib
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.settings.flag_names import flag_of
from vllm_neuron.towers.registry import tower_of

_SHORT_NAMES: dict[str | None, str] = {NXDI: "NxDI", TNX: "TNX", STATIC: "static"}


def degrees(options: list[Option]) -> Any:
    """A column that no row has a value for is left out."""
    shown = {
        heading: name
        for heading, (name, _) in MERITS.items()
        if any(getattr(each, name) for each in options)
    }
    rows = [
        (each.tensor_parallel_size, "", "does not fit" if each.lacks_memory else "not valid")
        if each.problem
        else (
            each.tensor_parallel_size,
            each.replicas,
            _SHORT_NAMES[each.framework],
            *(getattr(each, name) or "" for name in shown.values()),
        )
        for each in options
    ]
    return table(["Cores", "Replicas", "Framework", *shown], rows)


def typical(request: Request) -> str:
    cached = f", of which {request.cached_tokens} are cached," * bool(request.cached_tokens)
    return (
        f"A typical request has {request.input_tokens} input tokens{cached} and "
        f"{request.output_tokens} output tokens. --input-tokens and --output-tokens change that."
    )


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
    elif wanted.why_no_media:
        yield f"It is served without its tower, because {wanted.why_no_media}."
    if not spec.task.generates:
        yield f"It is served to {'classify' if spec.model.classifier else 'embed'} text."
    if option.why_not_longer:
        yield (
            f"The model takes {wanted.longest} tokens, and this layout {option.max_model_len}, "
            f"because {option.why_not_longer}."
        )
    if option.conversations:
        whose = f"The caches of its {option.replicas} replicas hold"
        divided = " Cores that share a key head divide its cache by position."
        yield (
            f"{whose if option.replicas > 1 else 'Its cache holds'} "
            f"{_counted(option.conversations, 'whole conversation')} of {option.max_model_len} "
            f"tokens, or {_counted(option.typical_conversations, 'typical one')}."
            f"{divided * option.divides_cache}"
        )
    if option.token_ms:
        yield (
            f"Estimated, with {_counted(option.running, 'typical request')} running: "
            f"{option.first_token_ms} ms to the first token, {option.token_ms} ms for each further "
            f"one, and {option.tokens_per_second} tokens a second in all."
        )
    if names := ", ".join(map(flag_of, wanted.line.server_flags)):
        yield f"These are not flags of the engine, and are passed on unchecked: {names}."


def warnings(wanted: Wanted, option: Option, place: Place) -> dict[str, str]:
    """Returns a sentence for each thing that the user may not expect, by a name for programs."""
    found, machine = {}, place.machine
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
            f"{option.max_model_len} tokens. If it fails to load, the engine compiles again with "
            "fewer blocks or graphs. A lower --max-model-len makes that less likely."
        )
    if option.has_large_graphs:
        found["compiler_limit"] = (
            "A graph may have more instructions than the compiler takes, and the engine would then "
            "fall back to slower ones. More cores or a lower --max-model-len make them smaller."
        )
    if option.strains_host(machine):
        found["host_memory"] = (
            f"The weights pass through {machine.host_gib} GiB of host memory. "
            + ("Lower --kv-offloading-size." if option.host_cache_bytes else "Add swap.")
        )
    if option.idle_cores:
        cause = "Another replica does not fit on them"
        if "data_parallel_size" in wanted.line.flags:
            cause = "--data-parallel-size asks for no more replicas"
        elif versions.IS_V0 and option.idle_cores >= option.tensor_parallel_size:
            cause = "Replicas need vLLM 0.13 or later"
        found["idle_cores"] = (
            f"It leaves {option.idle_cores} of the {len(place.cores)} cores idle. {cause}."
        )
    return found


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
