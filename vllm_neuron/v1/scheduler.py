"""Adds a few things to vLLM's scheduler, through its ``scheduler_cls`` hook.

Scheduling itself stays vLLM's, or that of the class that the user gave with --scheduler-cls.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Mapping
from concurrent import futures
from typing import Any

import torch
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from vllm_neuron.compat import v1 as compat
from vllm_neuron.settings.resolve import spec_of
from vllm_neuron.v1.media import HostJobs

_IDLE_SECONDS = 0.02  # A new request waits at most this long for an engine that awaits the tower.


def extend_scheduler(scheduler_config: Any) -> None:
    """Replaces the configured scheduler class with a subclass that reads our step outputs.

    The worker calls this. By then vLLM has chosen between its two schedulers, and it has yet to
    create the scheduler, which it does in the same process and from the same configuration.
    """
    chosen = scheduler_config.get_scheduler_cls()
    if not issubclass(chosen, _Additions):
        scheduler_config.scheduler_cls = _subclass_of(chosen)


def await_host_tower(scheduler_config: Any, jobs: HostJobs) -> None:
    """Extends that class once more, for a model whose tower the host may run."""
    chosen = scheduler_config.get_scheduler_cls()
    bases = (chosen,) if issubclass(chosen, _AwaitsHostTower) else (_AwaitsHostTower, chosen)
    scheduler_config.scheduler_cls = type(chosen.__name__, bases, {"host_jobs": jobs})


@functools.cache
def _subclass_of(chosen: type) -> type:
    return type(f"Neuron{chosen.__name__}", (_Additions, chosen), {"__module__": __name__})


class _Additions:
    """Gives the worker whole prompts, and passes on the fields that it adds to a step's output.

    With a draft head under async scheduling, vLLM would schedule places for drafts in every step.
    Here a step's output brings the real drafts, and the next step waits for it. While drafting does
    not pay, steps overlap as they do without a head.
    """

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._awaits_drafts = False
        self._have_drafts: deque[bool] = deque()  # For each step that has yet to be answered.
        if self.connector:
            from vllm_neuron.compat import offloading  # Only some releases can import this.

            offloading.adapt(self)

    def schedule(self: Any, *args: Any, **kwargs: Any) -> Any:
        budget = self.max_num_scheduled_tokens
        # A step in flight must be answered first if it has drafts, or is to bring the next ones.
        if self._have_drafts and (any(self._have_drafts) or self._awaits_drafts):
            self.max_num_scheduled_tokens = 0
        scheduled = super().schedule(*args, **kwargs)  # type: ignore[misc]
        self.max_num_scheduled_tokens = budget
        if scheduled.num_scheduled_tokens:
            self._have_drafts.append(bool(scheduled.scheduled_spec_decode_tokens))
        for request_id in scheduled.num_scheduled_tokens if self.num_spec_tokens else ():
            self.requests[request_id].spec_token_ids = []  # vLLM has put placeholders there.
        for new in scheduled.scheduled_new_reqs:
            compat.restore_prompt_embeds(new, self.requests[new.req_id])
        return scheduled

    def reset_prefix_cache(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Before 0.35, vLLM would drop more of a request's outputs than it has steps in flight."""
        steps = len(self._have_drafts)
        stale = [(each, min(each.num_output_placeholders, steps)) for each in self.running]
        is_reset = super().reset_prefix_cache(*args, **kwargs)  # type: ignore[misc]
        for request, count in stale:
            if request.status == RequestStatus.PREEMPTED:
                compat.discard_outputs(request, count)
        return is_reset

    def update_draft_token_ids(self: Any, proposed: Any) -> None:
        for request_id, drafts in zip(proposed.req_ids, proposed.draft_token_ids, strict=True):
            if request := self.requests.get(request_id):
                del drafts[compat.drafts_before_grammar(self, request, drafts) :]
        super().update_draft_token_ids(proposed)  # type: ignore[misc]

    def _update_request_as_session(self: Any, session: Any, update: Any) -> Any:
        """vLLM 0.16 would hold every part of a streamed prompt to the first part's max_tokens."""
        is_updated = super()._update_request_as_session(session, update)  # type: ignore[misc]
        session.max_tokens = session.sampling_params.max_tokens
        return is_updated

    def update_from_output(self: Any, scheduled: Any, output: Any) -> Any:
        # A worker has no other way to fail one request: an exception from it ends the server.
        failed = [
            (request, cause)
            for request_id, cause in getattr(output, "failures", {}).items()
            if (request := self.requests.get(request_id)) and not request.is_finished()
        ]
        for request, _ in failed:
            self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        _report_hits(self, getattr(output, "reused", {}))
        by_client = super().update_from_output(scheduled, output)  # type: ignore[misc]
        if scheduled.num_scheduled_tokens:
            self._have_drafts.popleft()
            self._awaits_drafts = (drafts := getattr(output, "drafts", None)) is not None
            if drafts:
                self.update_draft_token_ids(drafts)
        if stale := getattr(output, "stale_blocks", None):
            self.kv_cache_manager.evict_blocks(stale)
        if lost := getattr(output, "lost", None):
            _start_again(self, lost)
        for request, cause in failed:
            outputs = by_client.setdefault(request.client_index, EngineCoreOutputs())
            outputs.outputs.append(_last_output(request, cause))
        if stats := getattr(output, "stats", None):
            model = self.vllm_config.model_config.served_model_name
            for each in by_client.values():
                if each.scheduler_stats:  # vLLM gives them to only one of several API servers.
                    each.scheduler_stats = compat.with_our_stats(each.scheduler_stats, model, stats)
        return by_client


