"""Accounts for every setting of generation_config.json that changes the answer in transformers."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import transformers

from vllm_neuron.errors import UnsupportedError

# vLLM takes these as the defaults of a request.
_APPLIED_BY_VLLM = "temperature top_k top_p min_p repetition_penalty max_new_tokens eos_token_id"
# A request says itself whether to sample, how long an answer may be, and how many it wants.
_LEFT_TO_REQUESTS = "do_sample max_length max_time num_return_sequences"
# These choose how transformers computes or reports an answer, or tune a method that is refused.
_HARMLESS = """
    transformers_version bos_token_id pad_token_id decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len return_legacy_cache prefill_chunk_size
    compile_config disable_compile continuous_batching_config low_memory
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    renormalize_logits remove_invalid_values
    early_stopping length_penalty num_beam_groups diversity_penalty
    is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_early_exit assistant_lookbehind target_lookbehind prompt_lookup_num_tokens
    max_matching_ngram_size speculation_type use_mtp
"""
_ACCEPTED = frozenset(f"{_APPLIED_BY_VLLM} {_LEFT_TO_REQUESTS} {_HARMLESS}".split())
# These settings are off at 1. Every other is off at 0, or when it is empty.
_OFF_AT_ONE = "num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"
_ONLY_IN_TRANSFORMERS_5 = "top_h", "assistant_ensemble_weight"


class Suppressed(NamedTuple):
    """The tokens that the model must not generate."""

    always: list[int]
    first: list[int]  # An answer does not begin with these.


def suppressed(model_config: Any) -> Suppressed:
    """Raises UnsupportedError if the settings ask for anything else that nothing would apply.

    The files are read once, and the result travels to the worker with the ModelConfig.
    """
    if not hasattr(model_config, "_neuron_suppressed_tokens"):
        model_config._neuron_suppressed_tokens = _read(model_config)
    tokens: Suppressed = model_config._neuron_suppressed_tokens
    return tokens


def _read(model_config: Any) -> Suppressed:
    is_wanted = model_config.generation_config != "vllm"
    saved = model_config.try_get_generation_config() if is_wanted else {}
    settings = saved | (model_config.override_generation_config or {})
    tokens, first = (
        _token_ids(name, settings.pop(name, None) or [])
        for name in ("suppress_tokens", "begin_suppress_tokens")
    )
    if (
        model_config.is_encoder_decoder
    ):  # These are the language and the task, which a request says.
        settings.pop("forced_decoder_ids", None)
    words = settings.get("bad_words_ids") or []
    if isinstance(words, list) and all(isinstance(w, list) and len(w) == 1 for w in words):
        settings.pop("bad_words_ids", None)
        ends = settings.get("eos_token_id")
        # transformers never takes the end of a sequence for a bad word.
        ends = set(ends if isinstance(ends, list) else [ends])
        tokens |= _token_ids("bad_words_ids", [word[0] for word in words]) - ends
    _refuse_others(settings)
    is_token = range(model_config.get_vocab_size()).__contains__
    return Suppressed(sorted(filter(is_token, tokens)), sorted(filter(is_token, first)))


def _token_ids(name: str, value: Any) -> set[int]:
    if not isinstance(value, list | tuple) or not all(isinstance(each, int) for each in value):
        raise UnsupportedError(
            f"{name} in the generation config must list token ids, not {value!r}, so correct it "
            "with --override-generation-config."
        )
    return set(value)


def _refuse_others(settings: dict[str, Any]) -> None:
    # transformers ignores a key that it does not define, so such a key changes no answer there.
    defined = {*vars(transformers.GenerationConfig()), *_ONLY_IN_TRANSFORMERS_5}
    unapplied = [key for key in settings if key in defined - _ACCEPTED]
    dropped = [key for key in unapplied if not key.startswith("_") and _is_on(key, settings[key])]
    if dropped:
        raise UnsupportedError(
            f"The model's generation config sets {', '.join(dropped)}, which neither vLLM nor this "
            "backend applies. To serve the model without that, pass --override-generation-config "
            f"'{json.dumps(dict.fromkeys(dropped))}'."
        )


def _is_on(key: str, value: Any) -> bool:
    if key.endswith("_token_id"):
        return value is not None
    return value not in (None, 1) if key in _OFF_AT_ONE else bool(value)
