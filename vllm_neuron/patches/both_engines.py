"""Patches that do not depend on which of vLLM's engines runs."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Container
from typing import Any

from vllm_neuron.compat import failures
from vllm_neuron.patches import media
from vllm_neuron.patches.wrapping import around, needed_by, set_to
from vllm_neuron.settings import environment


def install() -> None:
    _declare_variables()
    _allow_padded_heads()
    _allow_any_architecture()
    _convert_embedding_errors()
    _score_failures_as_nan()


@needed_by("0.35.0")
def _declare_variables() -> None:
    """vLLM warns of, or fails on, a variable that starts with VLLM_ and is unknown to it."""
    from vllm import envs

    for variable in environment.VARIABLES:
        if variable.name.startswith("VLLM_"):
            read = functools.partial(os.environ.get, variable.name)
            envs.environment_variables.setdefault(variable.name, read)


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _allow_padded_heads() -> None:
    """vLLM wants the tensor-parallel degree to divide the heads. The Neuron libraries pad them.

    It also asks its own class for the model whether that can run as a pipeline.
    """
    from vllm.config import ModelConfig

    @around(ModelConfig, "verify_with_parallel_config")
    def _(original: Any, model_config: Any, parallel_config: Any) -> Any:
        unsplit = copy.copy(parallel_config)
        unsplit.tensor_parallel_size = unsplit.pipeline_parallel_size = 1
        return original(model_config, unsplit)


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _allow_any_architecture() -> None:
    """vLLM refuses a model for which it has no code, though we would not use that code.

    It only needs to know what kind of task the model has, so it inspects a known model of the same
    kind. Its ``register_model`` hook would need the name before config.json is read.
    """
    from vllm.model_executor.models import ModelRegistry

    def substitute(original: Any, registry: Any, architectures: Any, *args: Any, **kw: Any) -> Any:
        names = [architectures] if isinstance(architectures, str) else architectures
        known = registry.get_supported_archs()
        model_config = kw.get("model_config") or next(iter(args), None)
        is_unknown = len(names) == 1 and names[0] not in known
        # A model that takes media needs the processor of vLLM's own class, which vLLM finds even
        # under the name of a classifier.
        if is_unknown and not media.is_marked(getattr(model_config, "hf_config", None)):
            architectures = [alike] if (alike := _alike(names[0], known)) else architectures
        return original(registry, architectures, *args, **kw)

    around(type(ModelRegistry), "inspect_model_cls")(substitute)
    # The routes that score a pair ask the model's class whether it has a template for that.
    around(type(ModelRegistry), "resolve_model_cls")(substitute)


def _alike(name: str, known: Container[str]) -> str | None:
    """Returns a known class of the same kind, or None if vLLM should decide."""
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        return "LlamaForCausalLM"
    if name.endswith(("Model", "ForMaskedLM")):
        return "LlamaModel" if name.removesuffix("Model") + "ForCausalLM" in known else "BertModel"
    if name.endswith("ForTokenClassification") and "BertForTokenClassification" in known:
        return "BertForTokenClassification"
    if name.endswith(("ForSequenceClassification", "ForTokenClassification")):
        # vLLM makes a sequence classifier of any decoder that it knows.
        is_decoder = name.replace("ForSequenceClassification", "ForCausalLM") in known
        return None if is_decoder else "BertForSequenceClassification"
    return None


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0")
def _convert_embedding_errors() -> None:
    """``LLM.embed`` and its like convert each output to another class, and drop its error."""
    from vllm import outputs

    def convert(original: Any, request_output: Any) -> Any:
        converted = original(request_output)
        converted.error = getattr(request_output, "error", None)
        return converted

    around(outputs.EmbeddingRequestOutput, "from_base")(convert)
    around(outputs.ClassificationRequestOutput, "from_base")(convert)


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _score_failures_as_nan() -> None:
    """vLLM 0.35 gives a pair that failed the score 0, which may outrank every real score.

    Earlier releases raise an error about a tensor's shape, and lose the other pairs' scores.
    """
    from vllm import LLM, outputs

    @around(LLM, "score")
    def score(original: Any, *args: Any, **kwargs: Any) -> Any:
        with set_to(failures.failed_texts, {}):
            return original(*args, **kwargs)

    @around(outputs.ScoringRequestOutput, "from_base")
    def _(original: Any, pair: Any) -> Any:
        # A pair that is scored by its cosine is named after the requests of its two texts.
        failed = failures.failed_texts.get() or {}
        of_texts = (failed[each] for each in pair.request_id.split("_") if each in failed)
        if error := getattr(pair, "error", None) or next(of_texts, None):
            pair.outputs, pair.error = failures.no_score(), None
        scored = original(pair)
        scored.error, pair.error = error, error
        return scored
