"""Accounts for every field of vLLM's SamplingParams, and turns them into the core's Options."""

from __future__ import annotations

import functools
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.core.options import Options
from vllm_neuron.core.thinking import ThinkingBudget
from vllm_neuron.settings import generation

# Our samplers honour these fields.
SAMPLED = frozenset(
    """
    temperature top_k top_p min_p seed repetition_penalty frequency_penalty presence_penalty
    logit_bias allowed_token_ids bad_words min_tokens logprobs logprob_token_ids prompt_logprobs
    structured_outputs guided_decoding logits_processors extra_args best_of thinking_token_budget
    """.split()
)
# vLLM honours these fields itself, before or after the worker runs.
ENGINE = frozenset(
    """
    n stop stop_token_ids ignore_eos max_tokens detokenize skip_special_tokens
    spaces_between_special_tokens include_stop_str_in_output truncate_prompt_tokens output_kind
    output_text_buffer_length flat_logprobs skip_clone skip_reading_prefix_cache stream_interval
    repetition_detection
    """.split()
)
# These fields are refused. Each maps to what the user can do instead.
REFUSED = {
    "watermarking": "Leave it unset.",
    "prompt_logprob_token_ids": "Use prompt_logprobs.",
    "prompt_logprob_start": "Use prompt_logprobs, and drop the first entries.",
    "routed_experts_prompt_start": "Leave it unset.",
    "trace_decode_token_ids": "Append the tokens to the prompt, and use prompt_logprobs.",
}

_GREEDY_BELOW = 1e-5  # vLLM treats a temperature below this as greedy.
# A repetition penalty of this, or of its inverse, already decides the token. A stronger one would
# turn float32 logits into zeros and infinities, and so lose their order.
_STRONGEST_PENALTY = 1e20


@functools.cache
def _other_fields(params_class: Any) -> dict[str, Any]:
    """Returns the fields that nothing honours, with their defaults.

    A field that a later vLLM adds ends up here, so it is refused and never silently ignored.
    """
    defaults = params_class()
    unknown = (name for name in params_class.__struct_fields__ if name not in SAMPLED | ENGINE)
    return {name: getattr(defaults, name) for name in unknown if not name.startswith("_")}


def refuse_unknown_fields(params: Any) -> None:
    """Raises ValueError if the request sets a field that neither we nor vLLM would honour."""
    for name, default in _other_fields(params.__class__).items():
        value = getattr(params, name)
        is_set = value is not None and value is not False if default is None else value != default
        # No answer is watermarked, so a request may opt out even where that is not the default.
        if is_set and (name, value) != ("watermarking", False):
            remedy = REFUSED.get(name, "Leave it unset.")
            raise ValueError(f"The sampling parameter {name} is not supported on Neuron. {remedy}")


def thinking_of(params: Any, vllm_config: Any) -> ThinkingBudget | None:
    """vLLM has refused a budget already if the server does not know how thinking is marked."""
    if (budget := getattr(params, "thinking_token_budget", None)) is None:
        return None
    marks = vllm_config.reasoning_config
    forced = marks.reasoning_end_token_ids
    closing = getattr(marks, "natural_reasoning_end_token_ids", None) or forced
    return ThinkingBudget(budget, marks.reasoning_start_token_ids, closing, forced)


def options_of(params: Any, model_config: Any, **others: Any) -> Options:
    """Converts vLLM's SamplingParams to the core's Options.

    By this point, V0 has already turned logit_bias, allowed tokens, bad words and grammars into
    logits processors.
    """
    vocabulary = model_config.get_vocab_size()
    stop_tokens = {token for token in params.all_stop_token_ids if 0 <= token < vocabulary}
    logprobs, logprob_tokens = params.logprobs, getattr(params, "logprob_token_ids", None) or ()
    if logprobs is None and (logprob_tokens or getattr(params, "_real_n", None)):
        logprobs = 0  # best_of ranks its candidates by their logprobs.
    penalty = min(params.repetition_penalty, _STRONGEST_PENALTY)
    return Options(
        temperature=0 if params.temperature < _GREEDY_BELOW else params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocabulary else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        min_p_last=versions.IS_V0,
        seed=params.seed,
        repetition_penalty=max(penalty, 1 / _STRONGEST_PENALTY),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias={int(token): bias for token, bias in (params.logit_bias or {}).items()},
        allowed_tokens=params.allowed_token_ids or (),
        bad_words=[word for word in params.bad_words_token_ids or () if word],
        suppressed_tokens=generation.suppressed(model_config).always,
        suppressed_first=generation.suppressed(model_config).first,
        min_tokens=params.min_tokens,
        max_tokens=params.max_tokens,
        stop_tokens=stop_tokens,
        ending_tokens=set(params.stop_token_ids or ()) if params.ignore_eos else stop_tokens,
        has_grammar=getattr(params, "structured_outputs", None) is not None,
        logprobs=logprobs,
        logprob_tokens=logprob_tokens,
        prompt_logprobs=params.prompt_logprobs,
        # V0 has no such setting, and reports the distribution that it sampled from.
        logprobs_mode=getattr(model_config, "logprobs_mode", "processed_logprobs"),
        **others,
    )
