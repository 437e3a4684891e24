"""Decides from config.json which models can run as static graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.static import transformers_version
from vllm_neuron.frameworks.static.graph.attention import choice
from vllm_neuron.frameworks.static.graph.layers import int8, moe_weights, recurrent
from vllm_neuron.frameworks.static.graph.parallel import sharding
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.model import draft_heads, fixed_rope
from vllm_neuron.model.architecture import attends_itself, has_recurrent_layers, shared_meta_model
from vllm_neuron.model.peft import EXPERTS
from vllm_neuron.towers.registry import served_tower

# The values of ``layer_types`` that we know.
_STATELESS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "moe", "mlp"}
_RECURRENT = {"linear_attention", "mamba", "conv"}
_ALIBI = "bloom", "mpt"
_OTHER_STATE = "rwkv", "xlstm"  # Under transformers 5 nothing else shows that these are recurrent.


def why_unsupported(spec: GraphSpec) -> str | None:
    return next(_faults(spec), None)


def _faults(spec: GraphSpec) -> Iterator[str]:
    if spec.cpu and spec.tp > 1:
        yield "CPU mode has no NeuronCores to split a model over; set tensor_parallel_size to 1"
    if spec.quantization not in (None, "s8"):
        yield "it holds 8-bit weights only as int8; unset NEURON_QUANT_DTYPE"
    if spec.cache_dtype and not spec.task.generates:
        yield "a pooling model keeps no cache; remove --kv-cache-dtype"
    if spec.is_eagle:
        yield "the first EAGLE needs NxDI; use EAGLE-3, a draft model or ngram"
    if objection := _why_no_draft_head(spec):
        yield f"{objection}; choose another method in --speculative-config, such as ngram"
    if not spec.task.generates and (spec.lora or spec.lookahead):
        yield "a pooling model takes neither LoRA nor speculation; remove the flag"
    if spec.model.encoder_positions:
        yield from _faults_of_whisper(spec)
    if (base := fixed_rope.base_length(spec.model.config, "dynamic")) and spec.max_len > base:
        yield (
            f"dynamic RoPE changes its frequencies past {base} tokens, which a static graph "
            f"cannot; set max_model_len to {base} or less"
        )
    config = spec.model.config
    base = fixed_rope.base_length(config, "longrope")
    if config["model_type"] == "phimoe" and base and (not spec.cpu or spec.max_len > base):
        yield f"its RoPE follows the batch, so it runs in CPU mode alone, up to {base} tokens"
    if spec.task.generates and config.get("is_causal") is False:
        yield "its config sets is_causal to false, so it can only embed or classify"
    release = installed.current().release("transformers") or (5, 0)
    if config.get("use_bidirectional_attention") is True and release < (4, 57):
        yield "transformers ignores its use_bidirectional_attention before 4.57; use vLLM 0.16"
    if config.get("recurrent_kv_cache_mode") == "last_loop":
        yield "its layers run in loops that share one cache, which we lack"
    model = prepared_meta_model(spec)
    yield from _unknown_layers(model, spec)
    if lacking := transformers_version.why_lacking(spec):
        yield lacking
    if not spec.cpu and (block := moe_weights.unknown_experts(model)):
        yield f"the shapes in its {block} follow the routing, so it runs in CPU mode alone"
    if EXPERTS in (spec.lora_modules or ()) and (block := moe_weights.unknown_experts(model)):
        yield f"the experts of its {block} take no adapters; merge yours, or use vLLM 0.35"
    if spec.task.generates and (
        model.config.model_type in _ALIBI or spec.model.config.get("alibi")
    ):
        yield "its ALiBi biases come from a mask that grows, which a static graph cannot follow"
    if spec.quantization and not int8.input_dims(model):
        yield f"{type(model).__name__} has no linear layers to quantize; leave quantization unset"
    if spec.tp > 1 and not sharding.can_split(model, spec):
        yield f"{type(model).__name__} has no tp_plan to split it by; set tensor_parallel_size to 1"
    if spec.takes_media and spec.prefill_buckets:
        tokens = served_tower(spec).bidirectional_tokens
        if tokens > max(spec.prefill_buckets):
            yield f"an image's {tokens} tokens must be in one call; add a prefill bucket that long"
    if spec.taps:
        blocks = sharding.plan_of(spec).summed_blocks
        for name in spec.taps:
            if name.rpartition(".")[0] in blocks:
                yield f"each core has only a part of {name}; tap the module around it"


def _faults_of_whisper(spec: GraphSpec) -> Iterator[str]:
    if not (spec.takes_media and spec.task.generates):
        yield "Whisper only transcribes and translates, so it cannot draft, embed or classify"
    if spec.lora:
        yield "Whisper takes no LoRA adapters; merge yours into the model"
    if spec.tp > 1:
        yield "Whisper runs on one core; use --data-parallel-size for more of them"


def _why_no_draft_head(spec: GraphSpec) -> str | None:
    if not (spec.draft_head and spec.task.generates):
        return None
    if spec.stages:
        return "a draft head cannot run in a pipeline"
    model = shared_meta_model(spec.model)
    if attends_itself(model) or choice.has_older_attention(spec):
        return "a draft head needs a model that attends through transformers' attention functions"
    return draft_heads.why_unsupported(spec.draft_head, model)


def _unknown_layers(model: Any, spec: GraphSpec) -> Iterator[str]:
    has_state = spec.task.generates and has_recurrent_layers(model)
    for layer in model.modules():
        convolves = any(isinstance(each, torch.nn.Conv1d) for each in layer.children())
        if has_state and convolves and not recurrent.kind_of(layer):
            yield (
                f"its {type(layer).__name__} is a state-space or recurrent layer other than a "
                "gated delta net, Mamba-2 or a short convolution"
            )
        if getattr(layer, "indexer", None) is not None:
            yield "its attention picks the tokens to attend to with an indexer, which we lack"
    kinds = set(getattr(model.config, "layer_types", None) or ())
    if unknown := kinds - _STATELESS - (_RECURRENT if has_state else set()):
        yield f"we lack its kind of layer, {min(unknown)}"
    is_stateful = getattr(model, "_is_stateful", False) or model.config.model_type in _OTHER_STATE
    if is_stateful and not (has_state or kinds):
        yield "it has state-space or other recurrent layers, whose state no static cache holds"


def is_tuned(spec: GraphSpec) -> bool:
    """Whether this part has the default graphs of a decoder, and not the plain ones.

    The default graphs end in the exact sampler, are called asynchronously, have tuned compiler
    flags, and let the compiler choose the weights' layout. The plain ones return only logits.
    """
    is_compiled_decoder = spec.task.generates and not (spec.cpu or spec.is_tower)
    return is_compiled_decoder and not (spec.plain_graphs or spec.taps)


def has_exact_sampler(spec: GraphSpec) -> bool:
    return is_tuned(spec) and spec.is_last_stage


def joins_by_sums(spec: GraphSpec) -> bool:
    """Whether the graphs do without all-gathers, which have hung in graphs that were saved."""
    return spec.plain_graphs and spec.tp > 1 and spec.task.generates


def reads_rank(spec: GraphSpec) -> bool:
    """Whether the graphs have a weight that tells each core which one it is."""
    is_shared_out = choice.divides_cache(spec) or bool(spec.draft_head and spec.tp > 1)
    return has_exact_sampler(spec) or joins_by_sums(spec) or is_shared_out
