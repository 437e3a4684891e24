"""What Lighteval takes for vLLM 0.10's LLM: one engine, or a process for each replica."""

from __future__ import annotations

import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any

from vllm_neuron.settings import cache, chip, environment
from vllm_neuron.settings.checkpoint import read_config

logger = logging.getLogger(__name__)

# Lighteval's defaults suit a GPU. Left out, they are cut to what fits.
_SIZES = "max_num_seqs", "max_num_batched_tokens"

_replica: Any = None  # In a replica's process: its LLM.


class Engine:
    def __init__(self, config: Any, arguments: dict[str, Any]) -> None:
        arguments = {
            k: v for k, v in arguments.items() if k not in _SIZES or k in config.model_fields_set
        }
        # It cuts prompts to the very limit, and vLLM wants room for a token after them. That
        # token is never fed back, so the model is not run past its own limit.
        saved = read_config(arguments["model"], arguments["revision"])
        limit = saved.get("max_position_embeddings") or saved.get("n_positions")
        if (length := config.max_model_length) is None and limit and limit <= cache.DEFAULT_MAX_LEN:
            length = limit
        if length:
            arguments["max_model_len"] = length + 1
            if length == limit:
                os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        self._pools: list[ProcessPoolExecutor] = []
        if config.data_parallel_size == 1:
            self._llm = _open(arguments)
            built = _length(self._llm)
        else:
            built = self._start_replicas(config.data_parallel_size, arguments)
        self.max_length: int = built - 1
        self.llm_engine = SimpleNamespace(
            model_config=SimpleNamespace(max_seq_len_to_capture=built)
        )

    def generate(
        self, prompt_token_ids: list[list[int]], sampling_params: Any, **options: Any
    ) -> list[Any]:
        if cut := sum(len(each) >= self.max_length for each in prompt_token_ids):
            logger.warning(
                "%d prompts reach the limit of %d tokens, and any that was longer lost its start. "
                "Raise max_model_length to keep it.",
                cut, self.max_length,
            )  # fmt: skip
        prompts = [{"prompt_token_ids": each} for each in prompt_token_ids]
        sampling_params.stop = list(sampling_params.stop or ())
        sampling_params.__post_init__()  # Its fields were set after vLLM had checked them.
        if not self._pools:
            return list(self._llm.generate(prompts, sampling_params, **options))
        count, outputs = len(self._pools), [None] * len(prompts)
        shares = [
            pool.submit(_generate, prompts[i::count], sampling_params)
            for i, pool in enumerate(self._pools)
        ]
        for index, share in enumerate(shares):
            outputs[index::count] = share.result()
        return outputs

    def _start_replicas(self, count: int, arguments: dict[str, Any]) -> int:
        tp = arguments["tensor_parallel_size"]
        shares = [""] * count if environment.CPU_MODE.get() else chip.divide_cores(tp, count)
        context = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, context) for _ in shares]
        starts = [
            pool.submit(_start, cores, count, arguments)
            for pool, cores in zip(self._pools, shares, strict=True)
        ]
        return min(each.result() for each in starts)


def _open(arguments: dict[str, Any]) -> Any:
    from vllm import LLM

    return LLM(**arguments)


def _length(llm: Any) -> int:
    return int(llm.llm_engine.model_config.max_model_len)


def _start(cores: str, replicas: int, arguments: dict[str, Any]) -> int:
    global _replica
    import torch

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if cores:
        os.environ["NEURON_RT_VISIBLE_CORES"] = cores
        os.environ.pop("NEURON_RT_NUM_CORES", None)
        print(f"A replica has NeuronCores {cores}.", flush=True)
    torch.set_num_threads(max(torch.get_num_threads() // replicas, 1))
    _replica = _open(arguments)
    return _length(_replica)


def _generate(prompts: list[Any], params: Any) -> list[Any]:
    return list(_replica.generate(prompts, params, use_tqdm=False)) if prompts else []
