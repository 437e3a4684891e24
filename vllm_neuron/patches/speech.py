"""Mends vLLM's routes for speech, where they would lose words or answer a bad file with a 500."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

from vllm_neuron.compat import media, versions
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.engine.media import audio
from vllm_neuron.patches.wrapping import around, needed_by

_SECONDS_A_TIMESTAMP = 0.02
_FEWEST_MULTILINGUAL_TOKENS = 51865
_LANGUAGE_AND_TASK = re.compile(r"<\|[a-z]+\|><\|[a-z]+\|>(?=<\|notimestamps\|>$)")
_PREVIOUS_TEXT = "<|startofprev|>"
# The seconds of each chunk that the request's recording has been cut into.
_chunks: ContextVar[list[float]] = ContextVar("vllm_neuron_chunks")


@functools.cache
def install() -> None:
    """Only a server for a model that hears calls this, since the imports are slow."""
    serving = media.speech_serving()
    if versions.RELEASE < (0, 17):
        _check_files(serving)
        _detect_language(serving)
        _begin_with_previous_text()
    _mend_prompts(serving)
    _mend_segments(serving)


@needed_by("0.16.0", "0.24.0", "0.35.0")
def _mend_prompts(serving: Any) -> None:
    """vLLM tells even an English-only Whisper a language and a task, which it has not learnt.

    vLLM 0.16 also misspells the token before a request's own ``prompt``.
    """

    @around(serving, "__init__")
    def _(original: Any, routes: Any, *args: Any, **kwargs: Any) -> None:
        original(routes, *args, **kwargs)
        if routes.model_config.is_encoder_decoder:
            routes.model_cls = _mended(routes.model_cls, _is_english_only(routes))

    @around(serving, "_preprocess_speech_to_text")
    async def preprocess(
        original: Any, routes: Any, request: Any, audio_data: bytes, *args: Any, **kwargs: Any
    ) -> Any:
        if not audio_data:
            raise BadRequest(audio.EMPTY)
        if _is_english_only(routes):
            if (request.language or "en") != "en":
                raise BadRequest("This Whisper knows only English. Serve a multilingual one.")
            request.language = "en"
        _chunks.set([])
        return await original(routes, request, audio_data, *args, **kwargs)


def _is_english_only(routes: Any) -> bool:
    config = routes.model_config
    return bool(config.is_encoder_decoder and config.get_vocab_size() < _FEWEST_MULTILINGUAL_TOKENS)


def _mended(model_class: Any, is_english_only: bool) -> Any:
    def get_generation_prompt(*args: Any, **kwargs: Any) -> Any:
        prompt = model_class.get_generation_prompt(*args, **kwargs)
        samples, rate = prompt["encoder_prompt"]["multi_modal_data"]["audio"]
        _chunks.get([]).append(len(samples) / rate)
        text = re.sub(r"^<\|prev\|>\s*", f"{_PREVIOUS_TEXT} ", prompt["decoder_prompt"]["prompt"])
        if is_english_only:
            text = _LANGUAGE_AND_TASK.sub("", text)
        prompt["decoder_prompt"]["prompt"] = text
        return prompt

    changes = {"get_generation_prompt": staticmethod(get_generation_prompt)}
    return type(model_class.__name__, (model_class,), changes)


@needed_by("0.16.0", "0.24.0", "0.35.0")
def _mend_segments(serving: Any) -> None:
    """vLLM drops a chunk's last words if no timestamp follows them, so the chunk's end does.

    vLLM 0.16 also takes every chunk for 30 seconds long, though it cuts at a pause before that.
    """

    @around(serving, "_get_verbose_segments")
    def _(original: Any, routes: Any, *, tokens: Any, log_probs: Any, **others: Any) -> Any:
        lengths, start = _chunks.get(), others["start_time"]
        starts = list(accumulate(lengths[:-1], initial=0.0))
        if versions.RELEASE < (0, 17):
            index = round(start / routes.asr_config.max_audio_clip_s)
        else:
            index = min(range(len(starts)), key=lambda at: abs(starts[at] - start))
        tokens, log_probs = _closed(routes.tokenizer, tokens, log_probs, lengths[index])
        segments = original(routes, tokens=tokens, log_probs=log_probs, **others)
        return list(_moved(segments, starts[index] - start))


def _closed(tokenizer: Any, tokens: Any, log_probs: Any, seconds: float) -> tuple[Any, Any]:
    """Returns a chunk's tokens and their logprobs, with a timestamp at the end."""
    from vllm.logprobs import Logprob

    first = tokenizer.convert_tokens_to_ids("<|0.00|>")
    spoken = tokens[:-1] if tokens[-1] == tokenizer.eos_token_id else tokens
    if spoken and spoken[-1] >= first:
        return tokens, log_probs
    end = max([first + round(seconds / _SECONDS_A_TIMESTAMP), *spoken])
    return (*spoken, end), [*(log_probs[at] for at in range(len(spoken))), {end: Logprob(0.0)}]


