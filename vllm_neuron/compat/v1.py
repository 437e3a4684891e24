"""The types of the V1 engine that differ between its releases."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.locality import Locality

_GROUP = "neuron."  # A placeholder layer's name is this and its group's index.
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(ModelRunnerOutput)}
_STATS_FIELDS = [field.name for field in dataclasses.fields(SchedulerStats)]


@dataclasses.dataclass
class NeuronSchedulerStats(SchedulerStats):
    """vLLM's statistics of a step and ours, on their way to the process that serves /metrics."""

    neuron_stats: tuple[str, dict[str, Any]] | None = None  # With the served model's name.


class NeuronEngineCoreOutputs(EngineCoreOutputs):
    """The type to decode, because vLLM's decoder drops any field that its type lacks."""

    scheduler_stats: NeuronSchedulerStats | None = None


def with_our_stats(theirs: Any, model: str, stats: dict[str, Any]) -> NeuronSchedulerStats:
    fields = {name: getattr(theirs, name) for name in _STATS_FIELDS}
    return NeuronSchedulerStats(**fields, neuron_stats=(model, stats))


class Lost(NamedTuple):
    """A request that got no token, because the cache has lost more than it has blocks for."""

    must_preempt: bool  # Otherwise it has been preempted since the step was scheduled.
    had_bad_hit: bool  # Whether it could not even start from its prefix hit.


class StepOutput(ModelRunnerOutput):
    """vLLM's output of a step, with more fields that ``v1/scheduler.py`` reads.

    ``failures`` maps the id of each request that failed to the cause. ``stats`` holds our metrics.
    ``reused`` has, for each new request, the number of tokens that were not computed again.
    ``stale_blocks`` do not hold what the prefix cache takes them to. Under async scheduling,
    ``drafts`` are a draft head's DraftTokenIds, or None while drafting does not pay.
    """

    drafts: Any = None
    lost: Mapping[str, Lost] = MappingProxyType({})
    stale_blocks: Collection[int] = ()
    reused: dict[str, int]
    failures: dict[str, str]
    stats: dict[str, Any] | None


def step_output(
    request_ids: list[str],
    failures: dict[str, str],
    stats: dict[str, Any] | None = None,
    reused: dict[str, int] | None = None,
    **fields: Any,
) -> StepOutput:
    if "req_id_to_index" in _OUTPUT_FIELDS:  # 0.35 no longer has this field.
        fields["req_id_to_index"] = {each: index for index, each in enumerate(request_ids)}
    empty: dict[str, Any] = {"sampled_token_ids": [], "logprobs": None, "prompt_logprobs_dict": {}}
    # In 0.13, these fields have no defaults.
    output = StepOutput(req_ids=request_ids, **{**empty, "pooler_output": [], **fields})
    output.failures, output.stats, output.reused = failures, stats, reused or {}
    return output


def set_cached_tokens(request: Any, count: int) -> int:
    """Sets how many of a request's prompt tokens are reported as cached.

    It returns how many of those the device had. The rest, which are the last, came from the host.
    """
    if not hasattr(request, "prefill_stats"):
        from_host = request.num_external_computed_tokens
        local = min(count, request.num_cached_tokens - from_host) if from_host else count
        request.num_cached_tokens, request.num_external_computed_tokens = count, count - local
        return local
    if not (stats := request.prefill_stats):  # This is 0.35's form.
        return count
    local = min(count, stats.num_local_cached_tokens) if stats.num_external_cached_tokens else count
    stats.set(request.num_prompt_tokens, local, count - local)
    return local


def skip_prefix_cache(request: Any) -> None:
    """Has a request computed from its start whenever it is next admitted."""
    if hasattr(request, "prefix_cache_hit_limit"):  # This is 0.35's form.
        request.prefix_cache_hit_limit = 0
    else:
        request.skip_reading_prefix_cache = True


def grammar_rows(
    grammar: Any, drafts: dict[str, list[int]], most_drafts: int
) -> Iterator[tuple[str, Any]]:
    """Yields each request's id and its rows of a GrammarOutput's bitmask.

    Up to 0.16 a request has one row more than it has scheduled ``drafts``. In 0.35 every request
    has one row more than ``most_drafts``. The bitmask's size tells the two layouts apart, and
    where the sizes are equal, so are the layouts.
    """
    request_ids, bitmask = grammar.structured_output_request_ids, grammar.grammar_bitmask
    has_fixed_stride = len(bitmask) == len(request_ids) * (1 + most_drafts)
    first = 0
    for request_id in request_ids:
        count = 1 + (most_drafts if has_fixed_stride else len(drafts.get(request_id, ())))
        # The rows are copied, because vLLM fills the same array for the next step.
        yield request_id, bitmask[first : first + count].copy()
        first += count


