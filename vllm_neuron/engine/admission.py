"""Refuses a request before it is scheduled, if it could not be served as asked."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.core.options import HIGHEST_LIBRARY_TEMPERATURE
from vllm_neuron.device.spec import Spec
from vllm_neuron.engine.options import refuse_unknown_fields
from vllm_neuron.model.architecture import shared_meta_model
from vllm_neuron.model.peft import Layers, adaptable, read_adapter, stamp
from vllm_neuron.settings import nnsight
from vllm_neuron.settings.checkpoint import adapter_folder
from vllm_neuron.settings.resolve import spec_of
from vllm_neuron.towers.registry import served_tower

_MUST_BE_FINITE = "temperature top_p min_p repetition_penalty frequency_penalty presence_penalty"
# These options need logits. Each maps to the value at which it is off.
_NEEDS_LOGITS: dict[str, Any] = {
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty", "min_tokens"), 0),
    "repetition_penalty": 1,
    **dict.fromkeys(
        """seed logit_bias allowed_token_ids bad_words logprobs logprob_token_ids prompt_logprobs
        structured_outputs guided_decoding logits_processors thinking_token_budget
        _real_n""".split()
    ),
}
_MEDIA = {"image": "an image", "video": "a video", "audio": "audio"}


def why_no_media(names: Iterable[str], served: Sequence[str]) -> str | None:
    """Says why a request is refused, if a key or a type of its parts names another modality."""
    words = {word for name in names for word in name.split("_")}.difference(served)
    if not (found := [text for word, text in _MEDIA.items() if word in words]):
        return None
    taken = " and ".join(["text", *(each.replace("image", "images") for each in served)])
    return f"This request has {' and '.join(found)}, and this server takes only {taken}."


def validator_of(vllm_config: Any) -> RequestValidator:
    """Returns the configuration's validator. It is made once, and keeps what it has read."""
    holder = vllm_config.model_config
    if not hasattr(holder, "_neuron_validator"):
        spec, takes_traces = spec_of(vllm_config), vllm_config.additional_config[nnsight.KEY]
        holder._neuron_validator = RequestValidator(spec, holder.get_vocab_size(), takes_traces)
    validator: RequestValidator = holder._neuron_validator
    return validator


