"""Decides which of images, video and audio a checkpoint is served with, beside its text."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.compiler.jobs import WORKER_COUNT
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.settings import framework, pipeline, prebuilt
from vllm_neuron.settings.checkpoint import has_file
from vllm_neuron.towers.registry import modalities_of, why_no_tower

MODALITIES = "image", "video", "audio"
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_OWN_CHOICE = "the flags allow none"
REASON_KEY = "_neuron_why_no_media"  # In vLLM's hf_config, it takes the reason to every process.


def served(
    checkpoint: Checkpoint, args: Any, user_args: Mapping[str, Any]
) -> tuple[list[str], str | None]:
    """Returns the modalities that requests may have, and if there is none, why.

    ``args`` are the EngineArgs that vLLM gets, and ``user_args`` holds those that the user chose.
    It refuses a limit above 0 for any other, and a model for speech that could not hear.
    """
    limits = _limits(user_args.get("limit_mm_per_prompt") or args.limit_mm_per_prompt)
    # An image limit of 0 is the usual way to ask for text alone, so video follows it.
    limits.setdefault("video", 0 if limits.get("image") == 0 else None)
    own = modalities_of(checkpoint)
    wanted = [each for each in own if limits.get(each) != 0]
    reason = why_no_tower(checkpoint)
    if not reason and (not wanted or getattr(args, "language_model_only", False)):
        reason = _OWN_CHOICE
    is_asked = any(limits.values())
    reason = reason or _why_off(checkpoint, args, user_args, is_asked)
    for kind in (each for each in limits if limits[each] and (reason or each not in own)):
        cause = reason or f"this backend gives it only {' and '.join(own)} beside text"
        if reason != _OWN_CHOICE or kind not in own:
            raise UnsupportedError(
                f"--limit-mm-per-prompt asks for {kind} input, which {checkpoint.path} cannot be "
                f"served with: {cause}. Remove that limit, or set it to 0."
            )
    if reason and own == ["audio"] and (reason != _OWN_CHOICE or checkpoint.encoder_positions):
        raise UnsupportedError(f"{checkpoint.path} is of no use without audio, and {reason}.")
    return [] if reason else wanted, reason


def modalities_in(model_config: Any) -> list[str]:
    """Returns what ``served`` has decided, from the ModelConfig that vLLM then made."""
    if versions.IS_V0 or not model_config.is_multimodal_model:
        return []
    return list(filter(model_config.multimodal_config.get_limit_per_prompt, MODALITIES))


def why_none_in(model_config: Any) -> str | None:
    """Returns why ``served`` has switched a multimodal model's media off, if it has."""
    return getattr(model_config.hf_config, REASON_KEY, None)


def has_processor(checkpoint: Checkpoint, token: Any) -> bool:
    return any(has_file(checkpoint, name, token) for name in _PROCESSOR_FILES)


def _limits(given: Mapping[str, Any] | None) -> dict[str, int | None]:
    """A limit is a number, or a dictionary that may have one beside sizes for profiling."""
    limits = (given or {}).items()
    return {kind: each.get("count") if isinstance(each, dict) else each for kind, each in limits}


def _why_off(
    checkpoint: Checkpoint, args: Any, user_args: Mapping[str, Any], is_asked: bool
) -> str | None:
    if versions.IS_V0:
        return "media need vLLM 0.13 or later"
    if modalities_of(checkpoint) == ["audio"]:
        if versions.RELEASE < (0, 16):
            return "audio needs vLLM 0.16 or later"
        if not importlib.util.find_spec("soundfile"):
            return "the packages that read audio are missing; run pip install '.[audio]'"
    if pipeline.count(user_args) > 1:
        return "a pipeline takes only text"
    if args.tokenizer_mode == "mistral":
        return "media need Hugging Face's tokenizer, which --tokenizer-mode mistral rules out"
    if not has_processor(checkpoint, args.hf_token) or args.skip_tokenizer_init:
        return "media need the model's processor and tokenizer in Hugging Face's format"
    of_any_framework = {WORKER_COUNT, "target_modules"}
    is_for_a_library = set(user_args.get("override_neuron_config") or ()) - of_any_framework
    if is_for_a_library or STATIC not in framework.candidates(user_args.get("model_impl")):
        return f"only the {STATIC} framework takes media, and the settings ask for another"
    if prebuilt.lacks_tower() and not is_asked:
        return "the build in NEURON_COMPILED_ARTIFACTS is for text alone"
    return None
