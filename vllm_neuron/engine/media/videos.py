"""Measures a prompt's videos from their headers, or from the shapes of their frames."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable
from typing import Any

from vllm_neuron.compat import media
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.engine.media import images
from vllm_neuron.engine.media.measured import Measured, Undecoded, reading
from vllm_neuron.towers.base import Settings, Tower

_NAME = "A video"
_BYTES_VARIABLE = "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES"  # It and its default are vLLM 0.35's.
_DEFAULT_BYTES = 715_827_880
_REMEDY = "Send a shorter video, or have its frames scaled down with mm_processor_kwargs."


def undecoded(reader: Any, decode: Callable[[bytes], Any], data: bytes) -> Undecoded:
    """``reader`` is vLLM's VideoMediaIO, which chooses the frames to decode."""
    with reading(_NAME):
        header = media.video_header(data)
        frames = media.frames_to_decode(reader, data, header)
    # If vLLM keeps every frame, it has the processor pick among them.
    metadata = {"fps": header.fps, "do_sample_frames": frames == header.frames}
    return Undecoded(_NAME, header.height, header.width, lambda: decode(data), frames, metadata)


def undecoded_jpegs(reader: Any, decode: Callable[[], Any], text: str) -> Undecoded:
    """For vLLM's own format, a list of JPEG files in base64 with commas between them."""
    with reading(_NAME):
        files = media.jpegs_to_decode(reader, text)
        headers = [images.undecoded(bytes, base64.b64decode(each)) for each in files]
    if len(sizes := {(each.height, each.width) for each in headers}) > 1:
        raise BadRequest("A video's frames differ in size. Scale them to one.")
    return Undecoded(_NAME, *sizes.pop(), decode, len(headers))


def measured(tower: Tower, info: Any, settings: Settings, given: Any) -> Measured:
    videos = list(filter(None, map(_header, _listed(given))))
    processor, tokens = info.get_hf_processor().video_processor, 0
    for index, each in enumerate(videos):
        own, size = _of_video(settings, index), (each.height, each.width)
        tokens += tower.video_tokens(processor, own, each.frames, size, each.metadata)
    name = f"{len(videos)} video(s) of {sum(each.frames for each in videos)} frames"
    size_in_bytes = sum(3 * each.frames * each.height * each.width for each in videos)
    limit = int(os.environ.get(_BYTES_VARIABLE) or _DEFAULT_BYTES)
    # Frames that the caller has decoded take their memory already.
    if not 0 < limit < size_in_bytes or not any(isinstance(e, Undecoded) for e in _listed(given)):
        return Measured(name, tokens, _REMEDY)
    excess = (
        f"Decoded, the prompt's {name} take {size_in_bytes:,} bytes, and the limit is {limit:,} "
        f"({_BYTES_VARIABLE}). Send a shorter or a smaller video."
    )
    return Measured(name, tokens, _REMEDY, excess)


def _listed(given: Any) -> Any:
    """A list may hold several videos, or one video's frames."""
    if isinstance(given, list):
        is_one = given and not isinstance(given[0], Undecoded) and images.size_of(given[0])
        return [given] if is_one else given
    return given if getattr(given, "ndim", None) == 5 else [given]


def _header(video: Any) -> Undecoded | None:
    """Returns None for what is not a video. That is left for vLLM to refuse."""
    if isinstance(video, Undecoded):
        return video
    video = getattr(video, "media", video)  # vLLM 0.35's loaders wrap what they return.
    frames, metadata = video if isinstance(video, tuple) else (video, None)
    if isinstance(frames, list) or getattr(frames, "ndim", None) == 4:
        if not len(frames):
            raise BadRequest("A video has no frames.")
        if size := images.size_of(frames[0]):
            return Undecoded(_NAME, *size, lambda: video, len(frames), metadata or {})
    return None


def _of_video(settings: Settings, index: int) -> Settings:
    """A list of rates or of counts has one for each video."""
    return {
        name: _of_video(value, index)
        if name == "videos_kwargs"
        else value[index]
        if name in ("fps", "num_frames") and isinstance(value, list)
        else value
        for name, value in settings.items()
    }