class _AwaitsHostTower:
    """Hides a waiting request from vLLM's scheduler while the host encodes its media."""

    host_jobs: HostJobs

    def schedule(self: Any, *args: Any, **kwargs: Any) -> Any:
        jobs = {each: self.host_jobs.unfinished(each) for each in self.waiting if each.mm_features}
        if not (held := [request for request, unfinished in jobs.items() if unfinished]):
            return super().schedule(*args, **kwargs)  # type: ignore[misc]
        self.waiting.remove_requests(held)
        if not (self.running or self.waiting):  # A busy loop would keep the GIL from the tower.
            futures.wait(jobs[held[0]], _IDLE_SECONDS, futures.FIRST_COMPLETED)
        scheduled = super().schedule(*args, **kwargs)  # type: ignore[misc]
        for request in reversed(held):
            self.waiting.prepend_request(request)
        return scheduled


class PipelineScheduler(_Additions, Scheduler):
    """Admits requests so that the steps in flight have about equally many.

    The requests of a step come back together and stay together. vLLM would put a burst of them into
    one step, and then only one stage would work at a time.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._in_flight: deque[set[str]] = deque()
        self._steps = spec_of(self.vllm_config).steps_in_flight
        has_own_limit = hasattr(self, "max_num_active_reqs")  # Later releases have one.
        self._limit = "max_num_active_reqs" if has_own_limit else "max_num_running_reqs"
        self._most = getattr(self, self._limit)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        setattr(self, self._limit, max(self._most_running(), len(self.running)))
        scheduled = super().schedule(*args, **kwargs)
        self._in_flight.append(set(scheduled.num_scheduled_tokens))
        return scheduled

    def update_from_output(self, scheduled: Any, output: Any) -> Any:
        self._in_flight.popleft()
        return super().update_from_output(scheduled, output)

    def _most_running(self) -> int:
        away = [self.requests[each] for each in set().union(*self._in_flight) & set(self.requests)]
        # A preempted request must not start again before its last token has come back.
        if any(each.status == RequestStatus.PREEMPTED for each in away):
            return 0
        share = -(-min(len(self.requests), self._most) // self._steps)
        return int(min(len(away) + share, self._most))


def _start_again(scheduler: Any, lost: Mapping[str, compat.Lost]) -> None:
    """Preempts the requests that have lost their cache, and so has them computed again."""
    for request in scheduler.running[::-1]:  # Each goes to the front of the queue.
        if (loss := lost.get(request.request_id)) and loss.must_preempt:
            compat.preempt(scheduler, request)
    for request_id, loss in lost.items():
        if request := scheduler.requests.get(request_id):
            compat.expect_no_tokens(request)
            if loss.had_bad_hit:  # Another hit might be as bad, and it would never get going.
                compat.skip_prefix_cache(request)


def _report_hits(scheduler: Any, reused: dict[str, int]) -> None:
    """Makes vLLM report the tokens that the device really reused, which may be fewer than it found.

    vLLM counts a hit when it schedules a request, which may be a step before this one. So its
    counts are replaced, and not corrected.
    """
    queries = hits = count = 0
    for request_id, tokens in reused.items():
        if (request := scheduler.requests.get(request_id)) and not request.num_preemptions:
            hits += compat.set_cached_tokens(request, tokens)
            queries, count = queries + request.num_prompt_tokens, count + 1
    manager = scheduler.kv_cache_manager
    if manager.enable_caching and (stats := manager.prefix_cache_stats):
        stats.requests, stats.queries, stats.hits = count, queries, hits


def _last_output(request: Any, cause: str) -> Any:
    return EngineCoreOutput(
        request.request_id,
        [],
        # Without a tensor, vLLM would try to detokenize for an embedding request.
        pooling_output=torch.empty(0) if request.pooling_params else None,
        finish_reason=FinishReason.ERROR,
        stop_reason=cause,
    )
