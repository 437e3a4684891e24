"""Patches of the V0 engine, which vLLM 0.9.2 has."""

from __future__ import annotations

import weakref
from typing import Any

from vllm.engine.llm_engine import LLMEngine
from vllm.engine.metrics import PrometheusStatLogger
from vllm.sampling_params import SamplingParams
from vllm.sequence import Sequence

from vllm_neuron.engine import adapters, admission
from vllm_neuron.patches import v0_failures
from vllm_neuron.patches.wrapping import around, needed_by


def install() -> None:
    _admit_requests()
    _keep_ids_apart()
    v0_failures.install()
    _hash_adapter_versions()
    _count_every_steps_drafts()


@needed_by("0.9.2")
def _count_every_steps_drafts() -> None:
    """Once an interval, vLLM adds one step's draft counts to its counters, and drops the rest."""

    @around(PrometheusStatLogger, "log")
    def _(original: Any, logger: Any, stats: Any) -> None:
        logger.local_interval = -1  # This logger uses the interval for nothing else.
        original(logger, stats)


@needed_by("0.9.2")
def _hash_adapter_versions() -> None:
    """vLLM's prefix cache knows an adapter by its id, which may later mean other weights."""

    @around(Sequence, "extra_hash")
    def _(original: Any, sequence: Any) -> Any:
        request = sequence.lora_request
        hashed = original(sequence)
        return hash((hashed, adapters.snapshot_of(request))) if request else hashed


@needed_by("0.9.2")
def _keep_ids_apart() -> None:
    """vLLM names a request's n samples after it, and dies if a client has chosen such a name."""

    @around(LLMEngine, "_add_processed_request")
    def _(original: Any, engine: Any, request_id: str, *args: Any, **kwargs: Any) -> Any:
        if "_parallel_sample_" not in request_id:
            return original(engine, request_id, *args, **kwargs)
        groups = vars(engine).setdefault("_neuron_groups", weakref.WeakValueDictionary())
        if (earlier := groups.get(request_id)) and not earlier.is_finished():
            raise ValueError(f"The request id {request_id} is in use. Choose another.")
        if group := original(engine, request_id, *args, **kwargs):
            groups[request_id] = group
        return group


@needed_by("0.9.2")
def _admit_requests() -> None:
    """Checks each request before it is queued. V0 never calls the platform's validate_request."""

    @around(LLMEngine, "_add_processed_request")
    def _(
        original: Any, engine: Any, request_id: str, processed_inputs: Any, params: Any, **rest: Any
    ) -> Any:
        validator = admission.validator_of(engine.vllm_config)
        if processed_inputs.get("mm_kwargs") or "prompt_embeds" in processed_inputs:
            raise ValueError("This backend takes only text or token ids as a prompt.")
        if any(processed_inputs.get("token_type_ids") or ()):
            raise ValueError("token_type_ids are not supported on Neuron. Leave them out.")
        validator.check(processed_inputs.get("prompt_token_ids"), params)
        if lora := rest["lora_request"]:
            rest["lora_request"] = adapters.with_snapshot(validator.check_adapter(lora))
        if isinstance(params, SamplingParams) and params.max_tokens is None:
            # With speculation, vLLM subtracts from max_tokens, which fails for None.
            params = params.clone()
            params.max_tokens = engine.model_config.max_model_len
        return original(engine, request_id, processed_inputs, params, **rest)
