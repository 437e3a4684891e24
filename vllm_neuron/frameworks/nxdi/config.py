"""Turns a GraphSpec into NxDI's model class and its configuration."""

from __future__ import annotations

import copy
import importlib
from typing import Any

import torch
from neuronx_distributed_inference.models.config import OnDeviceSamplingConfig
from neuronx_distributed_inference.modules.lora_serving import LoraServingConfig
from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config

from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError, require_known
from vllm_neuron.frameworks.compiler import jobs
from vllm_neuron.frameworks.memory.aws_libraries import slot_buckets
from vllm_neuron.frameworks.nxdi import fp8_cache, kernels, kv_heads, overrides, support
from vllm_neuron.frameworks.nxdi.architectures import ARCHITECTURES
from vllm_neuron.frameworks.nxdi.paged_buckets import paged_buckets
from vllm_neuron.model.config import load_config
from vllm_neuron.model.peft import adaptable

# This is NxDI's smallest bucket. Its kernels and its cache tiling need multiples of it.
TILE = 128
_GLOBAL_TOP_K = 256


def model_class(model_type: str) -> Any:
    if found := support.registered_class(model_type):
        return found
    architecture = ARCHITECTURES[model_type]
    try:
        return getattr(importlib.import_module(architecture.module), architecture.name)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("neuronx_distributed_inference.models."):
            raise
        raise UnsupportedError(
            f"This NxDI release has no {model_type} model. Use NxDI 0.8, "
            "or VLLM_NEURON_FRAMEWORK=torch-neuronx."
        ) from error


def inference_config(spec: GraphSpec, cls: Any, **extra: Any) -> Any:
    """Returns the InferenceConfig for the model class ``cls``.

    ``extra`` holds NeuronConfig settings that take precedence over all others.
    """
    hf_config = load_config(spec.model)
    config_class = cls.get_config_cls()
    neuron_config_class = config_class.get_neuron_config_cls()
    chosen = copy.deepcopy(spec.overrides)
    chosen.pop(jobs.WORKER_COUNT, None)  # We apply this override ourselves.
    overrides.check(chosen, neuron_config_class)
    chosen |= fp8_cache.settings(spec)
    settings = kernels.without_unfit_kernels(spec, _shapes(spec) | _lora(spec) | chosen)
    if is_tiled := kernels.tiles_window(spec, settings):
        settings["max_context_length"] = kernels.tiled(settings["max_context_length"])
        settings["seq_len"] = max(settings["seq_len"], settings["max_context_length"])
    settings |= _buckets(spec, settings) | _sampling(spec, hf_config.vocab_size) | extra
    if (ring := support.ring(spec)) and settings["enable_bucketing"]:
        # With a ring cache, a prefill gathers a whole window from its bucket, and would read past
        # the end of a bucket that is shorter than the window.
        least = min(round_up(ring, TILE), settings["max_context_length"])
        sizes = [size if size >= ring else least for size in settings["context_encoding_buckets"]]
        sizes = list(map(kernels.tiled, sizes)) if is_tiled else sizes
        settings["context_encoding_buckets"] = sorted(set(sizes))
    if getattr(hf_config, "sliding_window", None) and not support.window(spec):
        # No sequence is longer than the window, so full attention gives the same results.
        hf_config.sliding_window = None
    if getattr(hf_config, "head_dim", None) is None:  # NxDI would use a None as the head size.
        hf_config.head_dim = hf_config.hidden_size // hf_config.num_attention_heads
    if (getattr(hf_config, "rope_scaling", None) or {}).get("rope_type") == "default":
        hf_config.rope_scaling = None
    if kv_heads.needs_copies(spec):
        hf_config.num_key_value_heads = hf_config.num_attention_heads
    if spec.overrides.get("quantized"):  # Tying would put the float embedding in the 8-bit head.
        hf_config.tie_word_embeddings = False
    if hf_config.pad_token_id is None:
        hf_config.pad_token_id = 0
    try:
        neuron_config = neuron_config_class(**settings)
        return config_class(neuron_config, load_config=load_pretrained_config(hf_config=hf_config))
    except (AssertionError, ValueError) as error:
        raise UnsupportedError(f"NxDI refuses these settings: {error}") from error


def _shapes(spec: GraphSpec) -> dict[str, Any]:
    """Returns the NeuronConfig settings for the sizes and the kind of cache."""
    width = spec.verify_width
    # A slot needs spare positions. Near the end of a sequence, the verify graph writes past
    # max_len. And in a scoring call, NxDI writes zeros to the last position of every other slot.
    block = spec.paging.block_size if spec.paging else 0
    slot_length = round_up(spec.max_len + width, max(TILE, block))
    settings: dict[str, Any] = {
        "tp_degree": spec.tp,
        "torch_dtype": getattr(torch, spec.dtype),
        "batch_size": spec.slots,
        "ctx_batch_size": 1,
        "is_continuous_batching": True,
        "seq_len": slot_length,
        "max_context_length": slot_length,
        "enable_bucketing": True,
        "speculation_length": width,
    }
    # Scoring runs one row at a time, except with LoRA, whose adapters NxDI lays out for a whole
    # batch.
    if spec.scoring_width and not spec.lora:
        settings["spec_batch_size"] = 1
    if spec.paging:
        settings |= {
            "is_block_kv_layout": True,
            "is_prefix_caching": True,
            "pa_block_size": spec.paging.block_size,
            "pa_num_blocks": spec.paging.num_blocks,
        }
    return settings


