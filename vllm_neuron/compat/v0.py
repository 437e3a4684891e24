"""Patches of vLLM 0.9.2."""

from __future__ import annotations

from typing import Any

from vllm.engine.llm_engine import LLMEngine
from vllm.engine.metrics import PrometheusStatLogger
from vllm.sampling_params import SamplingParams
from vllm.sequence import Sequence

from vllm_neuron.compat.wrapping import around
from vllm_neuron.engine import adapters, admission


def install() -> None:
    _admit_requests()
    _hash_adapter_versions()
    _count_every_steps_drafts()


def _count_every_steps_drafts() -> None:
    """Once an interval, vLLM adds one step's draft counts to its counters, and drops the rest."""

    @around(PrometheusStatLogger, "log")
    def _(original: Any, logger: Any, stats: Any) -> None:
        logger.local_interval = -1  # It times nothing else.
        original(logger, stats)


def _hash_adapter_versions() -> None:
    """vLLM's prefix cache knows an adapter by its id, which may later mean other weights."""

    @around(Sequence, "extra_hash")
    def _(original: Any, sequence: Any) -> Any:
        request = sequence.lora_request
        return (
            hash((original(sequence), adapters.held_by(request))) if request else original(sequence)
        )


def _admit_requests() -> None:
    """V0 never calls the platform's validate_request."""

    @around(LLMEngine, "_add_processed_request")
    def _(
        original: Any,
        engine: Any,
        request_id: str,
        processed_inputs: Any,
        params: Any,
        **rest: Any,
    ) -> Any:
        gate = admission.gate_of(engine.vllm_config)
        gate.check(processed_inputs.get("prompt_token_ids"), params)
        if rest["lora_request"]:
            rest["lora_request"] = adapters.holding(gate.check_adapter(rest["lora_request"]))
        if isinstance(params, SamplingParams) and params.max_tokens is None:
            params = params.clone()  # The processor of several tokens a step subtracts from it.
            params.max_tokens = engine.model_config.max_model_len
        return original(engine, request_id, processed_inputs, params, **rest)
