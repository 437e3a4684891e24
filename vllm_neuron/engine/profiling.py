"""Takes the profiles that /start_profile and /stop_profile ask for."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import Any

import torch

from vllm_neuron.compat import versions
from vllm_neuron.core.stepper import Stepper


class Profiler:
    """Records the host with torch's profiler, and the device with Neuron's, into one folder."""

    def __init__(self, vllm_config: Any, stepper: Stepper, has_device: bool, name: str) -> None:
        self._stepper, self._has_device = stepper, has_device
        if versions.IS_V0:
            self._folder = os.environ.get("VLLM_TORCH_PROFILER_DIR", "")
        else:
            self._folder = vllm_config.profiler_config.torch_profiler_dir
        if not self._folder:
            raise RuntimeError(
                "Profiling is not enabled. Start with --profiler-config, or on vLLM 0.9.2 with "
                "VLLM_TORCH_PROFILER_DIR."
            )
        self._is_on = False
        if versions.IS_V0:
            write = torch.profiler.tensorboard_trace_handler(self._folder, name, use_gzip=True)
            activities = [torch.profiler.ProfilerActivity.CPU]
            self._host: Any = torch.profiler.profile(activities=activities, on_trace_ready=write)
        else:  # This one honours the settings for delays, limits and stacks.
            from vllm.profiler.wrapper import TorchProfilerWrapper

            config = vllm_config.profiler_config
            self._host = TorchProfilerWrapper(config, name, local_rank=0, activities=["CPU"])

    def start(self, profiler_kwargs: dict[str, Any] | None = None, **limits: Any) -> None:
        if profiler_kwargs:
            self._host.set_profiler_kwargs(profiler_kwargs)
        self._host.start(**limits)
        self._follow(getattr(self._host, "_running", True))

    def step(self) -> None:
        self._host.step()
        self._follow(getattr(self._host, "_running", True))

    def stop(self) -> None:
        self._follow(False)
        self._host.stop()

    def _follow(self, is_on: bool) -> None:
        if is_on != self._is_on:
            self._is_on = is_on
            phase = torch.profiler.record_function if is_on else nullcontext
            self._stepper.timed_device.phase = phase
            if self._has_device:
                self._stepper.device.profile(self._folder if is_on else None)
