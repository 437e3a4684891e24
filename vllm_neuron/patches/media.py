"""Lets vLLM process the media that fit, if we run the model's tower. Refuses others by name."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import logging
from contextvars import ContextVar
from typing import Any

from urllib3.util import parse_url

from vllm_neuron.compat import media, versions
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.engine.admission import why_no_media
from vllm_neuron.engine.media import images, limits, videos
from vllm_neuron.engine.media.measured import Undecoded
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.text_config import OTHER_PARTS, SECTIONS
from vllm_neuron.patches import arguments, speech
from vllm_neuron.patches.wrapping import around, needed_by, set_to
from vllm_neuron.settings.checkpoint import architecture_name, describe_target
from vllm_neuron.settings.media import MODALITIES, REASON_KEY, modalities_in, served, why_none_in

logger = logging.getLogger(__name__)

# This is set while vLLM makes the ModelConfig of a target that takes media.
_takes_media: ContextVar[bool] = ContextVar("vllm_neuron_takes_media", default=False)
_MARK = "_neuron_takes_media"  # And this is then set in its ``hf_config``.


def is_marked(hf_config: Any) -> bool:
    return hasattr(hf_config, _MARK)


def install() -> None:
    _load_no_processor()
    _limit_media()
    _refuse_media()
    _keep_covered_images()


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _load_no_processor() -> None:
    """vLLM loads and tries out a processor for any class of its own that takes media.

    A limit of 0 for each modality would stop that only on later releases, and only for the classes
    that vLLM has. So unless we take media, it inspects a text model's class.
    """
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

    @around(EngineArgs, "create_model_config")
    def decide(original: Any, args: Any, *rest: Any, **options: Any) -> Any:
        modalities, reason = _modalities(args)
        if "audio" in modalities and isinstance(args, AsyncEngineArgs):
            speech.install()
        with set_to(_takes_media, bool(modalities)):
            model = original(_for_media(args, modalities) if modalities else args, *rest, **options)
        if reason:
            setattr(model.hf_config, REASON_KEY, reason)
        return model

    @around(importlib.import_module(ModelConfig.__module__), "get_config")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        is_multimodal = any(getattr(config, key, None) for key in (*SECTIONS, *OTHER_PARTS))
        if _takes_media.get():
            setattr(config, _MARK, True)
        elif is_multimodal:
            config.architectures = ["LlamaForCausalLM"]
        return config


def _modalities(args: Any) -> tuple[list[str], str | None]:
    """Returns the modalities that are served, and why a multimodal model has none."""
    try:
        checkpoint = describe_target(args)
    except UnsupportedError:
        return [], None  # It is refused later, where vLLM may have the better message.
    logger.info("Resolved architecture: %s", architecture_name(checkpoint))
    modalities, reason = served(checkpoint, args, arguments.given_so_far())
    if not checkpoint.whole_config:
        return modalities, None
    if reason:
        logger.info(
            "Serving the text decoder (%s) of the multimodal model %s. A request with media is "
            "refused, because %s.",
            checkpoint.config["model_type"], checkpoint.whole_config["model_type"], reason,
        )  # fmt: skip
    return modalities, reason


def _for_media(args: Any, modalities: list[str]) -> Any:
    """Has vLLM hand the worker finished arrays of these modalities, and nothing of the others."""
    args = copy.copy(args)
    others = {each: 0 for each in MODALITIES if each not in modalities}
    args.limit_mm_per_prompt = {**(args.limit_mm_per_prompt or {}), **others}
    # That cache counts an image as sent even if its request is then refused, and the engine fails
    # on the next request with that image.
    args.mm_processor_cache_gb = 0
    for name in "config_format", "tokenizer_mode":  # Mistral's own formats have another processor.
        if getattr(args, name) == "auto":
            setattr(args, name, "hf")
    if hasattr(args, "mm_device_do_normalize"):
        args.mm_device_do_normalize = False
    return args


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _refuse_media() -> None:
    """vLLM would fetch a chat's media first, and then say that the model is not multimodal."""

    @around(*media.chat_part_parser())
    def _(original: Any, part: Any, mm_parser: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(part, dict):
            _require_served([str(part.get("type")), *part], mm_parser)
        return original(part, mm_parser, *args, **kwargs)

    def check(original: Any, owner: Any, prompt: Any, mm_data: Any, *args: Any, **kw: Any) -> Any:
        _require_served(mm_data, owner)
        return original(owner, prompt, mm_data, *args, **kw)

    for owner, name in media.prompt_processors():
        around(owner, name)(check)
    if versions.IS_V0:
        return
    from vllm.v1.engine.input_processor import InputProcessor

    @around(InputProcessor, "process_inputs")  # 0.16 looks at the media here first.
    def check_early(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        for each in *args, kwargs.get("prompt"):
            if isinstance(each, dict):
                _require_served(each.get("multi_modal_data") or (), processor)
        return original(processor, *args, **kwargs)


def _require_served(names: Any, owner: Any) -> None:
    """``owner`` is an object of vLLM's that knows the ModelConfig."""
    config = getattr(owner, "_tracker", owner).model_config
    if reason := why_no_media(names, modalities_in(config)):
        cause = why_none_in(config)
        raise BadRequest(reason + f" The model's media are off, because {cause}." * bool(cause))


@needed_by("0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _limit_media() -> None:
    """vLLM decodes and scales all of a prompt's media, and only then looks at its length."""
    if versions.IS_V0:
        return

    @around(*media.chat_part_parser())
    def _(original: Any, part: Any, mm_parser: Any, *args: Any, **kwargs: Any) -> Any:
        tracker = mm_parser._tracker
        if not tracker.model_config.is_multimodal_model:
            return original(part, mm_parser, *args, **kwargs)
        _put_off_decoding(mm_parser._connector)
        parsed = original(part, mm_parser, *args, **kwargs)
        count = len(tracker._items_by_modality.get("image", ()))
        images.require_count(tracker.model_config, count)
        return parsed

    def admit(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(owner, *args, **kwargs)
        data, options = call.arguments["mm_data"], call.arguments.get("mm_processor_kwargs")
        if data:
            call.arguments["mm_data"] = limits.admitted(
                media.processor_of(owner), data, options or {}
            )
        return original(*call.args, **call.kwargs)

    for owner, name in media.prompt_processors():
        around(owner, name)(admit)
    from vllm.multimodal.parse import MultiModalDataParser
    from vllm.v1.engine.input_processor import InputProcessor

    @around(MultiModalDataParser, "_get_video_with_metadata")
    def count_undecoded(original: Any, parser: Any, video: Any) -> Any:
        """vLLM 0.16 parses a prompt's media to count them, before we have admitted them."""
        return (video, {}) if isinstance(video, Undecoded) else original(parser, video)

    @around(InputProcessor, "__init__")
    def load_at_start(original: Any, inputs: Any, *args: Any, **kwargs: Any) -> None:
        """Up to vLLM 0.16, the first request with an image would wait for the processor's files."""
        original(inputs, *args, **kwargs)
        if versions.RELEASE < (0, 17) and inputs.model_config.is_multimodal_model:
            media.processor_of(inputs.input_preprocessor).info.get_hf_processor()


def _put_off_decoding(connector: Any) -> None:
    """Has one chat's MediaConnector read only headers of images and videos, until all are known."""

    def load(original: Any, url: str, reader: Any, **options: Any) -> Any:
        _read_headers(reader)
        if url[:4].lower() == "http":
            # vLLM 0.16 checks the domain with this parser, and would fetch with another.
            url = parse_url(url).url
        return original(url, reader, **options)

    for name in {"load_from_url", "load_from_url_async"} - vars(connector).keys():
        setattr(connector, name, functools.partial(load, getattr(connector, name)))


def _read_headers(reader: Any) -> None:
    """``reader`` is one of vLLM's MediaIO objects. That for audio has limits of its own."""
    if hasattr(reader, "video_loader"):
        load_base64 = reader.load_base64
        reader.load_bytes = functools.partial(videos.undecoded, reader, reader.load_bytes)
        reader.load_base64 = lambda kind, text: (
            videos.undecoded_jpegs(reader, lambda: load_base64(kind, text), text)
            if kind.lower() == "video/jpeg"
            else load_base64(kind, text)
        )
    elif hasattr(reader, "image_mode"):
        reader.load_bytes = functools.partial(images.undecoded, reader.load_bytes)
    else:
        return
    reader.load_file = lambda path: reader.load_bytes(path.read_bytes())


@needed_by("0.35.0")
def _keep_covered_images() -> None:
    """vLLM withholds an image that a prefix hit covers. We need it again after a lost device."""
    if versions.IS_V0:
        return
    from vllm.v1.core.sched import output

    if hasattr(output, "strip_covered_mm_data"):

        @around(output, "strip_covered_mm_data")
        def _(original: Any, features: Any, *_: Any, **__: Any) -> Any:
            return features
