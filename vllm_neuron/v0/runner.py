"""Turns V0's sequence metadata into Works for the core, and the outcomes into V0's outputs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.sampler import SamplerOutput
from vllm.sequence import (
    VLLM_INVALID_TOKEN_ID,
    CompletionSequenceGroupOutput,
    Logprob,
    PoolerOutput,
    PoolingSequenceGroupOutput,
    SequenceOutput,
)
from vllm.worker.model_runner_base import ModelRunnerBase

from vllm_neuron.compat.failures import describe
from vllm_neuron.core.options import Processor
from vllm_neuron.core.sequence import Outcome, Sequence, Work
from vllm_neuron.engine import metrics
from vllm_neuron.engine.options import options_of
from vllm_neuron.engine.runner import RunnerBase
from vllm_neuron.sampling.types import Logits, Logprobs

_NOT_ASKED = 0.0  # V0 wants a logprob with every token, even if the request asked for none.


@dataclass(frozen=True)
class ModelInput:
    groups: list[Any]
    async_callback: Callable[[], None] | None = None


class NeuronModelRunner(RunnerBase, ModelRunnerBase[Any]):
    def __init__(self, vllm_config: Any) -> None:
        ModelRunnerBase.__init__(self, vllm_config)
        RunnerBase.__init__(self, vllm_config)
        # The key is the sequence id, because a client may use a request id again.
        self._sequences: dict[int, Sequence] = {}
        self._sequence_ids: dict[str, int] = {}
        self._failures: dict[int, str] = {}

    def make_model_input_from_broadcasted_tensor_dict(self, tensor_dict: Any) -> ModelInput:
        raise NotImplementedError("One worker drives every core, so nothing is broadcast.")

    def prepare_model_input(
        self,
        seq_group_metadata_list: list[Any],
        virtual_engine: int = 0,
        finished_requests_ids: list[str] | None = None,
    ) -> ModelInput:
        for request_id in finished_requests_ids or ():
            self._forget(request_id)
        return ModelInput(seq_group_metadata_list)

    def execute_model(self, model_input: ModelInput, *_: Any, **__: Any) -> list[SamplerOutput]:
        groups = model_input.groups
        if not self.spec.task.generates:
            return [self._embed(groups)]
        ids = [group.get_first_seq_id() for group in groups]
        outcomes = self._step(model_input, ids)
        for group, sequence_id, outcome in zip(groups, ids, outcomes, strict=True):
            if outcome.error:
                self._failures[sequence_id] = describe(outcome.error)
                self._forget(group.request_id)
        return self._outputs(ids, outcomes)

    def take_failures(self) -> dict[int, str]:
        """Returns the cause for each sequence id that failed in the last step.

        The step's outputs for those sequences are only padding.
        """
        failures, self._failures = self._failures, {}
        return failures

    def _embed(self, groups: list[Any]) -> Any:
        ids = [group.get_first_seq_id() for group in groups]
        prompts = [
            (group.seq_data[sequence_id].prompt_token_ids, group.pooling_params, None)
            for group, sequence_id in zip(groups, ids, strict=True)
        ]
        outputs = []
        for sequence_id, result in zip(ids, self.pooler.run(self.stepper, prompts), strict=True):
            if isinstance(result, Exception):
                self._failures[sequence_id] = describe(result)
                result = torch.empty(0)
            outputs.append(PoolingSequenceGroupOutput(result))
        metrics.record(self.model_config.served_model_name, 0, self.stepper.timed_device.take())
        return PoolerOutput(outputs)

    def _step(self, model_input: ModelInput, ids: list[int]) -> list[Outcome]:
        works = [self._work(*pair) for pair in zip(model_input.groups, ids, strict=True)]
        step = self.stepper.launch(self._with_drafts(works))
        if model_input.async_callback:  # vLLM processes the last step while the device works.
            model_input.async_callback()
        outcomes = self.stepper.finish(step)
        for group, sequence_id, work in zip(model_input.groups, ids, works, strict=True):
            data = group.seq_data[sequence_id]
            if self.spec.paging and group.is_prompt and not data.get_num_computed_tokens():
                data.update_num_cached_tokens(work.resumed_at)
        metrics.record(self.model_config.served_model_name, 0, self.stepper.timed_device.take())
        if len(self._sequences) > self.spec.slots:  # V0 does not report every finished request.
            for request_id, each in list(self._sequence_ids.items()):
                if self._sequences[each].slot is None:
                    self._forget(request_id)
        return outcomes

    def _with_drafts(self, works: list[Work]) -> list[Work]:
        return works

    def _outputs(self, ids: list[int], outcomes: list[Outcome]) -> list[SamplerOutput]:
        return [SamplerOutput([group_output(*pair) for pair in zip(ids, outcomes, strict=True)])]

    def _work(self, group: Any, sequence_id: int) -> Work:
        data = group.seq_data[sequence_id]
        sequence = self._sequences.get(sequence_id)
        start = data.get_num_computed_tokens()
        end = start + group.token_chunk_size
        # A stop may cut a run of accepted tokens short, and preemption starts again from 0.
        if sequence is None or start == 0 or len(sequence.tokens) != data.get_len():
            sequence = self._admit(group, sequence_id)
        if self.spec.paging:
            self.stepper.set_blocks(sequence, list(group.block_tables[sequence_id]))
            if group.is_prompt:
                hit = len(group.computed_block_nums or ()) * self.spec.block_size
                start = min(max(start, hit), end - 1)
        return Work(sequence, start, end)

    def _admit(self, group: Any, sequence_id: int) -> Sequence:
        self._forget(group.request_id)
        data, params = group.seq_data[sequence_id], group.sampling_params
        prompt = data.prompt_token_ids
        processors = [_adapt(each, prompt) for each in params.logits_processors or ()]
        options = options_of(params, self.model_config, processors=processors)
        adapter = self.adapter_of(group.lora_request)
        sequence = self.stepper.admit(list(data.get_token_ids()), len(prompt), options, adapter)
        self._sequence_ids[group.request_id] = sequence_id
        self._sequences[sequence_id] = sequence
        return sequence

    def _forget(self, request_id: str) -> None:
        if (sequence_id := self._sequence_ids.pop(request_id, None)) is not None:
            self.stepper.release(self._sequences.pop(sequence_id))


def group_output(sequence_id: int, outcome: Outcome, position: int = 0) -> Any:
    """Returns V0's output for one position. Without a token it is padding, which vLLM skips."""
    token = outcome.tokens[position] if position < len(outcome.tokens) else VLLM_INVALID_TOKEN_ID
    if position < len(outcome.logprobs):
        logprobs = _by_token(outcome.logprobs[position])
    else:
        logprobs = {token: Logprob(_NOT_ASKED)}
    scored = outcome.prompt_logprobs
    return CompletionSequenceGroupOutput(
        samples=[SequenceOutput(sequence_id, token, logprobs)],
        prompt_logprobs=None if scored is None else [_by_token(each) for each in scored],
        step_index=position,
    )


def _by_token(logprobs: Logprobs) -> dict[int, Logprob]:
    ranks = [logprobs.rank, *range(1, len(logprobs.tokens))]
    entries = zip(logprobs.tokens, logprobs.values, ranks, strict=True)
    return {token: Logprob(value, rank) for token, value, rank in entries}


def _adapt(processor: Callable[..., torch.Tensor], prompt: tuple[int, ...]) -> Processor:
    """Wraps a V0 logits processor for our sampler.

    Such a processor takes the output so far and the logits. One with three parameters takes the
    prompt first.
    """

    # The signature is read on first use, so that a bad processor fails only its own request.
    @functools.cache
    def leading() -> tuple[Any, ...]:
        return (prompt,) if len(inspect.signature(processor).parameters) == 3 else ()

    def process(tokens: list[int], logits: Logits) -> Logits:
        row = torch.from_numpy(logits)
        row.copy_(processor(*leading(), tuple(tokens[len(prompt) :]), row))
        return logits

    return process
