"""All that shapes a build, and nothing else. A field is named as the user sets it.

A field that is off is left out, so that a later release can add one and still find old builds.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.spec import NXDI, STATIC, TNX, Spec
from vllm_neuron.frameworks import installed
from vllm_neuron.machine import hardware
from vllm_neuron.model.checkpoint import Checkpoint

Fields = dict[str, Any]
WeightsDigest = Callable[[str], str]

_IDLE_CONFIG = frozenset(
    """
    _name_or_path _attn_implementation_autoset transformers_version transformers.js_config
    torch_dtype dtype use_cache initializer_range bos_token_id eos_token_id
    """.split()
)
_IDLE_OVERRIDES = "skip_warmup", "quantized_checkpoints_path", "compilation_worker_count"
_IDLE_FLAGS = "--cache_dir", "--no_cache", "--retry_failed_compilation", "--verbose", "--logfile"
_QUANTIZING = "quantization_type", "quantization_dtype", "modules_to_not_convert"
_COMPILER = "torch-neuronx", "neuronx-cc", "libneuronxla"
_TRACER = "torch", "torch-xla", "transformers", installed.NXD
_PACKAGES = {
    NXDI: (NXDI, *_TRACER, *_COMPILER),
    TNX: (TNX, *_COMPILER),
    STATIC: _TRACER + _COMPILER,
}


@dataclass(frozen=True)
class Key:
    kind: str  # "graphs" or "weights"
    model: str  # For people. It is no part of the digest.
    fields: Fields

    @property
    def digest(self) -> str:
        text = json.dumps([self.kind, self.fields], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:24]


def of_graphs(spec: Spec, weights: WeightsDigest) -> Key:
    """``spec`` is one part."""
    fields = _shapes(spec) | _features(spec) | _model("config", spec.model) | _tools(spec.framework)
    fields |= {f"override.{k}": v for k, v in spec.overrides.items() if k not in _IDLE_OVERRIDES}
    models = {"weights": spec.model}
    if spec.is_fused:
        fields |= _model("draft", spec.draft)
        models["draft.weights"] = spec.draft
    if spec.overrides.get("save_sharded_checkpoint"):
        fields |= {name: weights(model.path) for name, model in models.items()}
    version = spec.graph_version or frameworks.support(spec.framework).graph_version(spec)
    fields["graph_version"] = None if version == 1 else version
    return _key("graphs", spec, fields | {"code": _own_code(spec)})


def of_quantized_weights(spec: Spec, weights: WeightsDigest) -> Key:
    fields = {f"override.{name}": spec.overrides.get(name) for name in _QUANTIZING}
    fields |= {f"version.{NXDI}": installed.current().versions.get(NXDI)}
    return _key("weights", spec, fields | {"weights": weights(spec.model.path)})


def _key(kind: str, spec: Spec, fields: Fields) -> Key:
    given = {name: value for name, value in fields.items() if value is not None}
    folders = Path(spec.model.path).parts
    hub_ids = [each[8:].replace("--", "/") for each in folders if each.startswith("models--")]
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
    if spec.paging:
        fields |= {"block_size": spec.block_size, "num_gpu_blocks_override": spec.num_blocks}
        if spec.framework == NXDI:
            fields["max_num_batched_tokens"] = round_up(spec.paging.chunk, 128)
    return fields


def _features(spec: Spec) -> Fields:
    fields: Fields = {
        "num_speculative_tokens": spec.lookahead or None,
        "fused_speculation": spec.speculation.method
        if spec.speculation and spec.is_fused
        else None,
    }
    fields |= {"VLLM_NEURON_SCORING_WIDTH": spec.scoring_width or None}
    fields |= {"runner": "pooling" if not spec.task.generates else None, "taps": spec.taps or None}
    if spec.framework == NXDI:
        fields["VLLM_NEURON_SAMPLING"] = "host" if spec.sampling == "host" else "exact or device"
    if spec.framework == TNX:
        fields["VLLM_NEURON_SAMPLING"] = "exact or host" if spec.returns_logits else "device"
        fields["NEURON_QUANT_DTYPE"] = spec.quantization
    if lora := spec.lora:
        fields |= {"max_loras": lora.max_loras, "max_lora_rank": lora.max_rank}
        fields["lora_target_modules"] = lora.target_modules
    return fields


def _model(prefix: str, model: Checkpoint) -> Fields:
    return {f"{prefix}.{k}": v for k, v in model.config.items() if k not in _IDLE_CONFIG}


def _tools(framework: str) -> Fields:
    versions = installed.current().versions
    fields: Fields = {"target": hardware.target()}
    fields |= {f"version.{name}": versions.get(name) for name in _PACKAGES[framework]}
    fields |= {name: os.environ.get(name) or None for name in hardware.COMPILER_VARIABLES}
    flags, is_idle = [], False
    for word in shlex.split(fields["NEURON_CC_FLAGS"] or ""):
        is_idle = word.startswith(_IDLE_FLAGS) if word.startswith("-") else is_idle
        flags += [] if is_idle else [word]
    return fields | {"NEURON_CC_FLAGS": " ".join(flags) or None}


def _own_code(spec: Spec) -> str | None:
    """A digest of the model's source, where the user brings it."""
    files: list[Path] = []
    if spec.framework == NXDI:
        if own := frameworks.support(NXDI).registered_class(spec.model.config["model_type"]):
            files = [Path(inspect.getfile(own))]
    elif spec.model.trust_remote_code and "auto_map" in spec.model.config:
        files = sorted(Path(spec.model.path).glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() if files else None
