"""Turns a GraphSpec into a TNX model that is not yet compiled."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers_neuronx
from transformers_neuronx.config import (
    ContinuousBatchingConfig,
    GenerationConfig,
    KVCacheQuantizationConfig,
    NeuronConfig,
    QuantizationConfig,
)

from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError, require_fixed, require_known
from vllm_neuron.frameworks.memory.aws_libraries import slot_buckets
from vllm_neuron.frameworks.tnx.support import CLASSES, cache_quantization, returns_logits
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights.decoder_weights import lazy_tensors
from vllm_neuron.model.weights.lazy import Lazy
from vllm_neuron.sampling.types import GREEDY, LibrarySampling

_TILE = 128
_GLOBAL_TOP_K = 256
_AMP = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_FIXED: dict[str, tuple[Any, str]] = {
    "padding_side": ("right", "continuous batching needs right padding"),
    "cache_layout": ("SBH", "the other layout is for TNX's paged attention"),
    "sparse_attn": (None, "TNX's Llama, Mistral and Mixtral do not read it"),
    "shard_over_sequence": (False, "it changes a slot's length"),
    "output_all_logits": (False, "use prompt_logprobs"),
    "log_softmax_scores": (False, "use logprobs"),
    "is_eagle_target": (False, "EAGLE needs NxDI"),
    "is_eagle_draft": (False, "EAGLE needs NxDI"),
    "has_pre_attention_norm": (True, "only EAGLE drafts lack that norm"),
}
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def create(spec: GraphSpec) -> Any:
    """Creates the TNX model from the config that we have already read.

    TNX's ``from_pretrained`` would read config.json again for itself.
    """
    config = load_config(spec.model)
    # A slot needs spare positions: near the end of a sequence, the verify graph and the fused graph
    # write past max_len, and TNX does not check.
    slot_length = round_up(spec.max_len + spec.verify_width, _TILE)
    prefill = slot_buckets(spec, spec.prefill_buckets, slot_length)
    try:
        model = getattr(transformers_neuronx, CLASSES[config.model_type])(
            config,
            tp_degree=spec.tp,
            amp=_AMP[spec.dtype],
            batch_size=spec.slots,
            n_positions=slot_buckets(spec, spec.decode_buckets, slot_length),
            # TNX would mistake a prefill graph of one token for a decode graph.
            context_length_estimate=sorted({max(size, 2) for size in prefill}),
            neuron_config=NeuronConfig(**_settings(spec, config)),
        )
    except (AssertionError, NotImplementedError, ValueError) as error:
        raise UnsupportedError(f"transformers-neuronx refuses these settings: {error}") from error
    attach(model, spec)
    if spec.verify_width and not spec.is_fused:
        model.enable_speculative_decoder(spec.verify_width)
    return model


def generation_config(samplings: Sequence[LibrarySampling], **others: Any) -> Any:
    """Returns TNX's sampler settings, with one entry for each slot.

    The object is always a new one, because TNX replaces the lists in it when it loads them.
    """
    lists = dict(zip(LibrarySampling._fields, map(list, zip(*samplings, strict=True)), strict=True))
    return GenerationConfig(do_sample=True, dynamic=True, per_batch_line=True, **lists, **others)


def _settings(spec: GraphSpec, config: Any) -> dict[str, Any]:
    chosen, amp = dict(spec.overrides), _AMP[spec.dtype]
    if spec.cache_dtype:
        chosen["kv_cache_quant"] = cache_quantization(spec)
    require_fixed(chosen, _FIXED)
    require_known(chosen, _parameters(NeuronConfig), "override_neuron_config")
    is_dense = config.model_type != "mixtral"  # TNX's Mixtral class supports only the HSB layout.
    layout = "BSH" if is_dense else "HSB"
    settings = {"attention_layout": layout, "collectives_layout": layout, "fuse_qkv": is_dense}
    settings |= chosen
    if spec.quantization:
        chosen["quant"] = {"quant_dtype": spec.quantization} | (chosen.get("quant") or {})
    for key, kind in ("quant", QuantizationConfig), ("kv_cache_quant", KVCacheQuantizationConfig):
        if chosen.get(key) is not None:
            require_known(chosen[key], _parameters(kind), key)
            # TNX's default dequant_dtype is float16, whatever the model's dtype.
            settings[key] = kind(**{"dequant_dtype": amp} | chosen[key])
    settings["continuous_batching"] = _batching(spec, chosen.get("continuous_batching") or {})
    settings["on_device_generation"] = _sampler(spec, config.vocab_size)
    if spec.is_fused:
        settings["on_device_embedding"] = True
    return settings


def _batching(spec: GraphSpec, chosen: dict[str, Any]) -> Any:
    fixed = dict.fromkeys(("max_num_seqs", "batch_size_for_shared_caches"), spec.slots)
    fixed["max_model_len"] = spec.max_len
    for key, value in chosen.items():
        if value and value != fixed.get(key):
            raise UnsupportedError(
                f"The continuous_batching override cannot set {key} to {value}. "
                "Remove it: --max-num-seqs and --max-model-len size the cache."
            )
    return ContinuousBatchingConfig(batch_size_for_shared_caches=spec.slots)


def _sampler(spec: GraphSpec, vocabulary: int) -> Any:
    """Returns the settings of TNX's sampler, or None if the graphs are to return logits.

    A TNX graph returns tokens or logits, never both.
    """
    if returns_logits(spec):
        return None
    chosen = spec.overrides.get("on_device_generation") or {}
    require_known(chosen, _parameters(GenerationConfig), "on_device_generation")
    # Only two keys are used. The others would be defaults, which each request's settings replace.
    return generation_config(
        [GREEDY] * spec.slots,
        global_top_k=min(chosen.get("global_top_k") or _GLOBAL_TOP_K, vocabulary // spec.tp),
        deterministic=chosen.get("deterministic", False),
    )


def _parameters(config_class: type) -> set[str]:
    return set(inspect.signature(config_class).parameters) - {"kwargs"}


def attach(model: Any, spec: GraphSpec) -> None:
    if spec.model.is_plain:
        model.load_state_dict_dir(spec.model.path)
        return
    # TNX reads only floats under its own names, so each module gets a reader of ours.
    tensors = {name.removeprefix("model."): t for name, t in lazy_tensors(spec.model).items()}
    for name, other in (_HEAD, _EMBEDDING), (_EMBEDDING, _HEAD):  # Only one of a tie is stored.
        if other in tensors:
            tensors.setdefault(name, tensors[other])
    for name, module in model.chkpt_model.named_modules():
        module.materialize = partial(_materialize, module, name, tensors)


@torch.no_grad()
def _materialize(module: Any, prefix: str, tensors: Mapping[str, Lazy]) -> None:
    for name, parameter in module.named_parameters(prefix):
        if tensor := tensors.get(name.removeprefix("model.")):
            if torch.nn.parameter.is_lazy(parameter):
                parameter.materialize(tensor.shape)
            tensor.fill(parameter.data)
