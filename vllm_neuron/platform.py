"""The platform class that vLLM loads.

vLLM loads it while it is still importing itself, so most of our modules are imported on first use.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_neuron.compat import versions
from vllm_neuron.patches import ports, spellings, startup_log

versions.require_supported()
startup_log.install()
spellings.accept_keywords()
ports.bind_torchs_stores()
# With replicas, each API server waits this many seconds for the engines. vLLM's default of ten
# minutes is shorter than one compile. vLLM reads it at import, just after it has loaded this file.
os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(24 * 3600))
# A pipeline's step may include the restart of a stage, and each stage limits its own calls.
os.environ.setdefault("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", str(24 * 3600))
# Some releases keep all of a chunked layer's blocks by default, because of a slow GPU kernel.
os.environ.setdefault("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE", "1")


class NeuronPlatform(Platform):
    # 0.9.2 takes override_neuron_config only from a platform of its own Neuron kind.
    _enum = getattr(PlatformEnum, "NEURON", PlatformEnum.OOT)
    # vLLM passes both names to torch.device, and every tensor that vLLM sees is on the host.
    device_name = "cpu"
    device_type = "cpu"
    ray_device_key = "neuron_cores"
    simple_compile_backend = "eager"
    dist_backend = "gloo"
    stages_per_host = 1  # A stage's worker sets this.

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "neuron"

    @classmethod
    def device_count(cls) -> int:
        """vLLM takes this for the number of workers on a host, to tell which ones share memory."""
        return cls.stages_per_host

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Does nothing, because a worker chooses its cores through the environment."""

    @classmethod
    def import_kernels(cls) -> None:
        """Does nothing, because vLLM's kernels are for GPUs and none of them runs here."""

    @classmethod
    def get_compile_backend(cls) -> str:
        """vLLM compiles no model here, but warns of any backend other than its default."""
        return "inductor"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def is_async_output_supported(cls, enforce_eager: bool | None) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is not None:
            spellings.accept_flags(parser)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm_neuron import integrations
        from vllm_neuron.patches import arguments, installing
        from vllm_neuron.settings import resolve

        installing.install()
        integrations.install()
        # vLLM calls this for placeholders with no model, and again in the engine's process.
        if vllm_config.model_config and resolve.SPEC_KEY not in vllm_config.additional_config:
            resolve.resolve(vllm_config, arguments.given_for(vllm_config))