def _moved(segments: list[Any], seconds: float) -> Iterator[Any]:
    for each in segments:
        yield each.model_copy(update={"start": each.start + seconds, "end": each.end + seconds})


@needed_by("0.16.0")
def _check_files(serving: Any) -> None:
    """vLLM 0.16 decodes a file of any length, and answers a corrupt one with a 500."""

    @around(serving, "_preprocess_speech_to_text")
    async def _(original: Any, routes: Any, request: Any, audio_data: bytes) -> Any:
        import librosa
        import soundfile

        if len(audio_data) <= routes.max_audio_filesize_mb << 20:  # vLLM refuses a larger one.
            audio.require_decodable(audio_data)
        try:
            return await original(routes, request, audio_data)
        except (soundfile.SoundFileError, librosa.ParameterError) as error:
            raise BadRequest(f"The audio file is corrupt: {error}") from error


@needed_by("0.16.0")
def _detect_language(serving: Any) -> None:
    """vLLM 0.16 takes speech for English unless the request names its language."""

    @around(serving, "_preprocess_speech_to_text")
    async def _(original: Any, routes: Any, request: Any, audio_data: bytes) -> Any:
        if request.language or not routes.model_config.is_encoder_decoder:
            return await original(routes, request, audio_data)
        request.language = "en"
        prompts, seconds = await original(routes, request, audio_data)
        request.language = await _likeliest_language(routes, prompts[0]["encoder_prompt"])
        for each in (prompt["decoder_prompt"] for prompt in prompts):
            before, _, after = each["prompt"].rpartition("<|en|>")
            each["prompt"] = f"{before}<|{request.language}|>{after}"
        return prompts, seconds


async def _likeliest_language(routes: Any, heard: Any) -> str:
    """Whisper says the language as its first token."""
    from vllm import SamplingParams
    from vllm.utils import random_uuid

    tokens = routes.tokenizer.convert_tokens_to_ids
    codes = {tokens(f"<|{each}|>"): each for each in routes.model_cls.supported_languages}
    prompt = {"encoder_prompt": heard, "decoder_prompt": {"prompt": "<|startoftranscript|>"}}
    params = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=list(codes))
    outputs = [each async for each in routes.engine_client.generate(prompt, params, random_uuid())]
    return str(codes[outputs[-1].outputs[0].token_ids[0]])


@needed_by("0.16.0")
def _begin_with_previous_text() -> None:
    """vLLM 0.16 would put the token that starts a transcript before the previous text too."""
    from vllm.inputs.preprocess import InputPreprocessor

    @around(InputPreprocessor, "_prepare_decoder_input_ids")
    def _(original: Any, inputs: Any, tokens: list[int]) -> Any:
        begins_so = tokens[:1] == [inputs.get_tokenizer().convert_tokens_to_ids(_PREVIOUS_TEXT)]
        return tokens if begins_so else original(inputs, tokens)
