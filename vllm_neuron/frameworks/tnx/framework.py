"""transformers-neuronx, as the rest of the package sees it. This module needs no Neuron library."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import HOST_SAMPLING, SEPARATE_DRAFT, Adopted, GraphSpec
from vllm_neuron.errors import unusable_build
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate
from vllm_neuron.frameworks.protocol import NOT_SATURATED, Description, Framework
from vllm_neuron.frameworks.runtime import speculative
from vllm_neuron.frameworks.tnx import support
from vllm_neuron.frameworks.tnx.memory import TnxEstimate
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights.decoder_weights import headers
from vllm_neuron.model.weights.files import Tensors, has_weights, read_pickled
from vllm_neuron.model.weights.validation import compare


class Tnx(Framework):
    def why_unsupported(self, spec: GraphSpec) -> str | None:
        return support.why_unsupported(spec)

    def why_not_fused(self, part: GraphSpec) -> str | None:
        return speculative.why_not_fused(part, bool(part.quantization))

    def describe(self, spec: GraphSpec) -> Description:
        has_logits = support.returns_logits(spec)
        return Description(
            returns_logits=has_logits,
            takes_adapters=False,
            why_no_paging="transformers-neuronx has no paged cache",
            longest_prefill=0,
            fallbacks=[SEPARATE_DRAFT] * spec.is_fused + [HOST_SAMPLING] * (not has_logits),
            key_fields={
                "VLLM_NEURON_SAMPLING": "exact or host" if has_logits else "device",
                "NEURON_QUANT_DTYPE": spec.quantization,  # The user knows it by this name.
                "quantization": None,
            },
            own_code=spec.model.own_code(),
        )

    def memory_estimate(self, checkpoint: Checkpoint, part: GraphSpec) -> MemoryEstimate:
        return TnxEstimate(checkpoint, part)

    def check_weights(self, part: GraphSpec, must_exist: bool, eagle_method: str | None) -> None:
        model = part.model
        support.check_cache_scales(part)
        if must_exist or has_weights(model.path):
            stored = _split_weights(model.path) or headers(model)
            compare(model, meta_model(model), stored, reads_both=False).require_match()

    def foreign_settings(self, folder: Path) -> Mapping[str, Any] | None:
        """Returns no settings for a TNX build, because TNX saves none.

        TNX finds each graph by its hash, so other settings show up as a missing graph at load.
        Returns None if the folder holds no compiled graph.
        """
        return {} if any(folder.glob("*.neff")) else None

    def adopt(self, spec: GraphSpec, folder: Path) -> GraphSpec:
        if support.has_fp8_cache(spec):
            raise unusable_build(folder, NOT_SATURATED)
        return replace(spec, adopted=Adopted(support.returns_logits(spec), is_greedy=False))

    def build(self, part: GraphSpec, folder: Path, work: Path) -> None:
        from vllm_neuron.frameworks.tnx import load

        load.build(part, folder, work)

    def load(self, part: GraphSpec, folder: str | None) -> Device:
        from vllm_neuron.frameworks.tnx import load

        return load.load(part, str(folder))


def _split_weights(folder: str) -> Tensors | None:
    """Returns the tensors if they are in TNX's own format, with a file for each, or else None."""
    index = Path(folder, "pytorch_model.bin", "key_to_filename.json")
    if not index.is_file():
        return None
    files = json.loads(index.read_bytes())
    return {name: read_pickled(index.with_name(file)) for name, file in files.items()}


FRAMEWORK: Framework = Tnx()
