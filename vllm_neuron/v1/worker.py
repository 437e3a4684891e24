"""NeuronWorker for the V1 engine."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from vllm.v1.worker.worker_base import WorkerBase

from vllm_neuron.compat import v1 as compat
from vllm_neuron.compat import versions
from vllm_neuron.core.windows import kept_localities
from vllm_neuron.engine.pooling import supported_tasks
from vllm_neuron.engine.stages import join_group
from vllm_neuron.engine.worker import SharedWorker
from vllm_neuron.settings.resolve import spec_of
from vllm_neuron.v1 import pipeline
from vllm_neuron.v1.runner import NeuronModelRunner
from vllm_neuron.v1.scheduler import await_host_tower, extend_scheduler


class NeuronWorker(SharedWorker, WorkerBase):
    """One worker drives all of the engine's NeuronCores, or all of one stage's in a pipeline."""

    runner_class = NeuronModelRunner

    def __init__(
        self,
        vllm_config: Any,
        local_rank: int,
        rank: int,
        distributed_init_method: str,
        is_driver_worker: bool = False,
    ) -> None:
        super().__init__(vllm_config, local_rank, rank, distributed_init_method, is_driver_worker)
        self._spec = spec_of(vllm_config)
        if not self._spec.stages:  # A stage's runner is made once the stages have met.
            self.model_runner = self.runner_class(vllm_config)
            extend_scheduler(vllm_config.scheduler_config)

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        replica = versions.replica_index(self.parallel_config)
        torch.manual_seed((self.model_config.seed or 0) + replica)
        if self._spec.stages:
            where = self.rank, self.local_rank, self.distributed_init_method
            self._spec = replace(self._spec, stage=join_group(self.vllm_config, *where))
            self.model_runner = pipeline.runner_for(self.vllm_config, self._spec)
            self.model_runner.local_rank = self.local_rank

    def get_model(self) -> Any:
        return self.model_runner.get_model()

    def get_supported_tasks(self) -> tuple[str, ...]:
        return supported_tasks(self._spec)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return self._cache_description()[0]

    get_kv_cache_layer_configs = get_kv_cache_spec  # 0.35 calls it by this name.

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        """Returns the number of bytes from which vLLM computes exactly the Spec's block count."""
        return self._cache_description()[1] * self._spec.num_blocks

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.initialize_cache(kv_cache_config.num_blocks, 0)
        if jobs := getattr(self.model_runner, "host_jobs", None):
            await_host_tower(self.vllm_config.scheduler_config, jobs)
        count = len(self._spec.cache_groups)
        self.model_runner.group_order = compat.group_order(kv_cache_config, count)

    def _cache_description(self) -> tuple[dict[str, Any], int]:
        least = self.model_runner.offload.page_bytes if self._spec.offload_bytes else 1
        return compat.cache_description(self._spec.block_size, kept_localities(self._spec), least)

    def get_kv_connector_handshake_metadata(self) -> None:
        """The host's cache is this engine's alone, so there is nobody to greet."""

    def compile_or_warm_up_model(self) -> Any:
        """``load_model`` has already compiled and warmed up, so this only reports the time."""
        if self._spec.stages:  # By now every stage has loaded.
            self.model_runner.begin_serving()
        return compat.compilation_times(self.model_runner.load_seconds)

    def discard(self, tags: tuple[str, ...]) -> None:
        """Serves /release_kv_cache_memory. The cache can be freed only along with the weights."""
        self.sleep()

    def probe_forward(self) -> str | None:
        """Runs a real step for /health_generate. Returns what went wrong, or None."""
        cause: str | None = self.model_runner.probe_forward()
        return cause

    def profile(
        self,
        is_start: bool = True,
        profile_prefix: str | None = None,
        *,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
        profiler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        limits = {"delay_iterations": delay_iterations, "max_iterations": max_iterations}
        given = {name: value for name, value in limits.items() if value is not None}
        self.model_runner.profile(
            is_start, profile_prefix, profiler_kwargs=profiler_kwargs, **given
        )

    def execute_model(self, scheduler_output: Any) -> Any:
        return self.model_runner.execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self.model_runner.sample_tokens(grammar_output)

    def take_draft_token_ids(self) -> Any:
        return self.model_runner.take_draft_token_ids()

    def execute_dummy_batch(self) -> None:
        """Does nothing. Our replicas never wait for each other, so an idle one need not step."""

    def reset_encoder_cache(self) -> None:
        """Does nothing, because an image's vectors depend on nothing that can change."""

    def shutdown(self) -> None:
        if runner := getattr(self, "model_runner", None):
            runner.close()
