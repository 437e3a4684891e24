"""A replacement for vLLM 0.10's LLM class, which Lighteval expects.

It runs one engine, or with data parallelism one process for each replica.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any

from vllm_neuron import integrations
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import cores
from vllm_neuron.settings import chip, environment, paging
from vllm_neuron.settings.checkpoint import read_checkpoint

logger = logging.getLogger(__name__)

# Lighteval's defaults for these suit a GPU. Unless the user set them we drop them, so that the
# backend chooses sizes that fit.
_SIZES = "max_num_seqs", "max_num_batched_tokens", "tensor_parallel_size"

_replica: Any = None  # In a replica's process, this holds that replica's LLM.


class Engine:
    def __init__(self, config: Any, arguments: dict[str, Any]) -> None:
        unset = set(_SIZES) - config.model_fields_set
        arguments = {name: value for name, value in arguments.items() if name not in unset}
        # Lighteval truncates prompts to exactly the maximum length, and vLLM wants room for one
        # token after them. That token is never fed back, so the model does not run past its own
        # limit.
        saved = read_checkpoint(arguments["model"], arguments["revision"]).config
        limit = saved.get("max_position_embeddings") or saved.get("n_positions")
        if (length := config.max_model_length) is None and limit and limit <= paging.USUAL_LENGTH:
            length = limit
        if length:
            arguments["max_model_len"] = length + 1
            if length == limit:
                os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        self._pools: list[ProcessPoolExecutor] = []
        if config.data_parallel_size == 1:
            self._llm = _open(arguments)
            built_length = _length(self._llm)
        else:
            built_length = self._start_replicas(config.data_parallel_size, arguments)
        self.max_length: int = built_length - 1
        # Whether the length is our own default, which a run on another backend would not have.
        self._is_shortened = not (
            length or environment.MAX_MODEL_LEN.get() or built_length == limit
        )
        model_config = SimpleNamespace(max_seq_len_to_capture=built_length)
        self.llm_engine = SimpleNamespace(model_config=model_config)

    def generate(
        self, prompt_token_ids: list[list[int]], sampling_params: Any, **options: Any
    ) -> list[Any]:
        # Lighteval has already cut the prompts, so that an answer's tokens fit after them.
        room = 0 if sampling_params.prompt_logprobs else sampling_params.max_tokens or 0
        self._refuse_cut(max(map(len, prompt_token_ids), default=0) + room)
        if at_limit := sum(len(prompt) + room >= self.max_length for prompt in prompt_token_ids):
            logger.warning(
                "%d prompts reach the limit of %d tokens, and any that was longer lost its start. "
                "Raise max_model_length to keep it.",
                at_limit, self.max_length,
            )  # fmt: skip
        prompts = [{"prompt_token_ids": prompt} for prompt in prompt_token_ids]
        sampling_params.stop = list(sampling_params.stop or ())
        # Lighteval sets the fields after vLLM has checked them, so they are checked again.
        sampling_params.__post_init__()
        outputs = integrations.finished(self._generate(prompts, sampling_params, options))
        if sampling_params.max_tokens is None:  # The length alone then limits an answer.
            for output in outputs:
                longest = max(len(each.token_ids) for each in output.outputs)
                self._refuse_cut(len(output.prompt_token_ids) + longest)
        return outputs

    def _refuse_cut(self, length: int) -> None:
        if self._is_shortened and length >= self.max_length:
            raise UnsupportedError(
                f"A sample does not fit in {self.max_length} tokens, which is this backend's "
                "default and not the model's limit. Cutting it would change the scores. Set "
                "max_model_length in the model's arguments."
            )

    def _generate(self, prompts: list[Any], params: Any, options: dict[str, Any]) -> list[Any]:
        if not self._pools:
            return list(self._llm.generate(prompts, params, **options))
        count, outputs = len(self._pools), [None] * len(prompts)
        pools = enumerate(self._pools)
        shares = [pool.submit(_generate, prompts[i::count], params) for i, pool in pools]
        for index, share in enumerate(shares):
            outputs[index::count] = share.result()
        return outputs

    def _start_replicas(self, count: int, arguments: dict[str, Any]) -> int:
        """Starts a process for each replica, and returns the smallest of their maximum lengths."""
        tp = arguments.get("tensor_parallel_size", 1)
        shares = [0] * count if environment.CPU_MODE.get() else chip.divide_cores(tp, count)
        context = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, context) for _ in shares]
        pairs = zip(self._pools, shares, strict=True)
        starts = [pool.submit(_start, share, count, arguments) for pool, share in pairs]
        return min(each.result() for each in starts)


def _open(arguments: dict[str, Any]) -> Any:
    from vllm import LLM

    return LLM(**arguments)


def _length(llm: Any) -> int:
    return int(llm.llm_engine.model_config.max_model_len)


def _start(share: cores.Share, replicas: int, arguments: dict[str, Any]) -> int:
    """Starts the engine in a replica's process, and returns its maximum length."""
    global _replica
    import torch

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if share:
        print(f"A replica has {cores.take(share)}.", flush=True)
    torch.set_num_threads(max(torch.get_num_threads() // replicas, 1))
    _replica = _open(arguments)
    return _length(_replica)


def _generate(prompts: list[Any], params: Any) -> list[Any]:
    return list(_replica.generate(prompts, params, use_tqdm=False)) if prompts else []
