"""Patches Lighteval and runs its command line.

A launcher is needed because Lighteval rejects the installed vLLM before any vLLM plugin is loaded.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import sys
from types import SimpleNamespace
from typing import Any

from packaging.requirements import Requirement

from vllm_neuron import integrations
from vllm_neuron.patches.wrapping import around
from vllm_neuron.settings import environment

_SCORING_WIDTH = "64"


def run(words: list[str]) -> Any:
    """Runs Lighteval with these arguments, and returns what its command returns."""
    integrations.require("lighteval", "0.13")
    _accept_old_hub_search()
    if words[:1] == ["vllm"]:
        patch()
    from lighteval.__main__ import app

    return app(words, prog_name="vllm-neuron lighteval", standalone_mode=False)


def patch() -> None:
    """Makes Lighteval accept the installed vLLM, and use our Engine in the place of LLM."""
    from lighteval.utils import imports

    imports.required_dependencies()[0]["vllm"] = Requirement("vllm")  # Lighteval pins 0.10.
    imports.is_package_available.cache_clear()
    module = _import_backend()

    @around(module.VLLMModel, "_create_auto_model")
    def _(original: Any, model: Any, config: Any) -> Any:
        from vllm_neuron.integrations.lighteval.engine import Engine

        if not config.enable_prefix_caching:  # The scoring graph needs a slot cache.
            os.environ.setdefault("VLLM_NEURON_SCORING_WIDTH", _SCORING_WIDTH)
        # Lighteval's own data parallelism asks Ray for GPUs, so our Engine runs the replicas.
        module.LLM = lambda **arguments: Engine(config, arguments)
        model.data_parallel_size = 1
        engine = original(model, config.model_copy(update={"data_parallel_size": 1}))
        model._max_length = engine.max_length
        return engine

    @around(module.SampleCache, "get_model_hash")
    def _hash(original: Any, *arguments: Any) -> str:
        """Lighteval would reuse the answers of another backend, or of other settings of ours."""
        ours = {each.name: os.environ.get(each.name) for each in environment.VARIABLES}
        described = repr((original(*arguments), importlib.metadata.version("vllm-neuron"), ours))
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    @around(module.AsyncVLLMModel, "__init__")
    def _refuse(*_: Any) -> None:
        raise ValueError("is_async is not supported on Neuron. Remove it: the scores are the same.")


def _import_backend() -> Any:
    """Imports Lighteval's vLLM backend, with substitutes for the modules that it would miss."""
    # vLLM is imported first, so that it does not see the substitute for Ray.
    import vllm.entrypoints.llm  # noqa: F401

    # vLLM 0.35 no longer has this module.
    if not importlib.util.find_spec(old_name := "vllm.transformers_utils.tokenizer"):
        sys.modules[old_name] = importlib.import_module("vllm.tokenizers")
    is_hidden = "ray" not in sys.modules  # Ray is never started, so it need not be installed.
    sys.modules.setdefault("ray", SimpleNamespace(shutdown=lambda: None))  # type: ignore[arg-type]
    try:
        return importlib.import_module("lighteval.models.vllm.vllm_model")
    finally:
        if is_hidden:
            del sys.modules["ray"]


def _accept_old_hub_search() -> None:
    """Restores a keyword that Lighteval's task registry passes and huggingface_hub 2 dropped."""
    from huggingface_hub import HfApi

    if "model_name" not in inspect.signature(HfApi.list_models).parameters:

        @around(HfApi, "list_models")
        def _(original: Any, api: Any, model_name: str | None = None, **filters: Any) -> Any:
            return original(api, **{"search": model_name} | filters)
