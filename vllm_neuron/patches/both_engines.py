"""Patches that do not depend on which of vLLM's engines runs."""

from __future__ import annotations

import copy
import functools
import os
from typing import Any

from vllm_neuron.patches.wrapping import around, needed_by
from vllm_neuron.settings import environment


def install() -> None:
    _declare_variables()
    _allow_padded_heads()
    _allow_any_architecture()
    _convert_embedding_errors()


@needed_by("0.35.0")
def _declare_variables() -> None:
    """vLLM warns of, or fails on, a variable that starts with VLLM_ and is unknown to it."""
    from vllm import envs

    for variable in environment.VARIABLES:
        if variable.name.startswith("VLLM_"):
            read = functools.partial(os.environ.get, variable.name)
            envs.environment_variables.setdefault(variable.name, read)


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.35.0")
def _allow_padded_heads() -> None:
    """vLLM wants the tensor-parallel degree to divide the heads. The Neuron libraries pad them."""
    from vllm.config import ModelConfig

    @around(ModelConfig, "verify_with_parallel_config")
    def _(original: Any, model_config: Any, parallel_config: Any) -> Any:
        unsplit = copy.copy(parallel_config)
        unsplit.tensor_parallel_size = 1
        return original(model_config, unsplit)


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.35.0")
def _allow_any_architecture() -> None:
    """vLLM refuses a model for which it has no code, though we would not use that code.

    It only needs to know whether the model generates or embeds, so it inspects a known model of
    the same kind. Its ``register_model`` hook would need the name before config.json is read.
    """
    from vllm.model_executor.models import ModelRegistry

    @around(type(ModelRegistry), "inspect_model_cls")
    def _(original: Any, registry: Any, architectures: Any, *args: Any, **kwargs: Any) -> Any:
        names = [architectures] if isinstance(architectures, str) else architectures
        known = registry.get_supported_archs()
        if len(names) == 1 and names[0] not in known:
            if names[0].endswith(("ForCausalLM", "LMHeadModel")):
                architectures = ["LlamaForCausalLM"]
            elif names[0].endswith(("Model", "ForMaskedLM")):
                is_decoder = names[0].removesuffix("Model") + "ForCausalLM" in known
                architectures = ["LlamaModel" if is_decoder else "BertModel"]
        return original(registry, architectures, *args, **kwargs)


@needed_by("0.9.2", "0.13.0", "0.16.0")
def _convert_embedding_errors() -> None:
    """``LLM.embed`` converts each output to another class, which would drop its error."""
    from vllm.outputs import EmbeddingRequestOutput

    @around(EmbeddingRequestOutput, "from_base")
    def _(original: Any, request_output: Any) -> Any:
        converted = original(request_output)
        converted.error = getattr(request_output, "error", None)
        return converted
