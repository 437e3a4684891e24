"""NxD Inference, as the rest of the package sees it. This module needs no Neuron library."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import (
    HOST_SAMPLING,
    NO_ATTENTION_KERNEL,
    PLAIN_GRAPHS,
    SEPARATE_DRAFT,
    SLOT_CACHE,
    GraphSpec,
)
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate
from vllm_neuron.frameworks.nxdi import (
    aws_builds,
    eagle,
    fp8_cache,
    paged_buckets,
    quantized_checkpoint,
    support,
)
from vllm_neuron.frameworks.nxdi.memory import NxdiEstimate
from vllm_neuron.frameworks.protocol import Description, Framework, OwnFallback, QuantizedCheckpoint
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.frameworks.runtime import mask_graphs, speculative
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights.decoder_weights import headers
from vllm_neuron.model.weights.files import has_weights
from vllm_neuron.model.weights.validation import compare

logger = logging.getLogger(__name__)

# By model_type, the smallest batch for which AWS lists NxDI's class as supported.
_FEWEST_SLOTS = {"qwen3_moe": 16}
_QUANTIZING = "quantization_type", "quantization_dtype", "modules_to_not_convert"


class Nxdi(Framework):
    own_fallbacks = (
        OwnFallback(
            support.HOST_MASKS,
            "Requests with a grammar or other limits on their tokens are sampled on the host, so "
            "steps do not overlap while one runs.",
            support.applies_masks,
            cures=(support.MASK_GRAPHS, f"The graph {mask_graphs.KIND} "),
            stages=("compile", "load"),  # These graphs cannot make the model's logits wrong.
        ),
    )

    def why_unsupported(self, spec: GraphSpec) -> str | None:
        return support.why_unsupported(spec)

    def why_not_fused(self, part: GraphSpec) -> str | None:
        return speculative.why_not_fused(part, support.is_quantized(part))

    def with_own_settings(self, spec: GraphSpec) -> GraphSpec:
        """Translates ``--quantization neuron_quant`` into NxDI's override keys."""
        if spec.overrides.get("kv_cache_quant") and not fp8_cache.is_on(spec):
            logger.warning(
                "From NxDI 0.8 on, the kv_cache_quant override alone leaves the cache in %s. For "
                "an 8-bit cache, replace it with --kv-cache-dtype fp8.",
                spec.dtype,
            )
        if not spec.quantization:
            return spec
        if spec.overrides.get("quantized") is False:
            raise UnsupportedError("The quantized override turns --quantization off. Remove one.")
        keys = {
            "quantized": True,
            "quantization_type": "per_channel_symmetric",
            "quantization_dtype": "int8" if spec.quantization == "s8" else "f8e4m3",
        }
        return replace(spec, quantization=None, overrides=keys | spec.overrides)

    def describe(self, spec: GraphSpec) -> Description:
        model_type = spec.model.config["model_type"]
        own_class = support.registered_class(model_type)
        return Description(
            returns_logits=support.returns_logits(spec),
            why_no_paging=support.why_no_paging(spec),
            fewest_slots=_FEWEST_SLOTS.get(model_type, 1),
            longest_prefill=paged_buckets.longest_default(spec) if spec.paging else 0,
            shortest_prefill=paged_buckets.shortest_useful(spec),
            plain_graphs_may_grow=True,
            fallbacks=_fallbacks(spec),
            quantized_checkpoint=_quantized_checkpoint(spec),
            key_fields={
                "max_num_batched_tokens": round_up(spec.paging.chunk, 128) if spec.paging else None,
                "VLLM_NEURON_SAMPLING": "host" if spec.sampling == "host" else "exact or device",
            },
            build_holds_weights=bool(spec.overrides.get("save_sharded_checkpoint")),
            own_code=[Path(inspect.getfile(own_class))] if own_class else [],
        )

    def memory_estimate(self, checkpoint: Checkpoint, part: GraphSpec) -> MemoryEstimate:
        return NxdiEstimate(checkpoint, part)

    def check_weights(self, part: GraphSpec, must_exist: bool, eagle_method: str | None) -> None:
        fp8_cache.check_scales(part)
        # We cannot know which tensors a user's own class needs, so unused.py checks them later,
        # once NxDI has converted them.
        model = part.model
        has_own_class = support.registered_class(model.config["model_type"])
        if quantized_checkpoint.is_given(part):  # NxDI then reads none from the model's folder.
            if not has_own_class:
                quantized_checkpoint.check(part)
        elif must_exist or has_weights(model.path):
            stored = headers(model)
            if has_own_class:
                return
            if eagle_method:
                eagle.check(model, stored, eagle_method == "eagle3")
            else:
                compare(model, meta_model(model), stored, reads_both=False).require_match()

    def foreign_settings(self, folder: Path) -> Mapping[str, Any] | None:
        saved = aws_builds.saved_config(folder)
        return saved and saved["neuron_config"]

    def adopt(self, spec: GraphSpec, folder: Path) -> GraphSpec:
        return aws_builds.adopt(spec, folder)

    def build(self, part: GraphSpec, folder: Path, work: Path) -> None:
        from vllm_neuron.frameworks.nxdi import load

        load.build(part, folder, work)

    def load(self, part: GraphSpec, folder: str | None) -> Device:
        from vllm_neuron.frameworks.nxdi import load

        return load.load(part, str(folder))

    def quantize(self, part: GraphSpec, folder: Path) -> None:
        from vllm_neuron.frameworks.nxdi import load

        load.quantize(part, folder)


def _quantized_checkpoint(spec: GraphSpec) -> QuantizedCheckpoint | None:
    if not spec.overrides.get("quantized"):
        return None
    fields = {f"override.{name}": spec.overrides.get(name) for name in _QUANTIZING}
    fields[f"version.{NXDI}"] = installed.current().versions.get(NXDI)
    if not spec.model.is_plain:  # Its files are then read as the part describes them.
        fields |= {"config": spec.model.config, "stored_format": spec.model.stored_format}
    return QuantizedCheckpoint(quantized_checkpoint.PATH_KEY, fields)


def _fallbacks(spec: GraphSpec) -> list[str]:
    """Returns the steps of the fallback chain that would change these graphs."""
    applies = {
        PLAIN_GRAPHS: support.has_additions(spec),
        SLOT_CACHE: spec.paging is not None,
        NO_ATTENTION_KERNEL: _may_use_attention_kernel(spec),
        SEPARATE_DRAFT: spec.is_fused,
        HOST_SAMPLING: spec.sampling != "host",
    }
    return [step for step, is_useful in applies.items() if is_useful]


def _may_use_attention_kernel(spec: GraphSpec) -> bool:
    """Whether any prefill bucket is long enough for NxDI to use its attention kernel.

    NxDI uses the kernel from 4096 tokens on. If the user asks for the kernel, or the model has a
    sliding window, it does so from 512.
    """
    asked = spec.overrides.get("attn_kernel_enabled")
    longest = spec.max_len + spec.verify_width
    if spec.paging:
        chosen = spec.overrides.get("context_encoding_buckets") or spec.prefill_buckets
        longest = max(chosen or (spec.paging.chunk, longest // 8))
    threshold = 512 if asked or support.window(spec) else 4096
    return asked is not False and round_up(longest, 128) >= threshold


FRAMEWORK: Framework = Nxdi()
