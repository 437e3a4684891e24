"""Converts the outcomes of a step to V1's output types."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, LogprobsLists, LogprobsTensors

from vllm_neuron.compat import v1 as compat
from vllm_neuron.compat.failures import describe
from vllm_neuron.core.sequence import Sequence, Work
from vllm_neuron.core.stepper import Step, Stepper
from vllm_neuron.sampling.types import Logprobs


class PendingOutput(AsyncModelRunnerOutput):
    """A step that has been launched. ``get_output`` waits for the device and finishes it."""

    def __init__(
        self,
        stepper: Stepper,
        step: Step,
        request_ids: list[str],
        new_ids: list[str],
        drafts: dict[str, list[int]],
        admitted: list[Sequence],
    ) -> None:
        """``admitted`` are the sequences that start in this step, new or after preemption."""
        self.brings_drafts = False
        self._admitted = admitted
        self._stepper = stepper
        self._step = step
        self._request_ids = request_ids
        self._new_ids = new_ids
        self._drafts = drafts
        self.connector_output: Any = None

    @property
    def has_grammar(self) -> bool:
        return any(work.sequence.options.has_grammar for work in self._step.works)

    def constrain(self, grammar: Any, most_drafts: int) -> None:
        """Gives the step's works their masks from any GrammarOutput, and has them applied."""
        if grammar:
            works = dict(zip(self._request_ids, self._step.works, strict=True))
            for request_id, rows in compat.grammar_rows(grammar, self._drafts, most_drafts):
                works[request_id].grammar = rows
        self._stepper.apply_masks(self._step)

    def get_output(self) -> Any:
        outcomes = self._stepper.finish(self._step)
        by_request = list(zip(self._request_ids, outcomes, strict=True))
        logprobs = None
        if sampled := [each for outcome in outcomes for each in outcome.logprobs]:
            offsets = list(accumulate((len(outcome.logprobs) for outcome in outcomes), initial=0))
            logprobs = LogprobsLists(*_arrays(sampled), offsets)
        works = dict(zip(self._request_ids, self._step.works, strict=True))
        output = compat.step_output(
            self._request_ids,
            failures={
                each: describe(outcome.error) for each, outcome in by_request if outcome.error
            },
            stats=self._stepper.timed_device.take(),
            reused={each: works[each].resumed_at for each in self._new_ids},
            sampled_token_ids=[outcome.tokens for outcome in outcomes],
            logprobs=logprobs,
            prompt_logprobs_dict={
                each: LogprobsTensors(*map(torch.from_numpy, _arrays(outcome.prompt_logprobs)))
                for each, outcome in by_request
                if outcome.prompt_logprobs
            },
        )
        output.lost = {
            each: self._lost(works[each]) for each, outcome in by_request if outcome.is_lost
        }
        if self.brings_drafts and self._stepper.drafter.uses_head:
            output.drafts = self._next_drafts()
        output.stale_blocks = self._stepper.take_stale_blocks()
        output.kv_connector_output = self.connector_output
        return output

    def _next_drafts(self) -> DraftTokenIds:
        """If a later step has been launched, the drafts follow that one."""
        if not self._stepper.is_latest(self._step):
            return DraftTokenIds([], [])
        sequences = [work.sequence for work in self._step.works]
        return DraftTokenIds(self._request_ids, self._stepper.drafter.propose(sequences))

    def _lost(self, work: Work) -> compat.Lost:
        """Ends the sequence, so that a later step in flight does not have it preempted again."""
        sequence = work.sequence
        lost = compat.Lost(must_preempt=not sequence.ended, had_bad_hit=sequence in self._admitted)
        self._stepper.release(sequence)
        return lost

    def get_kv_connector_output(self) -> Any:
        return self.connector_output


def _arrays(positions: list[Logprobs]) -> tuple[Any, Any, Any]:
    """Returns the token ids, the logprobs and the ranks, with one row for each position.

    Short rows are padded, and vLLM reads only as many columns as each request asked for.
    """
    width = max(len(each.tokens) for each in positions)
    tokens = np.array(
        [[*each.tokens, *[0] * (width - len(each.tokens))] for each in positions], np.int32
    )
    values = np.array(
        [[*each.values, *[-np.inf] * (width - len(each.values))] for each in positions], np.float32
    )
    return tokens, values, np.array([each.rank for each in positions], np.int32)
