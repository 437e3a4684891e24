"""The key of a build: the part's whole GraphSpec, the tools' versions, and our own graph code.

A field of the GraphSpec enters the key under its own name, unless ``_spelled`` names it after the
flag or variable with which the user sets it. So no field can be forgotten. A feature that is off is
left out. A null in config.json or among the overrides stays, since leaving its key out may mean
another value.
"""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.builds import graph_code
from vllm_neuron.device.spec import GraphSpec, Role
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.registry import FRAMEWORKS
from vllm_neuron.machine import hardware
from vllm_neuron.model.checkpoint import Checkpoint, DraftHead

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
# These fields of a Checkpoint say where its weights are, how they are stored, or what the host does
# with a graph's output. The code that it may bring is keyed by its contents.
_IGNORED_OF_CHECKPOINT = (
    "path revision trust_remote_code stored_format is_random pooling label_tokens".split()
)


@dataclass(frozen=True)
class Key:
    kind: str  # "graphs", "weights" or "failure"
    model: str  # The model's name, for messages and listings. It is not part of the digest.
    fields: Fields

    @property
    def digest(self) -> str:
        text = json.dumps([self.kind, self.fields], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:24]


def of_graphs(part: GraphSpec, weights: WeightsDigest) -> Key:
    """Returns the key of one part's compiled graphs."""
    description = frameworks.get(part.framework).describe(part)
    spelled = _spelled(part)
    fields = _tools(part)
    for name, value in part.to_dict().items():
        fields |= spelled.get(name, {name: value or None})
    fields |= description.key_fields
    if description.build_holds_weights:
        models = {"weights": part.model, "draft.weights": part.fused_draft}
        fields |= {name: _weights(model, weights) for name, model in models.items() if model}
    fields["graph_format"] = graph_code.digest(part.framework)
    return _key("graphs", part, fields | {"code": _digest_of(description.own_code)})


def current_format(fields: Fields) -> str:
    """Returns the graph format that this release gives to a build of the same framework."""
    name = fields["framework"]
    return graph_code.digest(name) if name in FRAMEWORKS else "unknown"


def is_outdated(fields: Fields) -> bool:
    """Whether these are the fields of graphs, or of their failure, that other code has made."""
    return "framework" in fields and fields.get("graph_format") != current_format(fields)


def field_of(step: str) -> str:
    """Returns the name of the field that is set while a fallback is in force."""
    return step.replace(" ", "_")


def of_quantized_weights(spec: GraphSpec, weights: WeightsDigest) -> Key:
    """Returns the key of the 8-bit checkpoint that is made from the model's weights."""
    quantized = frameworks.get(spec.framework).describe(spec).quantized_checkpoint
    assert quantized is not None
    return _key("weights", spec, quantized.key_fields | {"weights": _weights(spec.model, weights)})


def _weights(model: Checkpoint, digest: WeightsDigest) -> str:
    return "random" if model.is_random else digest(model.path)


def _key(kind: str, spec: GraphSpec, fields: Fields) -> Key:
    kept = {k: v for k, v in fields.items() if v is not None or k.startswith(_VERBATIM)}
    folders = Path(spec.model.path).parts
    # In Hugging Face's cache, the files of org/name lie under a folder called models--org--name.
    hub_ids = [folder[8:].replace("--", "/") for folder in folders if folder.startswith("models--")]
    return Key(kind, (hub_ids or [spec.model.path])[-1], json.loads(json.dumps(kept)))


def _spelled(part: GraphSpec) -> dict[str, Fields]:
    """Returns, for each field of a GraphSpec that users know by other names, its key fields."""
    sees = part.takes_media or part.is_tower
    layers = part.stage is not None and part.stage_layers
    paging, lora = (asdict(each) if each else {} for each in (part.paging, part.lora))
    overrides = {k: v for k, v in part.overrides.items() if k not in _IGNORED_OVERRIDES}
    role = None if part.role is Role.MODEL else part.role
    newer = part.newer_transformers and installed.current().newer_transformers
    return {
        "model": _model(part.model, "config", "", sees),
        "fused_draft": _model(part.draft, "draft", "draft.") if part.fused_draft else {},
        "draft_head": _draft_head(part.draft_head) if part.draft_head else {},
        "max_len": {"max_model_len": part.max_len},
        "slots": {"max_num_seqs": part.slots},
        "tp": {"tensor_parallel_size": part.tp},
        "sampling": {"VLLM_NEURON_SAMPLING": part.sampling},
        "paging": {"enable_prefix_caching": bool(paging)}
        | _renamed(paging, num_blocks="num_gpu_blocks_override", chunk="max_num_batched_tokens"),
        "prefill_buckets": {"NEURON_CONTEXT_LENGTH_BUCKETS": part.prefill_buckets},
        "decode_buckets": {"NEURON_TOKEN_GEN_BUCKETS": part.decode_buckets},
        "scoring_width": {"VLLM_NEURON_SCORING_WIDTH": part.scoring_width or None},
        "lookahead": {"num_speculative_tokens": part.lookahead or None},
        "lora": _renamed(
            lora,
            max_rank="max_lora_rank",
            target_modules="lora_target_modules",
            max_expert_rank="max_expert_lora_rank",
        ),
        "cache_dtype": {"override.kv_cache_dtype": part.cache_dtype} if part.cache_dtype else {},
        "overrides": _prefixed("override", overrides),
        "role": {"fused_speculation" if part.is_fused else "images": role} if role else {},
        "takes_media": {"images": "decoder"} if part.takes_media else {},
        "takes_prompt_embeds": {"enable_prompt_embeds": part.takes_prompt_embeds or None},
        "suppressed_count": {"suppressed_tokens": part.suppressed_count or None},
        "fallbacks": {field_of(step): True for step in part.fallbacks},
        "newer_transformers": {"version.transformers": newer} if part.newer_transformers else {},
        "stages": {"pipeline_parallel_size": len(part.stages) or None},
        "stage": {"layers": f"{layers[0]} to {layers[-1]}" if layers else None},
    }


def _draft_head(head: DraftHead) -> Fields:
    fields = {"draft_head": head.method, "draft_head.embeddings": head.has_embeddings or None}
    return fields | (_model(head.draft, "draft", "draft.") if head.draft else {})


def _model(model: Checkpoint, config_name: str, prefix: str, sees: bool = False) -> Fields:
    """Returns a Checkpoint's key fields. Its whole config counts only if the part ``sees``."""
    rest = {k: v for k, v in vars(model).items() if k not in _IGNORED_OF_CHECKPOINT}
    rest["runner"] = None if model.task.generates else "pooling"
    configs = {config_name: rest.pop("config"), "whole": rest.pop("whole_config") or {}}
    fields = {prefix + name: value for name, value in rest.items() if value}
    for name in configs if sees else [config_name]:
        shaping = {k: v for k, v in configs[name].items() if k not in _IGNORED_CONFIG}
        fields |= _prefixed(name, shaping)
    return fields


def _renamed(values: Fields, **names: str) -> Fields:
    return {names.get(name, name): value for name, value in values.items()}


def _prefixed(prefix: str, values: Fields) -> Fields:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _tools(spec: GraphSpec) -> Fields:
    """Returns the fields for the target chip, the SDK's versions and the compiler's settings."""
    versions = installed.current().versions
    fields: Fields = {"target": hardware.target()}
    keyed = FRAMEWORKS[spec.framework].keyed_versions
    fields |= {f"version.{name}": versions.get(name) for name in keyed}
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
