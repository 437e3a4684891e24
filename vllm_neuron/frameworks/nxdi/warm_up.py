"""Runs and times the loaded graphs on NxDI's example inputs, before there is any sequence."""

from __future__ import annotations

import logging
import re
from functools import partial
from typing import Any

from vllm_neuron.errors import GraphError
from vllm_neuron.frameworks.nxdi import masking
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket, BucketChoice

logger = logging.getLogger(__name__)

# The runtime reports this for a graph that ran to its end, but met a NaN on the way.
_NUMERICAL_ERROR = re.compile(r"status=1003\b|numerical error", re.IGNORECASE)
_PREFILL = "context_encoding_model"
_DECODES = {"token_generation_model": "decode", "speculation_model": "verify"}


def bucket_choice(model: Any) -> BucketChoice:
    """Returns the model's one BucketChoice, which has the graphs' times if it was warmed up."""
    if not hasattr(model, "bucket_choice"):
        buckets = (each for graph in model.models for each in buckets_of(graph))
        model.bucket_choice = BucketChoice(buckets)
    choice: BucketChoice = model.bucket_choice
    return choice


def buckets_of(graph: Any) -> list[Bucket]:
    """Returns the buckets of one of NxDI's wrappers of graphs, in NxDI's order."""
    if isinstance(graph, masking.Wrapper):
        return graph.buckets
    config = graph.neuron_config
    if graph.tag != _PREFILL:
        # A paged graph's buckets are pairs, of which the context length is the second.
        context_lens = (each if isinstance(each, int) else each[1] for each in config.buckets)
        kind, width = _DECODES.get(graph.tag, "fused"), config.n_active_tokens
        return [Bucket(kind, config.batch_size, width, context_len) for context_len in context_lens]
    if not config.is_prefix_caching:
        return [Bucket("prefill", 1, width) for width in config.buckets]
    # Only the wrapper in graph_patches.py masks the unused part of a prefix.
    masks_prefix = getattr(graph, "masks_prefix", False)
    return [paged_prefill(length, prefix, masks_prefix) for length, prefix in config.buckets]


def paged_prefill(length: int, prefix: int, masks_prefix: bool) -> Bucket:
    """A prefix that is not masked must fill its bucket, so no graph with another can stand in."""
    after = "a prefix" if masks_prefix else f"{prefix} tokens"
    return Bucket(f"prefill after {after}" if prefix else "prefill", 1, length, prefix)


def first_failure(model: Any) -> str | None:
    """Warms the graphs up. Says which one failed and how, or returns None if none did."""
    examples = {
        bucket: example
        for graph in model.models
        for bucket, example in zip(buckets_of(graph), graph.input_generator(), strict=True)
    }
    try:
        bucket_choice(model).measure(lambda bucket: partial(_run, model, bucket, examples[bucket]))
    except GraphError as error:
        return str(error)
    return None


def _run(model: Any, bucket: Bucket, example: Any) -> None:
    runtime, config = model.traced_model.nxd_model, model.neuron_config
    try:
        if config.async_mode:
            for outputs in runtime.forward_async([example] * config.tp_degree):
                outputs[0].cpu()  # A rank reports its error when its output is read.
        else:
            runtime.forward(example)
    except RuntimeError as error:
        if not _NUMERICAL_ERROR.search(str(error)):
            raise
        logger.warning(
            "The graph %s met a NaN in the warm-up, whose inputs are not real tokens: %s",
            bucket, str(error).strip().splitlines()[-1],
        )  # fmt: skip
