"""Drives the core with prompts that have media, without vLLM."""

from functools import partial

import pytest

from tests.support.models import VOCABULARY
from vllm_neuron import frameworks
from vllm_neuron.core.media import Media
from vllm_neuron.core.options import Options
from vllm_neuron.core.sequence import Work
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import Mode
from vllm_neuron.towers.registry import tower_of


class Session:
    """Plays the scheduler for a few sequences, and holds each token to Hugging Face's logits."""

    def __init__(self, device, spec, model):
        self.rows, self._model, self._tower = [], model, tower_of(spec.model)
        submit = device.submit
        device.submit = lambda rows: (self.rows.extend(rows), submit(rows))[1]
        self.stepper, self._items, self._done = Stepper(device, spec), {}, {}
        self._device = device
        on_host = partial(frameworks.get(spec.framework).load, spec.tower_on_host, None)
        self.stepper.encoder.use_on_host(on_host)

    def add(self, first_block, *media, hit=None):
        """``hit`` is another sequence, with how many of its blocks the scheduler shares."""
        tokens, items = self._model.prompt(*media)
        # Hugging Face would take a placeholder in the answer for another item.
        options = Options(logprobs=2, allowed_tokens=range(VOCABULARY - 3))
        sequence = self.stepper.admit(tokens, len(tokens), options)
        sequence.media = Media(items, len(tokens), self._tower) if items else None
        sequence.blocks = list(range(first_block, first_block + 10))
        other, shared = hit or (sequence, 0)
        sequence.blocks[:shared] = other.blocks[:shared]
        self._items[sequence], self._done[sequence] = items, 16 * shared
        return sequence

    def step(self, *sequences, chunk=999):
        works = [
            Work(each, self._done[each], min(self._done[each] + chunk, len(each.tokens)))
            for each in sequences
        ]
        outcomes = self.stepper.finish(self.stepper.launch(works))
        for work, outcome in zip(works, outcomes, strict=True):
            self._done[work.sequence] = work.end
            for reported in outcome.logprobs:
                logits = self._model.logits(work.sequence.tokens[:-1], self._items[work.sequence])
                expected = logits[-1].log_softmax(-1)[reported.tokens].tolist()
                assert reported.values == pytest.approx(expected, abs=2e-3)
        return outcomes

    def answer(self, *sequences, chunk=999, more=3):
        while any(len(each.tokens) < each.prompt_len + more for each in sequences):
            assert not any(each.error for each in self.step(*sequences, chunk=chunk))

    def lose_device(self):
        """The next call fails, and the cache is then cleared."""
        submit, faults = self._device.submit, [RuntimeError("The device is lost.")]

        def lose_once(rows):
            if faults:
                raise faults.pop()
            return submit(rows)

        self._device.submit = lose_once

    def preempt(self, sequence):
        """Returns the Sequence with which its request starts again."""
        self.stepper.release(sequence)
        again = self.stepper.admit(sequence.tokens, sequence.prompt_len, sequence.options)
        again.media, again.blocks = sequence.media, sequence.blocks[::-1]
        self._items[again], self._done[again] = self._items[sequence], 0
        return again

    @property
    def encoded(self):
        return sum(row.mode is Mode.ENCODE for row in self.rows)