def _buckets(spec: GraphSpec, settings: dict[str, Any]) -> dict[str, Any]:
    if not (settings["enable_bucketing"] or spec.paging):
        return {}
    slot_length, longest = settings["seq_len"], settings["max_context_length"]
    prefill = settings.get("context_encoding_buckets") or spec.prefill_buckets
    decode = settings.get("token_generation_buckets") or spec.decode_buckets
    if not spec.paging:
        buckets = {
            "context_encoding_buckets": slot_buckets(spec, prefill, longest),
            "token_generation_buckets": slot_buckets(spec, decode, slot_length),
        }
    else:
        buckets = paged_buckets(spec, settings, prefill, decode)
    # NxDI would mistake a prefill of either of these lengths for a decode.
    if clash := {1, settings["speculation_length"]} & set(buckets["context_encoding_buckets"]):
        raise UnsupportedError(
            f"NxDI cannot tell a prefill bucket of {min(clash)} tokens from its other graphs. "
            "Choose other context_encoding_buckets."
        )
    # NxDI reads these lists only with bucketing on, even if each has a single entry.
    return {**buckets, "enable_bucketing": True}


def _sampling(spec: GraphSpec, vocabulary: int) -> dict[str, Any]:
    """Returns the NeuronConfig settings for sampling.

    By default one graph returns both tokens and logits, so that each request can use either.
    """
    chosen = dict(spec.overrides.get("on_device_sampling_config") or {})
    known = overrides.keys_read_by(OnDeviceSamplingConfig)
    require_known(chosen, known, "on_device_sampling_config")
    if spec.sampling == "host":
        if vocabulary % spec.tp == 0:
            return {"on_device_sampling_config": None, "output_logits": False, "async_mode": False}
        # The vocabulary is padded. With no sampler in the graph, NxDI would mask the last real
        # token in place of the padding, so the graph gets a greedy sampler anyway.
        chosen = {"dynamic": False}
    if not spec.overrides.get("output_logits", True) and support.returns_logits(spec):
        raise UnsupportedError(
            "override_neuron_config cannot turn output_logits off: grammars and some others need "
            "them. Remove that key, or give up such requests with VLLM_NEURON_SAMPLING=device."
        )
    if not support.returns_logits(spec) and not support.architecture_of(spec):
        raise UnsupportedError(
            "override_neuron_config cannot turn output_logits off with a model class of your own, "
            "because a NaN would then go unnoticed. Remove that key."
        )
    is_async = spec.overrides.get("async_mode", True)
    if support.has_exact_sampler(spec):
        # NxDI's sampler is replaced, but its config keeps the logits split among the cores. Only an
        # asynchronous call returns every core's outputs, so any other has to gather them. The
        # scoring graph takes a single row, which cannot be called asynchronously.
        return {
            "on_device_sampling_config": OnDeviceSamplingConfig(),
            "output_logits": not is_async or bool(spec.scoring_width and not spec.lora),
            "async_mode": is_async,
        }
    # Each rank offers global_topk candidates, so it must hold that many tokens. do_sample stays
    # off: it adds nothing to dynamic, and would make the verify graph return only one position.
    defaults = {"dynamic": True, "global_topk": min(_GLOBAL_TOP_K, vocabulary // spec.tp)}
    sampler = OnDeviceSamplingConfig(**(defaults | chosen | {"do_sample": False}))
    return {
        "on_device_sampling_config": sampler,
        "output_logits": support.returns_logits(spec),
        "async_mode": is_async,
    }


def _lora(spec: GraphSpec) -> dict[str, Any]:
    """Returns the NeuronConfig settings for an empty adapter table, which ``lora.py`` fills.

    Row 0 of the table stays zero, and serves requests for the base model.
    """
    if not spec.lora:
        return {}
    if spec.overrides.get("fused_qkv"):
        raise UnsupportedError("NxDI applies no q, k or v adapter under fused_qkv. Turn it off.")
    kinds = {name.rpartition(".")[2] for name in adaptable(spec.model, spec.lora_modules)}
    config = LoraServingConfig(
        max_loras=spec.lora.table_size + 1,
        max_lora_rank=spec.lora.max_rank,
        target_modules=sorted(kinds),
        lora_shard_linear_layer=spec.lora.max_rank % spec.tp == 0,
    )
    config.batch_size = spec.slots
    if support.release() < (0, 8):
        return {"lora_config": config}
    # The compiler would otherwise change the layout of the adapter tables, and the adapters that we
    # write later would not match it.
    return {"lora_config": config, "weights_to_skip_layout_optimization": [r".*lora.*"]}
