"""Where each release of vLLM first meets a request's images, video and audio."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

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
