"""Turns the output of V1's scheduler into Works for the core."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING, Any

from vllm.v1.outputs import DraftTokenIds

from vllm_neuron.compat import v1 as compat
from vllm_neuron.compat.failures import describe
from vllm_neuron.core.media import Media
from vllm_neuron.core.sequence import FaultRecord, Sequence, Work
from vllm_neuron.engine.options import options_of, thinking_of
from vllm_neuron.engine.runner import RunnerBase
from vllm_neuron.engine.timestamps import TimestampRules
from vllm_neuron.towers.registry import served_tower
from vllm_neuron.v1.media import HostJobs, media_of, prompt_of
from vllm_neuron.v1.outputs import PendingOutput
from vllm_neuron.v1.processors import CustomProcessors

if TYPE_CHECKING:
    from vllm_neuron.v1.offload import OffloadWorker

Tables = tuple[list[int], ...]  # vLLM's block ids, for each of its cache groups.


class NeuronModelRunner(RunnerBase):
    """``execute_model`` launches a step, and collecting ``sample_tokens``' result finishes it.

    Under async scheduling vLLM launches the next step in between.
    """

    def __init__(self, vllm_config: Any) -> None:
        super().__init__(vllm_config)
        self._overlaps = bool(vllm_config.scheduler_config.async_scheduling)
        self._processors = CustomProcessors(vllm_config)
        # A preempted request loses its Sequence, and gets a new one from these when it resumes.
        # A streamed prompt comes as a new request after each part, and then replaces its entry.
        self._requests: dict[str, tuple[Any, Media | None]] = {}
        self._tower = served_tower(self.spec)
        self._timestamps = TimestampRules(self.model_config) if self._tower.is_attended else None
        self.host_jobs: HostJobs | None = None
        self._faults: dict[str, FaultRecord] = {}
        self._sequences: dict[str, Sequence] = {}
        self._admitted: list[Sequence] = []  # Those that start in the step that is being launched.
        self.group_order = [0]  # For each of our cache groups, the index of vLLM's.
        self._works: dict[str, Work] = {}
        self._pending: PendingOutput | None = None
        self.offload: OffloadWorker | None = None
        self._connector_output: Any = None  # What it did before the step that was last launched.

    def load_model(self) -> None:
        super().load_model()
        if self.spec.takes_media and not self.spec.cpu:
            self.host_jobs = HostJobs(self.stepper.encoder)
        if self.spec.offload_bytes:
            from vllm_neuron.v1.offload import OffloadWorker  # Only some releases can import this.

            self.offload = OffloadWorker(self.vllm_config, self.spec, self.stepper)

    def sleep(self) -> None:
        if self.offload:
            self.offload.prepare_for_sleep()
        super().sleep()

    def close(self) -> None:
        super().close()
        if self.offload:
            self.offload.close()

    def execute_model(self, scheduled: Any) -> Any:
        if self.profiler:
            self.profiler.step()
        if self.host_jobs:
            self.host_jobs.forget(scheduled.finished_req_ids)
        if not self.spec.task.generates:
            return self._embed(scheduled.scheduled_new_reqs)
        self._pending = self._launch(scheduled)
        if self._pending:
            self._pending.connector_output = self._connector_output
            return None
        return compat.step_output([], {}, kv_connector_output=self._connector_output)

    def sample_tokens(self, grammar: Any) -> Any:
        pending, self._pending = self._pending, None
        if pending is None:  # execute_model raised, and the engine reports that.
            return None
        pending.constrain(grammar, self.spec.lookahead)
        pending.brings_drafts = self._overlaps
        return pending if self._overlaps else pending.get_output()

    def _launch(self, scheduled: Any) -> PendingOutput | None:
        """Returns None if the step has no tokens to compute."""
        # reset_prefix_cache preempts without saying so, and those requests come back as resumed.
        resumed = getattr(scheduled.scheduled_cached_reqs, "resumed_req_ids", ())
        if scheduled.preempted_req_ids or any(each in self._sequences for each in resumed):
            self.stepper.drain()  # The scheduler still takes their tokens from the last step.
        # A request's last blocks may be saved in the step after it has finished.
        finished = self._sequences.keys() & scheduled.finished_req_ids
        owners = {request_id: self._sequences[request_id] for request_id in finished}
        for request_id in (*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())):
            self._release(request_id)
        for request_id in scheduled.finished_req_ids:
            self._requests.pop(request_id, None)
            self._faults.pop(request_id, None)
        self._admitted = []
        starts = self._update_new(scheduled.scheduled_new_reqs)
        new_ids = list(starts)
        starts |= self._update_running(scheduled.scheduled_cached_reqs)
        self._works, all_drafts = {}, scheduled.scheduled_spec_decode_tokens
        for request_id, count in scheduled.num_scheduled_tokens.items():
            start, padded = starts[request_id], all_drafts.get(request_id, ())
            # 0.35 pads with drafts of -1, to keep a GPU's batch uniform. They count as rejected.
            drafts = list(takewhile(lambda token: token >= 0, padded)) if padded else []
            end = start + count - len(padded)
            self._works[request_id] = Work(self._sequences[request_id], start, end, drafts)
        if self.offload:
            self._connector_output = self.offload.step(
                scheduled.kv_connector_metadata, owners | self._sequences, self._works.values()
            )
        if not self._works:
            return None
        step = self.stepper.launch(list(self._works.values()))
        return PendingOutput(
            self.stepper, step, list(self._works), new_ids, all_drafts, self._admitted
        )

    def take_draft_token_ids(self) -> DraftTokenIds:
        if self._overlaps:  # They came with the last step's output.
            return DraftTokenIds([], [])
        drafts = self.stepper.drafter.propose([work.sequence for work in self._works.values()])
        return DraftTokenIds(list(self._works), drafts)

    def _embed(self, requests: list[Any]) -> Any:
        prompts = [
            (each.prompt_token_ids, each.pooling_params, self._media_of(each)) for each in requests
        ]
        request_ids = [each.req_id for each in requests]
        results = self.pooler.run(self.stepper, prompts) if prompts else []
        return compat.step_output(
            request_ids,
            failures={
                request_id: describe(result)
                for request_id, result in zip(request_ids, results, strict=True)
                if isinstance(result, Exception)
            },
            pooler_output=[None if isinstance(each, Exception) else each for each in results],
            sampled_token_ids=[[] for _ in requests],
            stats=self.stepper.timed_device.take(),
        )

    def _update_new(self, requests: list[Any]) -> dict[str, int]:
        """Makes a Sequence for each new request, and returns the positions where they start."""
        for request in requests:
            self._requests[request.req_id] = request, self._media_of(request)
            # 0.35 sends a preempted request as a new one, with its output so far.
            tokens = getattr(request, "prefill_token_ids", None) or prompt_of(request)
            self._admit(request.req_id, tokens, request.block_ids)
        return {request.req_id: request.num_computed_tokens for request in requests}

    def _media_of(self, request: Any) -> Media | None:
        takes_any = self.spec.takes_media or self.spec.takes_prompt_embeds
        return media_of(request, self._tower) if takes_any else None

    def _update_running(self, running: Any) -> dict[str, int]:
        """Gives known requests their new blocks, and returns the positions where they go on."""
        resumed = getattr(running, "resumed_req_ids", ())
        for request_id, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if request_id in resumed:
                self._admit(request_id, running.all_token_ids[request_id], blocks)
            elif blocks:
                self._extend(self._sequences[request_id], blocks)
        return dict(zip(running.req_ids, running.num_computed_tokens, strict=True))

    def _admit(self, request_id: str, tokens: list[int], blocks: Tables) -> None:
        self._release(request_id)
        request, media = self._requests[request_id]
        params, prompt = request.sampling_params, prompt_of(request)
        processors = self._processors.attach(request_id, params, prompt)
        if self._timestamps:
            processors["processors"] += self._timestamps.processors(prompt)
        thinking = thinking_of(params, self.vllm_config)
        options = options_of(params, self.model_config, thinking=thinking, **processors)
        adapter = self.adapter_of(request.lora_request)
        sequence = self.stepper.admit(list(tokens), len(prompt), options, adapter)
        sequence.media, sequence.faults = (
            media,
            self._faults.setdefault(request_id, sequence.faults),
        )
        self._extend(sequence, blocks)
        self._sequences[request_id] = sequence
        self._admitted.append(sequence)

    def _extend(self, sequence: Sequence, blocks: Tables) -> None:
        for table, theirs in zip(sequence.block_tables, self.group_order, strict=True):
            table += blocks[theirs]

    def _release(self, request_id: str) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self.stepper.release(sequence)
            self._processors.detach(request_id)