def drafts_before_grammar(scheduler: Any, request: Any, drafts: list[int]) -> int:
    """Returns how many of a request's drafts may be checked without losing its grammar.

    A grammar starts where the thinking ends. Before 0.35, vLLM looks for that end only in a step's
    last token, and masks either all of a step's positions or none. So the drafts stop before the
    token that would end the thinking, and the model can then give it only as the step's last.
    """
    manager, state = scheduler.structured_output_manager, request.structured_output_request
    if not (drafts and state and hasattr(manager, "should_advance")) or state.reasoning_ended:
        return len(drafts)
    has_own_parser = hasattr(manager, "_get_reasoner")  # As in 0.24, each request has one.
    parser = manager._get_reasoner(request) if has_own_parser else manager.reasoner
    if parser is None or manager.enable_in_reasoning:
        return len(drafts)
    tokens = list(request.all_token_ids)
    for count, token in enumerate(drafts):
        tokens.append(token)
        if parser.is_reasoning_end_streaming(tokens, [token]):
            return count
    return len(drafts)


def cache_description(
    block_size: int, groups: Sequence[Locality], least_bytes: int = 1
) -> tuple[dict[str, Any], int]:
    """Returns a placeholder cache layer for each group, and the bytes that one block takes.

    The real cache is on the device. vLLM's scheduler only counts blocks, so one number a token is
    enough, unless it must know how many fit in the host's memory. Then ``least_bytes`` says so.
    """
    sizes = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    sizes["head_size"] = -(
        -least_bytes // kv_cache_interface.AttentionSpec(**sizes).page_size_bytes
    )
    layers = {f"{_GROUP}{index}": _cache_layer(sizes, each) for index, each in enumerate(groups)}
    return layers, kv_cache_interface.AttentionSpec(**sizes).page_size_bytes


def _cache_layer(sizes: dict[str, Any], locality: Locality) -> Any:
    kind, settings = "FullAttention", {}
    if locality.window:
        kind, settings = "SlidingWindow", {"sliding_window": locality.window}
    elif locality.chunk:
        kind, settings = "ChunkedLocalAttention", {"attention_chunk_size": locality.chunk}
    if not hasattr(kv_cache_interface, "KVCacheLayerConfig"):
        return getattr(kv_cache_interface, f"{kind}Spec")(**sizes, **settings)
    manager = getattr(single_type_kv_cache_manager, f"{kind}Manager")
    return manager.layer_config(kv_cache_interface.AttentionSpec(**sizes), **settings)


def group_order(kv_cache_config: Any, count: int) -> list[int]:
    """Returns, for each of our cache groups, the index of its block table among vLLM's."""
    made = [group.layer_names for group in kv_cache_config.kv_cache_groups]
    if len(made) != count:
        raise UnsupportedError(
            f"vLLM has made {len(made)} cache groups where the graphs have {count}. Pass "
            "--disable-hybrid-kv-cache-manager."
        )
    return [made.index([f"{_GROUP}{index}"]) for index in range(count)]


def preempt(scheduler: Any, request: Any) -> None:
    """Preempts a running request between two steps, as ``reset_prefix_cache`` does."""
    scheduler.running.remove(request)
    scheduler._preempt_request(request, time.monotonic())
    # Before 0.35, only a request that was not in the last step is sent with its tokens.
    getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)


def expect_no_tokens(request: Any) -> None:
    """Tells async scheduling that the steps in flight will give this request no tokens."""
    if request.status == RequestStatus.PREEMPTED:
        request.num_output_placeholders = 0
    discard_outputs(request, 0)


def discard_outputs(request: Any, count: int) -> None:
    """Has async scheduling drop the request's tokens in that many of its next outputs."""
    for name in "discard_latest_async_tokens", "async_tokens_to_discard":  # To 0.16, and in 0.24.
        if hasattr(request, name):
            setattr(request, name, count)


def compilation_times(seconds: float) -> Any:
    """Returns what vLLM expects from a worker's warm-up, which is None before 0.35."""
    from vllm.v1.worker import worker_base

    times = getattr(worker_base, "CompilationTimes", None)
    return times and times(language_model=seconds, encoder=0.0)


def restore_prompt_embeds(new: Any, request: Any) -> None:
    """0.36 withholds the embeddings under a prefix hit, which we may have to compute again."""
    if getattr(new, "prompt_embeds_offset", 0):
        new.prompt_embeds, new.prompt_embeds_offset = request.prompt_embeds, 0
        new.prompt_is_token_ids = request.prompt_is_token_ids
