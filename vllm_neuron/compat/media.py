"""Where each release of vLLM first meets a request's images, video and audio."""

from __future__ import annotations

import contextlib
import importlib
import io
import math
from typing import Any, NamedTuple

from vllm_neuron.compat.versions import RELEASE

# The newest comes first, because the older name may live on as the newer one's package.
_CHAT_MODULES = "vllm.renderers.chat_utils.chat_message", "vllm.renderers.chat_utils"


def chat_part_parser() -> tuple[Any, str]:
    """Returns the module and the name of the function that reads one part of a chat message."""
    for path in _CHAT_MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            module = importlib.import_module(path)
            break
    else:
        module = importlib.import_module("vllm.entrypoints.chat_utils")
    name = "parse_chat_message_content_part"
    return module, name if hasattr(module, name) else f"_{name}"


def prompt_processors() -> list[tuple[Any, str]]:
    """Returns the class and the name of each method that is given a prompt's multi_modal_data."""
    owners = []
    for module, name in (
        ("vllm.inputs.preprocess", "InputPreprocessor"),
        ("vllm.renderers.base", "BaseRenderer"),
    ):
        with contextlib.suppress(ModuleNotFoundError):
            owners.append(getattr(importlib.import_module(module), name, None))
    methods = "_process_multimodal", "_process_multimodal_async"
    return [(owner, name) for owner in owners for name in methods if hasattr(owner, name)]


def processor_of(owner: Any) -> Any:
    """Returns the multimodal processor of an instance of one of those classes."""
    return (getattr(owner, "get_mm_processor", None) or owner._get_mm_processor)()


def open_image(file: Any) -> Any:
    """Reads an image's header. Later releases allow only some of Pillow's formats."""
    from PIL import Image
    from vllm.multimodal import image

    return getattr(image, "open_image", Image.open)(file)


class VideoHeader(NamedTuple):
    frames: int
    height: int
    width: int
    fps: float


def video_header(data: bytes) -> VideoHeader:
    """Opens a video with OpenCV, as vLLM's default loader does, and decodes nothing."""
    import cv2

    file = io.BytesIO(data)
    capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload,unused-ignore]
    try:
        if not capture.isOpened():
            raise ValueError(
                "it is corrupt, or in no format that OpenCV knows." if data else "it is empty."
            )
        sizes = cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH
        frames, height, width = (int(capture.get(each)) for each in sizes)
        return VideoHeader(frames, height, width, capture.get(cv2.CAP_PROP_FPS))
    finally:
        capture.release()


class _Counted(BaseException):
    """Ends vLLM's loader once it has said how many bytes it is going to decode."""


def frames_to_decode(reader: Any, data: bytes, header: VideoHeader) -> int:
    """Returns how many frames vLLM's VideoMediaIO will take from a video."""
    from vllm.multimodal.media import video

    def stop(size_in_bytes: int) -> None:
        raise _Counted(size_in_bytes)

    # Later releases have a loader for each family of models, and each reports before it decodes.
    if hasattr(video, "charging_sampled_frames"):
        try:
            with video.charging_sampled_frames(stop):
                return len(
                    reader.video_loader.load_bytes(data, reader.num_frames, **reader.kwargs)[0]
                )
        except _Counted as counted:
            return int(counted.args[0] // (3 * header.height * header.width))
    counts = [header.frames, reader.num_frames]
    if (fps := reader.kwargs.get("fps", 0)) > 0:
        counts.append(max(math.floor(header.frames / header.fps * fps), 1))
    return int(min((each for each in counts if each > 0), default=1))


def jpegs_to_decode(reader: Any, text: str) -> list[str]:
    """Returns the frames that vLLM takes from a list of JPEG files. 0.16 takes them all."""
    files = text.split(",")
    return files[: reader.num_frames] if RELEASE >= (0, 17) and reader.num_frames > 0 else files


def speech_serving() -> Any:
    """Returns the class behind vLLM's routes for transcription and translation."""
    with contextlib.suppress(ModuleNotFoundError):
        module = importlib.import_module("vllm.entrypoints.speech_to_text.base.serving")
        return getattr(module, "SpeechToTextBaseServing", None) or module.OpenAISpeechToText
    path = "vllm.entrypoints.openai.speech_to_text.speech_to_text"
    return importlib.import_module(path).OpenAISpeechToText
