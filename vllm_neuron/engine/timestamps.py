"""Makes Whisper's timestamps come in pairs and in order, as transformers' ``generate`` does.

vLLM asks for timestamps, and then drops any text that does not lie between two of them.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

from vllm_neuron.core.options import Processor
from vllm_neuron.sampling.types import Logits


class TimestampRules:
    def __init__(self, model_config: Any) -> None:
        saved = model_config.try_get_generation_config()
        self._settings = SimpleNamespace(
            # The timestamps are the tokens after this one.
            no_timestamps_token_id=saved.get("no_timestamps_token_id"),
            eos_token_id=model_config.hf_config.eos_token_id,
        )

    def processors(self, prompt: list[int]) -> list[Processor]:
        """A prompt asks for timestamps by ending with the first."""
        last_other = self._settings.no_timestamps_token_id
        if last_other is None or prompt[-1] <= last_other:
            return []
        rules = WhisperTimeStampLogitsProcessor(self._settings, begin_index=len(prompt) - 1)

        def applied(tokens: list[int], logits: Logits) -> Logits:
            edited: Logits = rules(torch.tensor([tokens]), torch.from_numpy(logits)[None])[
                0
            ].numpy()
            return edited

        return [applied]
