"""The V0 runner for speculation, where one step can give a sequence several tokens."""

from __future__ import annotations

from typing import Any

from vllm.model_executor.layers.sampler import SamplerOutput
from vllm.spec_decode.metrics import SpecDecodeWorkerMetrics

from vllm_neuron.core.sequence import Outcome, Work
from vllm_neuron.v0.runner import NeuronModelRunner, group_output


class MultiStepNeuronModelRunner(NeuronModelRunner):
    def __init__(self, vllm_config: Any) -> None:
        super().__init__(vllm_config)
        self._drafted: list[int] = []

    def _with_drafts(self, works: list[Work]) -> list[Work]:
        proposals = self.stepper.drafter.propose([work.sequence for work in works])
        for work, drafts in zip(works, proposals, strict=True):
            work.drafts = drafts
        self._drafted = [len(drafts) for drafts in proposals]
        return works

    def _outputs(self, ids: list[int], outcomes: list[Outcome]) -> list[SamplerOutput]:
        """Returns one SamplerOutput for each position of the longest outcome."""
        paired = list(zip(ids, outcomes, strict=True))
        positions = range(max(1, *(len(outcome.tokens) for outcome in outcomes)))
        outputs = [SamplerOutput([group_output(*pair, at) for pair in paired]) for at in positions]
        pairs = zip(outcomes, self._drafted, strict=False)
        if emitted := [len(outcome.tokens) for outcome, drafted in pairs if drafted]:
            # These count this step alone, because vLLM adds them to its counters.
            drafted, accepted = sum(self._drafted), max(sum(emitted) - len(emitted), 0)
            outputs[0].spec_decode_worker_metrics = SpecDecodeWorkerMetrics(
                draft_acceptance_rate=accepted / drafted,
                system_efficiency=sum(emitted) / (drafted + len(emitted)),
                draft_tokens=drafted,
                emitted_tokens=sum(emitted),
                accepted_tokens=accepted,
                num_spec_tokens=self.spec.lookahead,
            )
        self._drafted = []
        return outputs
