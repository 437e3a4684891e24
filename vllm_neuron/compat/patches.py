"""Installs every patch of vLLM, once in each process."""

from __future__ import annotations

import copy
import functools
import logging
import os
from typing import Any

from vllm_neuron.compat import arguments, failures, versions
from vllm_neuron.compat.wrapping import around
from vllm_neuron.settings import environment


@functools.cache
def install() -> None:
    _share_vllms_log()
    _declare_variables()
    _allow_padded_heads()
    _allow_any_architecture()
    arguments.install()
    failures.install()
    if versions.IS_V0:
        from vllm_neuron.compat import v0

        v0.install()
    else:
        from vllm_neuron.compat import v1

        v1.install()


def _share_vllms_log() -> None:
    """vLLM configures only loggers under its own name, and ours do not import vLLM."""
    logging.getLogger("vllm_neuron").parent = logging.getLogger("vllm")


def _declare_variables() -> None:
    """Newer releases warn of, or fail on, a VLLM_ variable that they do not know."""
    from vllm import envs

    for variable in environment.VARIABLES:
        if variable.name.startswith("VLLM_"):
            read = functools.partial(os.environ.get, variable.name)
            envs.environment_variables.setdefault(variable.name, read)


def _allow_padded_heads() -> None:
    """vLLM wants the tensor-parallel degree to divide the heads. The Neuron libraries pad them."""
    from vllm.config import ModelConfig

    @around(ModelConfig, "verify_with_parallel_config")
    def _(original: Any, model_config: Any, parallel_config: Any) -> Any:
        unsplit = copy.copy(parallel_config)
        unsplit.tensor_parallel_size = 1
        return original(model_config, unsplit)


def _allow_any_architecture() -> None:
    """vLLM refuses a model that it could not run itself. It needs only to know its kind."""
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
