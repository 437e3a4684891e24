"""Runs Lighteval's own command line. It rejects this vLLM before a plugin could step in."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from types import SimpleNamespace
from typing import Any

from packaging.requirements import Requirement

from vllm_neuron import integrations
from vllm_neuron.compat.wrapping import around

_SCORING_WIDTH = "64"


def run(words: list[str]) -> Any:
    """What Lighteval's command returns."""
    integrations.require("lighteval", "0.13")
    _accept_old_hub_search()
    if words[:1] == ["vllm"]:
        patch()
    from lighteval.__main__ import app

    return app(words, prog_name="vllm-neuron lighteval", standalone_mode=False)


def patch() -> None:
    from lighteval.utils import imports

    imports.required_dependencies()[0]["vllm"] = Requirement("vllm")  # It pins 0.10.
    imports.is_package_available.cache_clear()
    module = _import_backend()

    @around(module.VLLMModel, "_create_auto_model")
    def _(original: Any, model: Any, config: Any) -> Any:
        from vllm_neuron.integrations.lighteval.engine import Engine

        if not config.enable_prefix_caching:  # The scoring graph needs a slot cache.
            os.environ.setdefault("VLLM_NEURON_SCORING_WIDTH", _SCORING_WIDTH)
        # Its own data parallelism asks Ray for GPUs.
        module.LLM = lambda **arguments: Engine(config, arguments)
        model.data_parallel_size = 1
        engine = original(model, config.model_copy(update={"data_parallel_size": 1}))
        model._max_length = engine.max_length
        return engine

    @around(module.AsyncVLLMModel, "__init__")
    def _refuse(*_: Any) -> None:
        raise ValueError("is_async is not supported on Neuron. Remove it: the scores are the same.")


def _import_backend() -> Any:
    import vllm.entrypoints.llm  # noqa: F401  Before Ray is hidden from it.

    if not importlib.util.find_spec("vllm.transformers_utils.tokenizer"):  # Gone in 0.35.
        sys.modules["vllm.transformers_utils.tokenizer"] = importlib.import_module(
            "vllm.tokenizers"
        )
    is_hidden = "ray" not in sys.modules  # It is never started, and need not be installed.
    sys.modules.setdefault("ray", SimpleNamespace(shutdown=lambda: None))  # type: ignore[arg-type]
    try:
        return importlib.import_module("lighteval.models.vllm.vllm_model")
    finally:
        if is_hidden:
            del sys.modules["ray"]


def _accept_old_hub_search() -> None:
    """Its task registry passes a keyword that huggingface_hub 2 has dropped."""
    from huggingface_hub import HfApi

    if "model_name" not in inspect.signature(HfApi.list_models).parameters:

        @around(HfApi, "list_models")
        def _(original: Any, api: Any, model_name: str | None = None, **filters: Any) -> Any:
            return original(api, **{"search": model_name} | filters)
