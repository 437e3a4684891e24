"""The worker of an engine that NNsight has started."""

from __future__ import annotations

import pickle
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from vllm_neuron import frameworks, integrations
from vllm_neuron.core.sequence import Outcome, SampledBy, Sequence, Work
from vllm_neuron.core.stepper import Step, Stepper
from vllm_neuron.device.interface import Result
from vllm_neuron.device.wrapper import unwrapped
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.integrations.nnsight.blocks import Blocks
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.settings import nnsight
from vllm_neuron.v1.runner import NeuronModelRunner
from vllm_neuron.v1.worker import NeuronWorker


class _TracingStepper(Stepper):
    """Runs a step as several passes of the model: one for each prompt, and others for decodes."""

    blocks: Blocks
    request_ids: dict[Sequence, str]
    vocabulary: int
    _is_pass_shared = False

    def admit(self, *arguments: Any) -> Sequence:
        sequence = super().admit(*arguments)
        sequence.sampled_by = SampledBy.HOST
        return sequence

    def launch(self, works: list[Work]) -> Step:
        return Step(works, [])  # The step runs later, in finish, when its grammars are known.

    def finish(self, step: Step) -> list[Outcome]:
        # Each prompt is a group of its own. Decodes are grouped by adapter, because a request whose
        # adapter does not load gets no row.
        groups: dict[Any, list[Work]] = defaultdict(list)
        for work in step.works:
            groups[work.sequence.adapter if work.start else work.sequence].append(work)
        outcomes: dict[Sequence, Outcome] = {}
        for works in groups.values():
            outcomes |= zip((work.sequence for work in works), self._call(works), strict=True)
        return [outcomes[work.sequence] for work in step.works]

    def _call(self, works: list[Work]) -> list[Outcome]:
        """Runs one pass of the model with its traces, which may replace the sampled tokens."""
        self._is_pass_shared = len(works) > 1
        counts = [(self.request_ids[each.sequence], each.end - each.start) for each in works]
        with self.blocks.call(counts):
            outcomes = super().finish(super().launch(works))
            drawn = [(each.tokens or [0])[-1] for each in outcomes]
            edited = self.blocks.after_sampling(drawn, self.vocabulary)
            for work, outcome, token in zip(works, outcomes, edited, strict=True):
                if outcome.tokens:
                    outcome.tokens[-1] = work.sequence.tokens[-1] = token
        return outcomes

    def _complete_alone(self, work: Work, outcome: Outcome, crashes: int) -> None:
        """Fails the requests of a shared pass that met a fault, instead of replaying each alone.

        Their traces have already run in part, and each would see the others' replays as its own.
        """
        if not self._is_pass_shared:
            super()._complete_alone(work, outcome, crashes)
            return
        cause = "A trace in this batch gave NaN or crashed the device."
        self._fail(work, outcome, ValueError(f"{cause} Run the traces one at a time."))

    def review(self, step: Step, results: list[Result]) -> None:
        """Shows the tapped outputs and logits to the traces, which may edit the logits."""
        if not results:
            return
        # A row that recomputes lost positions returns extra taps, so only the last ones are used.
        counts = [work.end - work.start for work in step.works]
        tapped = [
            torch.from_numpy(
                np.concatenate([rows[-count:] for rows, count in zip(each, counts, strict=True)])
            )
            for each in zip(*(result.tapped for result in results), strict=True)
        ]
        logits = torch.from_numpy(np.concatenate([each.logits for each in results]))
        for result, row in zip(results, self.blocks.after_forward(tapped, logits), strict=True):
            result.logits = row[None].float().numpy()


class _TracingRunner(NeuronModelRunner):
    stepper: _TracingStepper
    stepper_class = _TracingStepper

    def load_model(self) -> None:
        if not frameworks.returns_logits(self.spec):
            raise UnsupportedError("A trace needs logits. Set VLLM_NEURON_SAMPLING=exact.")
        super().load_model()
        if self.spec.cpu:
            decoder = unwrapped(self.stepper.device).runtime.module
            self.blocks = Blocks(decoder.model, self.model_config, None)
            decoder.register_forward_pre_hook(self.blocks.note_shape, with_kwargs=True)
        else:
            self.blocks = Blocks(meta_model(self.spec.model), self.model_config, self.spec.taps)
        self.stepper.blocks = self.blocks
        self.stepper.vocabulary = self.model_config.get_vocab_size()

    def execute_model(self, scheduled: Any) -> Any:
        self.blocks.update(scheduled)
        output = super().execute_model(scheduled)
        self.stepper.request_ids = {each: name for name, each in self._sequences.items()}
        return output


class TracingWorker(NeuronWorker):
    runner_class = _TracingRunner

    def init_device(self) -> None:
        integrations.require("nnsight", "0.8")
        if not self.vllm_config.additional_config[nnsight.KEY]:
            raise UnsupportedError("Only NNsight may start this worker. Remove --worker-cls.")
        super().init_device()

    def collect_nnsight(self, wanted: list[str], finished: Any = None, outputs: Any = None) -> Any:
        outputs = pickle.loads(outputs) if isinstance(outputs, bytes) else outputs
        return self.model_runner.blocks.collect_nnsight(wanted, finished, outputs)

    def nnsight_register(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.blocks.nnsight_register(*args, **kwargs)

    def nnsight_clear_registered(self, registration_id: str) -> None:
        self.model_runner.blocks.nnsight_clear_registered(registration_id)

    def nnsight_request_count(self) -> int:
        return int(self.model_runner.blocks.nnsight_request_count())
