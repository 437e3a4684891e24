"""Runs a custom logits processor for one request, which the processor sees as a whole batch.

Up to 0.16 a processor is told of changes to the batch. In 0.35 it reads a shared table of request
states. There is a driver for each of the two interfaces.
"""

from __future__ import annotations

import importlib.util
from typing import Any

import numpy as np
import torch

from vllm_neuron.sampling.types import Logits

_HAS_BATCH_UPDATES = importlib.util.find_spec("vllm.v1.sample.logits_processor") is not None
_CPU = torch.device("cpu")


def load_classes(config: Any) -> list[type]:
    """Returns the processors that --logits-processors names, and those installed as plugins."""
    named = config.model_config.logits_processors
    if _HAS_BATCH_UPDATES:
        from vllm.v1.sample.logits_processor import _load_custom_logitsprocs

        return list(_load_custom_logitsprocs(named))
    from vllm.v1.worker.gpu.sample.logits_processor.loader import _load_v2_logitsprocs

    return list(_load_v2_logitsprocs(named))


class _BatchUpdateDriver:
    def __init__(self, processor_class: type, config: Any) -> None:
        self._processor = processor_class(config, _CPU, False)
        self.is_late: bool = self._processor.is_argmax_invariant()
        self._output: list[int] = []  # The processor keeps a reference to it.
        self._prompt_len = 0
        self._is_empty = True

    def start(self, params: Any, prompt: list[int]) -> bool:
        """Returns whether the processor concerns this request."""
        from vllm.v1.sample.logits_processor import AdapterLogitsProcessor, BatchUpdate

        if not self._is_empty:
            self._processor.update_state(BatchUpdate(0, removed=[0], added=[], moved=[]))
        self._output, self._prompt_len, self._is_empty = [], len(prompt), False
        added = [(0, params, list(prompt), self._output)]
        self._processor.update_state(BatchUpdate(1, removed=[], added=added, moved=[]))
        is_adapter = isinstance(self._processor, AdapterLogitsProcessor)
        return bool(self._processor.req_info) if is_adapter else True

    def __call__(self, tokens: list[int], logits: Logits) -> Logits:
        self._output += tokens[self._prompt_len + len(self._output) :]
        self._processor.update_state(None)
        batch = torch.from_numpy(logits)[None]
        batch.copy_(self._processor.apply(batch))
        return logits


class _HostTensor:
    """Imitates a buffer that 0.35 keeps on both the CPU and the GPU, with one array for both."""

    def __init__(self, *shape: int) -> None:
        self.np = np.zeros(shape, np.int32)
        self.cpu = self.gpu = torch.from_numpy(self.np)


class _RequestStateDriver:
    is_late = False

    def __init__(self, processor_class: type, config: Any) -> None:
        from vllm.v1.worker.gpu.sample.logits_processor import interface

        self._context_class = interface.LogitsContext
        self._state = interface.LogitsProcRequestState(
            device=_CPU,
            max_num_reqs=1,
            vocab_size=config.model_config.get_vocab_size(),
            all_token_ids=_HostTensor(1, config.model_config.max_model_len),
            prompt_len=_HostTensor(1),
            prefill_len=_HostTensor(1),
            total_len=_HostTensor(1),
        )
        self._processor = processor_class(config, self._state)

    def start(self, params: Any, prompt: list[int]) -> bool:
        """Returns whether the processor concerns this request."""
        self._state.prompt_len.np[0] = self._state.prefill_len.np[0] = len(prompt)
        self._state.total_len.np[0] = 0
        self._record(prompt)
        is_concerned = bool(self._processor.add_request(0, params))
        self._processor.apply_staged_writes()
        return is_concerned

    def __call__(self, tokens: list[int], logits: Logits) -> Logits:
        self._record(tokens)
        zero = torch.zeros(1, dtype=torch.int32)
        context = self._context_class(
            expanded_idx_mapping=zero,
            idx_mapping=zero,
            idx_mapping_np=zero.numpy(),
            expanded_local_pos=zero,
            input_ids=torch.tensor(tokens[-1:], dtype=torch.int32),
            pos=torch.tensor([len(tokens) - 1]),
            seq_lens_upper_bound_np=np.array([len(tokens)], np.int32),
        )
        batch = torch.from_numpy(logits)[None]
        batch.copy_(self._processor.apply(batch, context))
        return logits

    def _record(self, tokens: list[int]) -> None:
        known = self._state.total_len.np[0]
        self._state.all_token_ids.np[0, known : len(tokens)] = tokens[known:]
        self._state.total_len.np[0] = len(tokens)


Driver = _BatchUpdateDriver | _RequestStateDriver


def driver(processor_class: type, config: Any) -> Driver:
    kind = _BatchUpdateDriver if _HAS_BATCH_UPDATES else _RequestStateDriver
    return kind(processor_class, config)
