"""Decides whether a multimodal checkpoint is served with its vision tower, or as a text model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.compiler.jobs import WORKER_COUNT
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.settings import framework, pipeline
from vllm_neuron.settings.checkpoint import has_file
from vllm_neuron.towers.registry import why_no_images

_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


def why_off(checkpoint: Checkpoint, args: Any, user_args: Mapping[str, Any]) -> str | None:
    """Says why requests may have no images, or returns None.

    ``args`` are the EngineArgs that vLLM gets, and ``user_args`` holds those that the user chose.
    """
    if reason := why_no_images(checkpoint):
        return reason
    if versions.IS_V0:
        return "images need vLLM 0.13 or later"
    limit = (args.limit_mm_per_prompt or {}).get("image")
    if isinstance(limit, dict):
        limit = limit.get("count")
    if limit == 0 or getattr(args, "language_model_only", False):
        return "the flags allow none"
    if pipeline.count(user_args) > 1:
        if limit:
            raise UnsupportedError(
                "--limit-mm-per-prompt asks for images, and a pipeline takes only text. "
                "Remove that flag, or --pipeline-parallel-size."
            )
        return "a pipeline takes only text"
    if args.runner == "pooling" or args.convert not in ("auto", "none"):
        return "only a model that generates text takes them"
    has_processor = any(has_file(checkpoint, name, args.hf_token) for name in _PROCESSOR_FILES)
    is_mistrals = "mistral" in (args.config_format, args.tokenizer_mode)
    if not has_processor or is_mistrals or args.skip_tokenizer_init:
        return "they need the model's processor and tokenizer in Hugging Face's format"
    is_for_a_library = set(user_args.get("override_neuron_config") or ()) - {WORKER_COUNT}
    if is_for_a_library or STATIC not in framework.candidates(user_args.get("model_impl")):
        return f"only the {STATIC} framework takes them, and the settings ask for another"
    return None
