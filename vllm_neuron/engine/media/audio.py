"""Measures a prompt's audio, and checks a file's header where vLLM does not."""

from __future__ import annotations

import io
import os
from typing import Any

import numpy as np

from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.engine.media.measured import Measured
from vllm_neuron.towers.base import Settings, Tower

_SECONDS_VARIABLE = "VLLM_MAX_AUDIO_DECODE_DURATION_S"  # It and its default are vLLM 0.35's.
_DEFAULT_SECONDS = 600
_BYTES_VARIABLE, _DEFAULT_BYTES = "VLLM_MAX_AUDIO_DECODE_BYTES", 256 << 20  # So are these.
EMPTY = "The audio is empty. Send a file that has sound in it."


def measured(tower: Tower, info: Any, settings: Settings, given: Any) -> Measured:
    extractor, tokens, seconds = info.get_feature_extractor(), 0, 0.0
    is_several = isinstance(given, list) and not (given and np.isscalar(given[0]))
    clips = given if is_several or getattr(given, "ndim", None) == 2 else [given]
    for clip in clips:
        clip = getattr(clip, "media", clip)  # vLLM 0.35's loaders wrap what they return.
        samples, rate = clip if isinstance(clip, tuple) else (clip, None)
        if not 0 < np.ndim(samples) < 3:  # This is not audio, and is left for vLLM to refuse.
            continue
        if not (samples := np.asarray(samples)).size:
            raise BadRequest(EMPTY)
        if not np.isfinite(samples).all():
            raise BadRequest("The audio has samples that are not finite, so its file is corrupt.")
        length = max(samples.shape) / (rate or extractor.sampling_rate)
        seconds += length
        try:
            tokens += tower.audio_tokens(
                int(length * extractor.sampling_rate / extractor.hop_length)
            )
        except ValueError as error:
            raise BadRequest(str(error)) from error
    return Measured(f"{seconds:.0f} seconds of audio", tokens, "Send less audio.")


def require_decodable(data: bytes) -> None:
    """Refuses a file that libsndfile cannot open, or that would be very large once decoded."""
    import soundfile

    try:
        header = soundfile.info(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        raise BadRequest(
            f"The audio file is corrupt, or not WAV, MP3, FLAC or Ogg: {error.error_string}"
        ) from error
    if not header.frames:
        raise BadRequest(EMPTY)
    for size, unit, variable, default in (
        (header.duration, "seconds", _SECONDS_VARIABLE, _DEFAULT_SECONDS),
        (
            header.frames * header.channels * 4,
            "bytes once decoded",
            _BYTES_VARIABLE,
            _DEFAULT_BYTES,
        ),
    ):
        if 0 < (limit := int(os.environ.get(variable) or default)) < size:
            raise BadRequest(
                f"The audio has {size:,.0f} {unit}, and the limit is {limit:,} ({variable}). Send "
                "it in shorter parts."
            )
