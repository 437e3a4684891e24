"""The static graphs, as the rest of the package sees them. This module needs no Neuron library."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import torch

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import PLAIN_GRAPHS, GraphSpec
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate
from vllm_neuron.frameworks.protocol import Description, Framework
from vllm_neuron.frameworks.static import support, transformers_version
from vllm_neuron.frameworks.static.graph import draft_head, encoder, layer_caches, recurrent_states
from vllm_neuron.frameworks.static.graph.attention import choice
from vllm_neuron.frameworks.static.memory import StaticEstimate
from vllm_neuron.frameworks.static.runtime.encoder import TowerEstimate
from vllm_neuron.model import draft_heads
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.locality import Locality
from vllm_neuron.model.weights import cache_scales, head_weights
from vllm_neuron.model.weights.decoder_weights import headers
from vllm_neuron.model.weights.files import has_weights
from vllm_neuron.model.weights.validation import compare, converts_on_load


class StaticGraphs(Framework):
    own_fallbacks = draft_head.FALLBACK, *choice.FALLBACKS, recurrent_states.FALLBACK

    def why_unsupported(self, spec: GraphSpec) -> str | None:
        return support.why_unsupported(spec)

    def with_own_settings(self, spec: GraphSpec) -> GraphSpec:
        return replace(spec, newer_transformers=transformers_version.wants_newer(spec))

    def describe(self, spec: GraphSpec) -> Description:
        why_no_paging = None if spec.task.generates else "a pooling model keeps no cache"
        if spec.model.encoder_positions:
            why_no_paging = "every token of Whisper's depends on the clip, so no prefix is shared"
        return Description(
            why_no_paging=why_no_paging,
            # There are no others, since these graphs use no kernel and serve both kinds of cache.
            fallbacks=[PLAIN_GRAPHS] if support.is_tuned(spec) else [],
            # These graphs always return logits, and their buckets do not follow the scheduler.
            key_fields={"VLLM_NEURON_SAMPLING": None, "max_num_batched_tokens": None},
            own_code=spec.model.own_code(),
        )

    def cache_groups(self, part: GraphSpec) -> tuple[Locality, ...]:
        return layer_caches.groups_of(part)

    def cache_sharers(self, part: GraphSpec) -> int:
        divided = replace(part, divides_cache=True)
        if not choice.divides_cache(divided):
            return 1
        return math.lcm(
            *(each.cache.copies for each in layer_caches.cache_layout(divided).attending)
        )

    def memory_estimate(self, checkpoint: Checkpoint, part: GraphSpec) -> MemoryEstimate:
        return TowerEstimate(part) if part.is_tower else StaticEstimate(part)

    def check_weights(self, part: GraphSpec, must_exist: bool, eagle_method: str | None) -> None:
        if not (must_exist or has_weights(part.model.path)):
            return
        if part.cache_dtype:
            cache_scales.read(part.model)
        if part.takes_media:
            encoder.sources(encoder.empty_model(part), part)
        # The framework's interpreter may have another transformers than this process.
        release = installed.current().release("transformers") or (4, 0)
        reads_both = part.newer_transformers or release >= (5, 0)
        model = meta_model(part.model)
        comparison = compare(part.model, model, headers(part.model), reads_both)
        # The model's own code may find the missing tensors under other names. Such a model is
        # checked when it is loaded.
        if not (comparison.missing and part.model.is_plain and converts_on_load(model)):
            comparison.require_match()
        if (head := part.draft_head) and (
            must_exist or has_weights((head.draft or part.model).path)
        ):
            with torch.device("meta"):
                head_weights.tensors(draft_heads.make(model, head), head, part.model)

    def build(self, part: GraphSpec, folder: Path, work: Path) -> None:
        from vllm_neuron.frameworks.static import load

        load.build(part, folder, work)

    def load(self, part: GraphSpec, folder: str | None) -> Device:
        from vllm_neuron.frameworks.static import load

        return load.load(part, folder)


FRAMEWORK: Framework = StaticGraphs()
