"""Refuses the engine arguments and environment variables that this backend cannot honour."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import Refusals, UnsupportedError
from vllm_neuron.model.layers import configured_locality
from vllm_neuron.model.weights import formats
from vllm_neuron.settings.flag_names import as_typed
from vllm_neuron.settings.ignored_flags import IDLE_VALUES, member

_NO_SUCH = "This backend does not have that feature; remove the flag."
_NO_OFFLOAD = "Neuron graphs cannot read weights or cache from host memory; remove the flag."

# These arguments must keep vLLM's default. Each maps to the remedy that the error gives.
REFUSED = {
    "device_ids": "Choose cores with NEURON_RT_VISIBLE_CORES.",
    "kv_transfer_config": "Remove the flag. Disaggregated prefill and other connectors are not "
    "supported, but --kv-offloading-size keeps the cache in host memory.",
    "cpu_offload_gb": _NO_OFFLOAD,
    "offload_group_size": _NO_OFFLOAD,
    "model_weights": "Give the weights' folder or hub id as the model.",
    "code_revision": "A model's own code comes from --revision; make the two equal.",
    "kv_cache_dtype_skip_layers": "--kv-cache-dtype applies to all layers; remove one of the two.",
    "calculate_kv_scales": "Scales come from the checkpoint, or else are 1; remove the flag.",
    "attention_config": "A decoder's attention is causal here; remove use_non_causal from it.",
    **dict.fromkeys(
        """
        aux_output_config checkpoint_prepare_on_startup diffusion_config ec_transfer_config
        enable_elastic_ep enable_lora_bias enable_prompt_adapter
        enable_return_routed_experts enable_trace_replay long_lora_scaling_factors masked_token_ids
        model_class_overrides override_attention_dtype quantization_config return_sampling_mask
        watermark_config weight_transfer_config
        """.split(),
        _NO_SUCH,
    ),
}

# These arguments take only some values besides vLLM's default. Each maps to those values, and to
# the remedy for any other.
LIMITED: dict[str, tuple[tuple[str, ...], str]] = {
    "distributed_executor_backend": (
        ("uni", "mp", "ray"),
        "One process drives all of a stage's NeuronCores; remove the flag.",
    ),
    "data_parallel_backend": (("mp",), "Start each host's replicas there, with --headless."),
    "load_format": (
        ("hf", "safetensors", "pt", "dummy", *IDLE_VALUES["load_format"]),
        "Remove the flag, and use a safetensors or PyTorch checkpoint.",
    ),
    "quantization": (
        ("neuron_quant", *formats.FLAG_VALUES),
        "Remove the flag, or use --quantization neuron_quant for 8-bit weights.",
    ),
    "device": (("neuron", "cpu"), "Remove the flag."),
    "kv_offloading_backend": (("native",), "Remove the flag, to use vLLM's own connector."),
}

# These arguments ask nothing of a text model, so they are refused only for one that takes media.
REFUSED_WITH_MEDIA = {
    "enable_mm_embeds": "Send the media themselves, or use --enable-prompt-embeds.",
    "enable_tower_connector_lora": "Adapters apply only to the decoder; merge it into the model.",
    "mm_encoder_only": "One server encodes the media and answers; remove the flag.",
}
REFUSED_WITH_VIDEO = {
    "video_pruning_rate": "Every token of a video is kept. Remove the flag, or set the limit for "
    "video to 0 in --limit-mm-per-prompt.",
}

# The value of each of these arguments is a group of settings, of which only this one is judged.
_DECIDING_MEMBER = {
    "attention_config": "use_non_causal",
    "aux_output_config": "enable_return_routed_experts",
}
# Each of these arguments is refused only if the others give it an effect.
_HAS_EFFECT: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    "code_revision": lambda user_args: (
        user_args.get("trust_remote_code")
        and user_args["code_revision"] != user_args.get("revision", "main")
        and not Path(user_args.get("model", "no folder")).is_dir()  # Only the hub has revisions.
    ),
    "kv_offloading_backend": lambda user_args: user_args.get("kv_offloading_size"),
    **dict.fromkeys(
        ("calculate_kv_scales", "kv_cache_dtype_skip_layers"),
        lambda user_args: "fp8" in user_args.get("kv_cache_dtype", ""),
    ),
}

_NO_DISAGGREGATION = "Disaggregated prefill is not supported; unset it."
# These variables belong to other Neuron backends. Each maps to its remedy.
REFUSED_VARIABLES = {
    "ENABLE_NEURON_MULTI_NODE": "Span hosts with --pipeline-parallel-size and --nnodes.",
    "NEURON_SEND_IP": _NO_DISAGGREGATION,
    "NEURON_RECV_IP": _NO_DISAGGREGATION,
    "NEURON_LIBTORCH_REMOTE_CACHE": "Its new spelling is VLLM_NEURON_SHARED_CACHE.",
    "VLLM_NEURON_CPU_COMPILE": "Run `vllm-neuron compile`, which needs no device.",
    "VLLM_NEURON_LOG_LEVEL": "Its new spelling is VLLM_LOGGING_LEVEL.",
}


def refuse_variables() -> None:
    with Refusals() as refusals:
        for name, remedy in REFUSED_VARIABLES.items():
            if os.environ.get(name, "").lower() not in ("", "0", "false"):
                refusals.add(f"{name} is set, and this backend does not read it. {remedy}")


def refuse_object_store(model: str) -> None:
    """vLLM would fetch only the small files, and leave the weights to a loader of its own."""
    if "://" in model:
        raise UnsupportedError(
            f"The weights cannot be streamed from {model}. Copy them to a folder, and serve that."
        )


def unsupported(user_args: Mapping[str, Any]) -> dict[str, str]:
    """Returns, for each of the user's arguments that is refused, its cause and remedy."""
    causes = {}
    for name, value in user_args.items():
        allowed, remedy = LIMITED.get(name, ((), REFUSED.get(name)))
        judged = member(value, _DECIDING_MEMBER[name]) if name in _DECIDING_MEMBER else value
        if remedy and judged and judged not in allowed and _HAS_EFFECT.get(name, bool)(user_args):
            causes[name] = _cause(name, value, remedy)
    if "aux_output_config" in causes and (cause := causes.get("enable_return_routed_experts")):
        causes["aux_output_config"] = cause  # vLLM has set it from the flag that the user gave.
    return causes


def unsupported_for(spec: Spec, user_args: Mapping[str, Any], modalities: list[str]) -> list[str]:
    """Returns the cause and remedy for each argument that is refused only with this model."""
    refused = (REFUSED_WITH_MEDIA if modalities else {}) | (
        REFUSED_WITH_VIDEO if "video" in modalities else {}
    )
    causes = [_cause(n, user_args[n], remedy) for n, remedy in refused.items() if user_args.get(n)]
    dtype = str(user_args.get("lora_dtype", spec.dtype))
    if spec.lora and dtype not in (spec.dtype, f"torch.{spec.dtype}"):
        remedy = f"Adapters have the model's dtype, which is {spec.dtype}; remove the flag."
        causes.append(_cause("lora_dtype", dtype, remedy))
    # vLLM usually cuts the length to the window, and then no token ever leaves the window.
    if user_args.get("disable_sliding_window") and (
        window := configured_locality(spec.model, spec.max_len).window
    ):
        causes.append(
            f"--disable-sliding-window cannot be honoured beyond the model's window of {window} "
            f"tokens. Remove the flag, or pass --max-model-len {window}."
        )
    return causes


def _cause(name: str, value: Any, remedy: str) -> str:
    return f"{as_typed(name, value)} is not supported on Neuron. {remedy}"
