"""Refuses whatever sentence-transformers saved that would change an answer and is not applied."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from vllm.transformers_utils import config as vllm_files

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import activations
from vllm_neuron.settings import sentence_modules
from vllm_neuron.settings.checkpoint import tokenizer_of
from vllm_neuron.settings.sentence_modules import Module

_POOLED = "sentence_embedding"
_ENDS = "module_input_name", "module_output_name"
# The modules that we apply, each with the settings that are applied or harmless.
_MODULES = {
    "Transformer": (),
    "Pooling": ("embedding_dimension", "word_embedding_dimension", "include_prompt"),
    "Dense": ("in_features", "out_features", "bias", "activation_function", *_ENDS),
    "Normalize": _ENDS,
    "Dropout": (),
}
_APPLIED = "activation_fn", "truncate_dim", "max_seq_length"
# These say how fast or how precisely to compute, or what a caller may ask for by name.
_HARMLESS = """
    __version__ backend unpad_inputs keep_in_fp32_modules similarity_fn_name
    prompts task_instructions query_length document_length
""".split()
# These hold arguments for transformers, of which the next ones leave the answer alone.
_ARGUMENTS = "model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs"
_HARMLESS_ARGUMENTS = frozenset(
    "trust_remote_code dtype torch_dtype attn_implementation use_cache padding_side".split()
)
_LENGTH_ARGUMENTS = {"max_length", "padding", "truncation"}
# The values that describe what we compute, for an embedding model and for a classifier.
_EXPECTED = {
    "model_type": ("SentenceTransformer", "CrossEncoder"),
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_output_name": ("token_embeddings", "scores"),
}
_OUTPUTS = "last_hidden_state", "logits"
# For these settings, the client can do the library's work.
_LEFT_TO_CLIENT = {
    "default_prompt_name": "Put that prompt before each text",
    "do_lower_case": "Send each text in lower case",
    "modality_config": "Send each text as the model's chat template formats it",
}


def require_applied(model_config: Any, classifies: bool) -> None:
    modules, saved = sentence_modules.listed(model_config), sentence_modules.settings(model_config)
    if classifies:
        _require_plain_classifier(modules, model_config.model)
    else:
        _require_plain_embedder(modules, saved, model_config.model)
    for key, value in saved.items():
        if value and not _is_accepted(key, saved, model_config, classifies):
            remedy = "Use a model without it"
            if key in _LEFT_TO_CLIENT:
                without = json.dumps({sentence_modules.OVERRIDES_KEY: {key: None}})
                remedy = f"{_LEFT_TO_CLIENT[key]}, and pass --hf-overrides '{without}'"
            raise UnsupportedError(
                f"{model_config.model} has the sentence-transformers setting {key}={value!r}, "
                f"which this backend does not apply. {remedy}."
            )


def _require_plain_classifier(modules: list[Module], model: str) -> None:
    for module in modules:
        if module.kind != "Transformer":
            raise UnsupportedError(
                f"{model} has a sentence-transformers {module.kind} module after its "
                "classifier, which this backend does not apply, so use a plain cross-encoder."
            )


def _require_plain_embedder(modules: list[Module], saved: dict[str, Any], model: str) -> None:
    kinds = [module.kind for module in modules]
    if "LogitScore" in kinds:
        raise UnsupportedError(
            f"{model} has a sentence-transformers LogitScore module, which this backend does not "
            "apply, so name its tokens as classifier_from_token in --hf-overrides "
            "(docs/pooling.md)."
        )
    if kinds == ["Transformer"]:
        raise UnsupportedError(
            f"{model} has no sentence-transformers Pooling module, so use a model that makes one "
            "vector of a text."
        )
    for index, module in enumerate(modules):
        if faults := list(_faults(module, index, saved)):
            raise UnsupportedError(
                f"{model} has a sentence-transformers {module.kind} module ({', '.join(faults)}) "
                "that this backend does not apply, so use a model that pools by CLS, mean or last "
                "token and then has only plain Dense and Normalize modules."
            )
        if module.kind == "Dense":
            activations.named(module.activation)


def _faults(module: Module, index: int, saved: dict[str, Any]) -> Iterator[str]:
    """Yields whatever keeps us from applying the module that stands at ``index``."""
    kind, settings = module.kind, module.settings
    if kind not in _MODULES or min(index, 2) != {"Transformer": 0, "Pooling": 1}.get(kind, 2):
        yield f"number {index + 1} in modules.json"
        return
    if kind == "Transformer" and module.folder not in ("", "."):
        yield f"in the folder {module.folder}"
    if kind in ("Pooling", "Dense") and not settings:
        yield f"{module.folder}, whose config.json is missing"
    for key, value in settings.items():
        is_known = key in _MODULES[kind] or (kind == "Pooling" and key.startswith("pooling_mode"))
        if value and (not is_known or (key in _ENDS and value != _POOLED)):
            yield f"{key}={value}"
    if kind == "Pooling":
        modes = sentence_modules.pooling_modes(settings)
        if len(modes) != 1 or modes[0] not in sentence_modules.MODES:
            yield f"pooling_mode={'+'.join(modes)}"
        # A request does not say where its prompt ends. The last token is never part of it.
        has_prompts = any((saved.get("prompts") or {}).values())
        if not settings.get("include_prompt", True) and has_prompts and modes != ["lasttoken"]:
            yield "include_prompt=False"


def _is_accepted(key: str, saved: dict[str, Any], model_config: Any, classifies: bool) -> bool:
    value = saved[key]
    if key in _EXPECTED:
        return bool(value == _EXPECTED[key][classifies])
    if key in _ARGUMENTS.split():
        return set(value) <= _HARMLESS_ARGUMENTS
    if key == "default_prompt_name":
        return not (saved.get("prompts") or {}).get(value)
    if key == "do_lower_case":  # vLLM does this to a single text, if it has read the setting.
        return not classifies and bool((model_config.encoder_config or {}).get(key))
    if key == "modality_config":
        plain = {"method": "forward", "method_output_name": _OUTPUTS[classifies]}
        return value.get("text") == plain and (
            "message" not in value or (classifies and _formats_pairs_alike(model_config))
        )
    if key == "processing_kwargs":
        # The settings of a chat template matter only where modality_config uses it.
        harmless = {"text", "image", "audio", "video", "chat_template"}
        return set(value) <= harmless and set(value.get("text") or ()) <= _LENGTH_ARGUMENTS
    return key in _APPLIED or key in _HARMLESS


def _formats_pairs_alike(model_config: Any) -> bool:
    """Later releases of vLLM apply a cross-encoder's chat template, but add special tokens too."""
    has_template = hasattr(vllm_files, "get_sentence_transformers_chat_template_kwargs")
    return has_template and not tokenizer_of(model_config).num_special_tokens_to_add()
