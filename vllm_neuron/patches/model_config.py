"""Makes vLLM see a checkpoint as we serve it: a text decoder with float weights.

vLLM reads and judges config.json before it asks the platform anything.
"""

from __future__ import annotations

import copy
import sys
from contextvars import ContextVar
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import rope, text_config
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights import formats
from vllm_neuron.patches.wrapping import around, needed_by, set_to
from vllm_neuron.settings import sentence_modules
from vllm_neuron.settings.checkpoint import describe_target, read_config

# The user's hf_overrides, while vLLM makes the target's ModelConfig.
_overrides: ContextVar[dict[str, Any] | None] = ContextVar("vllm_neuron_overrides", default=None)


def install() -> None:
    _hide_quantization()
    _follow_overrides()
    _explain_unreadable()
    _read_sentence_modules()


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _hide_quantization() -> None:
    """vLLM checks a stored format against its own kernels, which we do not use.

    It would refuse float32 and GPTQ's desc_act, and give a ModelOpt checkpoint an FP8 cache.
    """
    from vllm.config import ModelConfig

    @around(sys.modules[ModelConfig.__module__], "get_config")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        for part in config, *(getattr(config, key, None) for key in text_config.SECTIONS):
            for key in formats.CONFIG_KEYS:
                getattr(part, "__dict__", {}).pop(key, None)
        return config


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _follow_overrides() -> None:
    """Has vLLM work out the longest sequence from the settings that the model will really have.

    Each release heeds only one spelling of RoPE, and fails on some of the others or on a nested
    override. So vLLM gets none of those, and we write their effect into its decoder's config.
    """
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

    @around(EngineArgs, "create_model_config")
    def hold_back(original: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if not isinstance(given := args.hf_overrides or {}, dict):
            return original(args, *rest, **options)
        args, held_back = copy.copy(args), (*rope.KEYS, *text_config.SECTIONS)
        args.hf_overrides = {k: copy.deepcopy(v) for k, v in given.items() if k not in held_back}
        with set_to(_overrides, given):
            return original(args, *rest, **options)

    @around(ModelConfig, "get_and_verify_max_len")
    def _(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if (given := _overrides.get()) is None:  # This is a draft's config, or a later call.
            return original(model, *args, **kwargs)
        model.hf_overrides = given
        text, changes = model.hf_text_config, text_config.flattened(given)
        if text is not model.hf_config:
            text.update({k: v for k, v in changes.items() if k not in rope.KEYS})
        # vLLM 0.9.2 does not know the spelling of transformers 5 in config.json either.
        if set(changes) & set(rope.KEYS) or (versions.IS_V0 and hasattr(text, "rope_parameters")):
            _copy_rope(load_config(describe_target(model)), text)
        if changes and hasattr(model, "model_arch_config"):  # It keeps a copy of the sizes.
            model.model_arch_config = model.get_model_arch_config()
        return original(model, *args, **kwargs)


def _copy_rope(ours: Any, theirs: Any) -> None:
    settings = dict(getattr(ours, "rope_scaling", None) or {})
    if not rope.is_by_layer(settings):
        settings["rope_type"] = rope.kind_of(settings)
    if settings.get("rope_type") == "yarn":
        own_length = ours.max_position_embeddings
        length = settings.setdefault("original_max_position_embeddings", own_length)
        # vLLM 0.35 goes by this alone, and model cards leave it as it is.
        stretched = round(length * (settings.get("factor") or 1))
        theirs.max_position_embeddings = max(own_length, stretched)
    theirs.rope_scaling = theirs.rope_parameters = settings


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _explain_unreadable() -> None:
    """If vLLM fails on a config.json that we would refuse too, our message takes its place.

    vLLM would pass on transformers' exception, with advice that breaks its own installation.
    """
    from vllm.engine.arg_utils import EngineArgs

    @around(EngineArgs, "create_model_config")
    def _(original: Any, args: Any, *rest: Any, **options: Any) -> Any:
        try:
            return original(args, *rest, **options)
        except Exception:  # A config class may raise anything.
            if refusal := _our_refusal(args):
                raise refusal from None
            raise


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _read_sentence_modules() -> None:
    """vLLM takes the task, the pooling and the normalisation from sentence-transformers' files.

    It falls back to its defaults for a spelling that it does not know, and older releases know
    only the old layout. Every release overlooks where a Normalize module stands.
    """
    from vllm.transformers_utils import config

    @around(config, "get_hf_file_to_dict")
    def _(original: Any, file_name: str, *args: Any, **kwargs: Any) -> Any:
        return sentence_modules.in_old_layout(str(file_name), original(file_name, *args, **kwargs))


def _our_refusal(args: Any) -> UnsupportedError | None:
    try:
        read_config(args.hf_config_path or args.model, args.revision, args.hf_token)
    except UnsupportedError:
        return None  # vLLM's own message about a wrong path is as good as ours.
    try:
        load_config(describe_target(args))
    except UnsupportedError as refusal:
        return refusal
    return None