class RequestValidator:
    """Checks each request's prompt, sampling parameters and adapter against the model."""

    def __init__(self, spec: Spec, vocabulary: int, takes_traces: bool) -> None:
        self._takes_traces = takes_traces
        self._spec = spec
        self._vocabulary = vocabulary
        self._tower = served_tower(spec)
        self._has_logits = frameworks.returns_logits(spec)
        self._good_adapters: dict[str, tuple[str | int, ...]] = {}

    def check(self, prompt: Sequence[int] | None, params: Any) -> None:
        """Raises ValueError if the prompt or the parameters cannot be served as they are."""
        if not prompt:
            raise ValueError("The prompt is empty. Send text or token ids.")
        self._require_tokens("The prompt", (min(prompt), max(prompt)))
        # An embedding request has PoolingParams, which need no further checks.
        if not hasattr(params, "temperature"):
            return
        refuse_unknown_fields(params)
        if "nnsight_mediator" in (params.extra_args or ()):
            if not self._takes_traces:
                raise ValueError("This engine runs no NNsight traces. Use nnsight's VLLM class.")
            if params.prompt_logprobs is not None:
                raise ValueError("A trace cannot go with prompt_logprobs. Ask for them apart.")
        biases = params.logit_bias or {}
        numbers = [(name, getattr(params, name)) for name in _MUST_BE_FINITE.split()]
        for name, value in (*numbers, *(("logit_bias", bias) for bias in biases.values())):
            # Minus infinity is a common way to ban a token.
            if not math.isfinite(value) and not (name == "logit_bias" and value < 0):
                raise ValueError(f"{name} must be a finite number, not {value}.")
        self._require_tokens("logit_bias", map(int, biases))
        self._require_tokens("allowed_token_ids", params.allowed_token_ids or ())
        self._require_tokens("logprob_token_ids", getattr(params, "logprob_token_ids", None) or ())
        for word in params.bad_words_token_ids or ():
            self._require_tokens("bad_words", word)
        if not self._has_logits:
            self._require_device_sampler(params)

    def check_vectors(self, request: Any) -> None:
        """Raises ValueError if a V1 request's media or prompt embeddings cannot be served."""
        params = request.sampling_params
        if (embeddings := request.prompt_embeds) is not None:
            if not self._spec.takes_prompt_embeds:
                raise ValueError("Prompt embeddings need --enable-prompt-embeds.")
            width = shared_meta_model(self._spec.model).get_input_embeddings().weight.shape[1]
            if embeddings.shape[1:] != (width,) or not embeddings.isfinite().all():
                raise ValueError(f"prompt_embeds must be finite, and of shape [tokens, {width}].")
            if params.prompt_logprobs is not None:
                raise ValueError("Prompt embeddings have no tokens to give prompt_logprobs for.")
        if self._tower.is_attended and not request.mm_features:
            raise ValueError("Whisper answers only about audio. Send a clip with the prompt.")
        for feature in request.mm_features or ():
            if self._tower.bidirectional_tokens and params and params.prompt_logprobs is not None:
                raise ValueError(
                    "This model's image tokens attend to later ones, so a prompt with an image has "
                    "no prompt_logprobs."
                )
            inputs = feature.data.get_data() if feature.data else {}
            fields = self._tower.fields.get(feature.modality)
            if not fields or fields[0] not in inputs:
                raise ValueError(
                    f"Send the {feature.modality} itself, and not its embeddings or id."
                )
            place = feature.mm_position
            count = place.length if place.is_embed is None else int(place.is_embed.sum())
            if not self._tower.fits(inputs, count):
                raise ValueError(
                    f"The tower cannot make {count} tokens of {feature.modality} input of shape "
                    f"{list(inputs[fields[0]].shape)}. {self._tower.size_advice}"
                )
        # vLLM lets this length pass for a multimodal model, and then never finishes the prompt.
        is_full = len(request.prompt_token_ids or ()) >= self._spec.max_len
        if self._spec.takes_media and params and is_full:
            raise ValueError(
                f"The prompt leaves no room for an answer within max_model_len "
                f"({self._spec.max_len}). Shorten it, or send smaller media."
            )

    def _require_device_sampler(self, params: Any) -> None:
        """Refuses what a library's sampler cannot do. This is for graphs that return no logits."""
        options = _NEEDS_LOGITS.items()
        needs = [n for n, off in options if getattr(params, n, off) not in (off, {}, [])]
        if params.temperature == 0:
            needs = [name for name in needs if name not in ("seed", "min_p")]
        if params.temperature > HIGHEST_LIBRARY_TEMPERATURE:
            needs.append(f"a temperature over {HIGHEST_LIBRARY_TEMPERATURE:g}")
        is_greedy_only = self._spec.adopted and self._spec.adopted.is_greedy
        if is_greedy_only and params.temperature and params.top_k != 1:
            needs.append("a temperature over 0")
        if needs:
            listing = ", ".join(needs).replace("_real_n", "best_of")
            raise ValueError(
                f"This request needs logits for {listing}, and "
                "these graphs return none, since they sample on the device. "
                "Compile and start the server with VLLM_NEURON_SAMPLING=exact."
            )

    def check_adapter(self, request: Any) -> Any:
        """Checks that a LoRARequest's adapter fits the model.

        Returns a copy of the request whose path is the adapter's local folder.
        """
        lora = self._spec.lora
        if lora is None:
            raise ValueError("LoRA is not enabled. Start with --enable-lora.")
        request = copy.copy(request)
        request.lora_path = path = adapter_folder(request.lora_name, request.lora_path, self._spec)
        now, checked = stamp(path), self._good_adapters.get(path)
        # The worker may still hold an adapter whose files were deleted.
        if checked is None or now not in (checked, (path,)):
            read_adapter(path, self._layers, *lora.max_ranks)
            self._good_adapters[path] = now
        return request

    @functools.cached_property
    def _layers(self) -> Layers:
        return adaptable(self._spec.model, self._spec.lora_modules)

    def _require_tokens(self, where: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise ValueError(
                    f"{where} has the token id {token}, which is out of vocabulary. "
                    f"This model's ids run from 0 to {self._vocabulary - 1}."
                )
