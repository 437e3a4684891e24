"""Makes the settings agree with a build in NEURON_COMPILED_ARTIFACTS, ours or AWS's."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_neuron.builds import artifacts
from vllm_neuron.device.spec import NXDI, TNX, Adopted, Spec
from vllm_neuron.errors import UnsupportedError, build_mismatch, differences, require_fixed
from vllm_neuron.frameworks.nxdi import overrides as nxdi_overrides
from vllm_neuron.model.config import with_classic_rope
from vllm_neuron.settings import environment
from vllm_neuron.settings.overrides import AS_FLAGS

logger = logging.getLogger(__name__)

_NXDI_CONFIG = "neuron_config.json"
_NOT_IN_GRAPHS = "quantized_checkpoints_path", "skip_warmup"
_QUANTIZED = "quantized", "quantization_type", "quantization_dtype", "modules_to_not_convert"
_OF_THE_MODEL = """
    model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads hidden_act rms_norm_eps rope_theta rope_scaling tie_word_embeddings
""".split()


def _folder() -> Path | None:
    folder = environment.ARTIFACTS.get()
    if folder and environment.CPU_MODE.get():
        raise UnsupportedError("CPU mode compiles nothing. Unset NEURON_COMPILED_ARTIFACTS.")
    return None if folder is None or artifacts.is_unfinished(folder) else folder


def _saved_by_nxdi(folder: Path) -> dict[str, Any] | None:
    if artifacts.is_ours(folder) or not (folder / _NXDI_CONFIG).exists():
        return None
    try:
        saved: dict[str, Any] = json.loads((folder / _NXDI_CONFIG).read_bytes())
        saved["neuron_config"]["seq_len"], (folder / "model.pt").stat()
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"NEURON_COMPILED_ARTIFACTS ({folder}) holds an unfinished or damaged NxDI build "
            f"({error!r}). Name an empty folder to compile into."
        ) from error
    return saved


def fill_flags(given: dict[str, Any]) -> None:
    """Flags that the user left open take the build's values, and the others must equal them."""
    if not (folder := _folder()):
        return
    if saved := _saved_by_nxdi(folder):
        built = {flag: saved["neuron_config"].get(key) for key, flag in AS_FLAGS.items()}
    elif artifacts.is_ours(folder):
        fields = artifacts.read(folder).fields
        built = {flag: fields.get(flag) for flag in AS_FLAGS.values()}
        if "max_num_batched_tokens" in fields:
            given.setdefault("max_num_batched_tokens", fields["max_num_batched_tokens"])
    else:
        return
    built["enable_prefix_caching"] = bool(built["enable_prefix_caching"])
    if not built["enable_prefix_caching"]:
        del built["block_size"], built["num_gpu_blocks_override"]
    elif saved and given.get("num_gpu_blocks_override") == built["num_gpu_blocks_override"] - 1:
        del given["num_gpu_blocks_override"]  # AWS's plugin adds the null block to the flag.
    elif given.get("enable_chunked_prefill"):  # Which has a paged cache too.
        del built["enable_prefix_caching"]
    if "dtype" in given:
        given["dtype"] = _dtype(given["dtype"])
    if gaps := differences(built, built | {flag: given[flag] for flag in built if flag in given}):
        raise build_mismatch(folder, list(gaps.values()))
    given |= built


def _dtype(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


def framework() -> str | None:
    """The one that made the build."""
    if not (folder := _folder()):
        return None
    if artifacts.is_ours(folder):
        return str(artifacts.read(folder).fields["framework"])
    return NXDI if _saved_by_nxdi(folder) else TNX if any(folder.glob("*.neff")) else None


def adopt(spec: Spec) -> Spec:
    """Take on a build that has no manifest of ours."""
    folder = _folder()
    if not folder or artifacts.is_ours(folder) or not framework():
        return spec
    if spec.speculation or spec.lora or spec.scoring_width or spec.taps:
        raise _unusable(folder, "speculation, LoRA, scoring and taps need graphs of our own")
    saved = _saved_by_nxdi(folder)
    if saved is None:  # TNX finds each graph by its hash, and so checks the settings itself.
        return replace(spec, adopted=Adopted(spec.returns_logits, is_greedy=False))
    built = saved["neuron_config"]
    _require_usable(folder, built)
    config = with_classic_rope(spec.model.config)
    asked = {
        f"config.{key}": config[key] for key in _OF_THE_MODEL if key in config and key in saved
    }
    found = {name: saved[name.removeprefix("config.")] for name in asked}
    for key, value in _asked_of_graphs(spec).items():
        asked[key], found[key] = value, built.get(key)
        if isinstance(value, dict) and isinstance(found[key], dict):
            found[key] = {name: found[key].get(name) for name in value}
    if gaps := differences(found, asked):
        raise build_mismatch(folder, list(gaps.values()))
    inherited = {key: built[key] for key in _QUANTIZED if built.get("quantized") and built.get(key)}
    return _with_its_sampler(replace(spec, overrides=inherited | spec.overrides), folder, built)


def _asked_of_graphs(spec: Spec) -> dict[str, Any]:
    asked = {key: value for key, value in spec.overrides.items() if key not in _NOT_IN_GRAPHS}
    buckets = {
        "context_encoding_buckets": spec.prefill_buckets,
        "token_generation_buckets": spec.decode_buckets,
    }
    return {key: value for key, value in buckets.items() if value} | asked


def _require_usable(folder: Path, built: Mapping[str, Any]) -> None:
    if built.get("speculation_length") or built.get("lora_config"):
        raise _unusable(folder, "it has AWS's graphs for speculation or LoRA")
    sampler = built.get("on_device_sampling_config")
    if sampler and sampler.get("do_sample") and not sampler.get("dynamic"):
        raise _unusable(folder, "its sampler has fixed settings, and would ignore each request's")
    if not sampler and built.get("output_logits"):
        raise _unusable(folder, "NxDI mishandles output_logits without a sampler")
    try:
        # With one slot, AWS's backends turn continuous batching off, and the graphs are the same.
        ignored = ("is_continuous_batching",) if built["batch_size"] == 1 else ()
        require_fixed({k: v for k, v in built.items() if k not in ignored}, nxdi_overrides.FIXED)
    except UnsupportedError as error:
        raise _unusable(folder, str(error).rstrip(".")) from error


def _with_its_sampler(spec: Spec, folder: Path, built: Mapping[str, Any]) -> Spec:
    sampler = built.get("on_device_sampling_config")
    if not sampler:
        return replace(spec, adopted=Adopted(has_logits=True, is_greedy=False), sampling="host")
    draws = sampler.get("dynamic") and not sampler.get("deterministic")
    adopted = Adopted(bool(built.get("output_logits")), is_greedy=not draws)
    if adopted.has_logits:
        return replace(spec, adopted=adopted)
    if spec.sampling == "host" or environment.SAMPLING.get() == "exact":
        gap = f"VLLM_NEURON_SAMPLING is device in the build and {spec.sampling} here"
        raise build_mismatch(folder, [gap])
    logger.warning(
        "%s returns no logits. It runs with VLLM_NEURON_SAMPLING=device, and requests with seeds, "
        "penalties, grammars or logprobs are refused. Compile into an empty folder for those.",
        folder,
    )
    return replace(spec, adopted=adopted, sampling="device")


def _unusable(folder: Path, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"NEURON_COMPILED_ARTIFACTS ({folder}) was built by another backend, and {cause}. "
        "Name an empty folder to compile into."
    )
