"""The key of a build, which holds every setting that affects the build and nothing else.

A field is named after the flag or variable with which the user sets it. The field of a feature that
is off is left out, so that a new feature does not outdate the builds that lack it. A null in
config.json or among the overrides stays, since leaving its key out may mean another value.
"""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.registry import FRAMEWORKS
from vllm_neuron.machine import hardware
from vllm_neuron.model.checkpoint import Checkpoint

# Raise this whenever our own code changes any graph, or the way in which one is called. Builds of
# another format are then compiled again.
GRAPH_FORMAT = 4

Fields = dict[str, Any]
# A function that takes a model's folder and returns the digest of its weights.
WeightsDigest = Callable[[str], str]

# These keys of config.json, overrides and compiler flags are left out of the key, because they do
# not change the graphs or another field already covers them.
_IGNORED_CONFIG = frozenset(
    """
    _name_or_path _attn_implementation_autoset transformers_version transformers.js_config
    torch_dtype dtype use_cache initializer_range bos_token_id eos_token_id
    """.split()
)
_IGNORED_OVERRIDES = "skip_warmup", "quantized_checkpoints_path", "compilation_worker_count"
_IGNORED_FLAGS = "--cache_dir", "--no_cache", "--retry_failed_compilation", "--verbose", "--logfile"
# The fields with these prefixes hold values as the user wrote them.
_VERBATIM = "config.", "draft.", "whole.", "override."
# The switches of a Spec that no user sets. A start turns them on when the usual graphs will not do.
FALLBACK_FIELDS = "plain_graphs", "few_buckets", "high_instruction_limit"


@dataclass(frozen=True)
class Key:
    kind: str  # "graphs", "weights" or "failure"
    model: str  # The model's name, for messages and listings. It is not part of the digest.
    fields: Fields

    @property
    def digest(self) -> str:
        text = json.dumps([self.kind, self.fields], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:24]


def of_graphs(spec: Spec, weights: WeightsDigest) -> Key:
    """Returns the key of one part's compiled graphs. ``spec`` is that part's Spec."""
    description = frameworks.describe(spec)
    fields = _shapes(spec) | _features(spec) | _model("config", spec.model) | _tools(spec)
    fields |= {f"override.{k}": v for k, v in spec.overrides.items() if k not in _IGNORED_OVERRIDES}
    fields |= description.key_fields
    models = {"weights": spec.model}
    if spec.is_fused:
        fields |= _model("draft", spec.draft)
        models["draft.weights"] = spec.draft
    if description.build_holds_weights:
        fields |= {name: _weights(model, weights) for name, model in models.items()}
    fields["graph_format"] = GRAPH_FORMAT
    return _key("graphs", spec, fields | {"code": _digest_of(description.own_code)})


def is_outdated(fields: Fields) -> bool:
    """Whether these are the fields of graphs, or of their failure, from an earlier release."""
    return "framework" in fields and fields.get("graph_format", 0) < GRAPH_FORMAT


def of_quantized_weights(spec: Spec, weights: WeightsDigest) -> Key:
    """Returns the key of the 8-bit checkpoint that is made from the model's weights."""
    quantized = frameworks.describe(spec).quantized_checkpoint
    assert quantized is not None
    return _key("weights", spec, quantized.key_fields | {"weights": _weights(spec.model, weights)})


def _weights(model: Checkpoint, digest: WeightsDigest) -> str:
    return "random" if model.is_random else digest(model.path)


def _key(kind: str, spec: Spec, fields: Fields) -> Key:
    given = {
        name: value
        for name, value in fields.items()
        if value is not None or name.startswith(_VERBATIM)
    }
    folders = Path(spec.model.path).parts
    # In Hugging Face's cache, the files of org/name lie under a folder called models--org--name.
    hub_ids = [folder[8:].replace("--", "/") for folder in folders if folder.startswith("models--")]
    return Key(kind, (hub_ids or [spec.model.path])[-1], json.loads(json.dumps(given)))


def _shapes(spec: Spec) -> Fields:
    fields: Fields = {
        "framework": spec.framework,
        "dtype": spec.dtype,
        "max_model_len": spec.max_len,
        "max_num_seqs": spec.slots,
        "tensor_parallel_size": spec.tp,
        "enable_prefix_caching": spec.paging is not None,
        "NEURON_CONTEXT_LENGTH_BUCKETS": spec.prefill_buckets,
        "NEURON_TOKEN_GEN_BUCKETS": spec.decode_buckets,
    }
    if spec.stage is not None:
        fields |= {"pipeline_parallel_size": len(spec.stages)}
        fields |= {"layers": f"{spec.stage_layers[0]} to {spec.stage_layers[-1]}"}
    if spec.paging:
        fields |= {"block_size": spec.block_size, "num_gpu_blocks_override": spec.num_blocks}
    return fields


def _features(spec: Spec) -> Fields:
    fields: Fields = {
        "num_speculative_tokens": spec.lookahead or None,
        "fused_speculation": spec.speculation.method
        if spec.speculation and spec.is_fused
        else None,
    }
    fields |= {"VLLM_NEURON_SCORING_WIDTH": spec.scoring_width or None}
    fields |= {"runner": None if spec.task.generates else "pooling", "taps": spec.taps or None}
    fields |= {name: getattr(spec, name) or None for name in FALLBACK_FIELDS}
    fields["suppressed_tokens"] = len(spec.suppressed_tokens) or None
    fields["classifier"] = spec.model.classifier
    fields |= {"enable_prompt_embeds": spec.takes_prompt_embeds or None}
    if spec.takes_images or spec.is_tower:
        whole = replace(spec.model, config=spec.model.whole_config or {})
        fields |= {"images": "tower" if spec.is_tower else "decoder"} | _model("whole", whole)
    if lora := spec.lora:
        fields |= {"max_loras": lora.max_loras, "max_lora_rank": lora.max_rank}
        fields["lora_target_modules"] = lora.target_modules
    return fields


def _model(prefix: str, model: Checkpoint) -> Fields:
    return {f"{prefix}.{k}": v for k, v in model.config.items() if k not in _IGNORED_CONFIG}


def _tools(spec: Spec) -> Fields:
    """Returns the fields for the target chip, the SDK's versions and the compiler's settings."""
    survey = installed.current()
    versions: Fields = dict(survey.versions)
    if spec.newer_transformers:
        versions["transformers"] = survey.newer_transformers
    fields: Fields = {"target": hardware.target()}
    fields |= {
        f"version.{name}": versions.get(name) for name in FRAMEWORKS[spec.framework].keyed_versions
    }
    fields |= {name: os.environ.get(name) or None for name in hardware.COMPILER_VARIABLES}
    flags, is_ignored = [], False
    for word in shlex.split(fields["NEURON_CC_FLAGS"] or ""):
        # A word with no dash is the value of the flag before it, and is kept or dropped with that
        # flag.
        is_ignored = word.startswith(_IGNORED_FLAGS) if word.startswith("-") else is_ignored
        flags += [] if is_ignored else [word]
    return fields | {"NEURON_CC_FLAGS": " ".join(flags) or None}


def _digest_of(files: list[Path]) -> str | None:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() if files else None
