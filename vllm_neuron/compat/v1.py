"""The types of the V1 engine that differ between its releases."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput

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


class StepOutput(ModelRunnerOutput):
    """vLLM's output of a step, with three more fields that ``v1/scheduler.py`` reads.

    ``failures`` maps the id of each request that failed to the cause. ``stats`` holds our metrics.
    ``reused`` has, for each new request, the number of tokens that were not computed again.
    """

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


def set_cached_tokens(request: Any, count: int) -> None:
    """Sets how many of a request's prompt tokens are reported as cached."""
    if not hasattr(request, "prefill_stats"):
        request.num_cached_tokens = count
    elif request.prefill_stats:  # This is 0.35's form.
        request.prefill_stats.set(request.num_prompt_tokens, count, 0)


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


def cache_description(block_size: int) -> tuple[dict[str, Any], int]:
    """Returns a placeholder cache layer for vLLM, and the bytes that one block of it takes.

    The real cache is on the device. vLLM's scheduler only counts blocks, so one number a token is
    enough.
    """
    sizes = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(kv_cache_interface, "KVCacheLayerConfig"):
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        spec = kv_cache_interface.AttentionSpec(**sizes)
        return {"neuron": FullAttentionManager.layer_config(spec)}, spec.page_size_bytes
    spec = kv_cache_interface.FullAttentionSpec(**sizes)
    return {"neuron": spec}, spec.page_size_bytes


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
