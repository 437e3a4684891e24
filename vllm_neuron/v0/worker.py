"""NeuronWorker for the V0 engine."""

from __future__ import annotations

from typing import Any

from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor import set_random_seed
from vllm.worker.worker_base import LocalOrDistributedWorkerBase, WorkerBase, WorkerInput

from vllm_neuron.engine.worker import SharedWorker
from vllm_neuron.frameworks.registry import TNX
from vllm_neuron.settings.resolve import spec_of
from vllm_neuron.v0.multi_step import MultiStepNeuronModelRunner
from vllm_neuron.v0.runner import NeuronModelRunner


class NeuronWorker(SharedWorker, LocalOrDistributedWorkerBase):
    """One worker drives all of the engine's NeuronCores."""

    def __init__(
        self,
        vllm_config: Any,
        local_rank: int,
        rank: int,
        distributed_init_method: str,
        is_driver_worker: bool = False,
    ) -> None:
        WorkerBase.__init__(self, vllm_config=vllm_config)
        self.local_rank = local_rank
        self.rank = rank
        self.distributed_init_method = distributed_init_method
        self.is_driver_worker = is_driver_worker
        self._spec = spec_of(vllm_config)
        self.model_config.enable_sleep_mode = True  # vLLM asks for this, and it costs us nothing.
        if self._spec.framework == TNX:
            self.model_runner = self.get_tnx_model_runner(vllm_config)
        else:
            self.model_runner = self.get_neuronx_distributed_model_runner(vllm_config)

    def get_neuronx_distributed_model_runner(self, vllm_config: Any) -> NeuronModelRunner:
        """Returns the runner for NxDI, which also serves ``torch-neuronx``."""
        return _runner(vllm_config)

    def get_tnx_model_runner(self, vllm_config: Any) -> NeuronModelRunner:
        return _runner(vllm_config)

    def init_device(self) -> None:
        self.init_distributed_environment()
        set_random_seed(self.model_config.seed)

    def init_distributed_environment(self) -> None:
        """vLLM's base class asks for its process groups, though the framework splits the model."""
        where = self.rank, self.distributed_init_method, self.local_rank
        init_distributed_environment(1, *where, backend="gloo")
        ensure_model_parallel_initialized(1, 1)

    def determine_num_available_blocks(self) -> tuple[int, int]:
        """Returns the number of blocks on the device, and 0 for the host, since none is swapped."""
        return self._spec.num_blocks, 0

    def start_profile(self) -> None:
        self.model_runner.profile(is_start=True)

    def stop_profile(self) -> None:
        self.model_runner.profile(is_start=False)

    @property
    def do_metadata_broadcast(self) -> bool:
        return False

    @property
    def kv_cache(self) -> None:
        return None

    def prepare_worker_input(self, execute_model_req: Any) -> WorkerInput:
        return WorkerInput(num_seq_groups=len(execute_model_req.seq_group_metadata_list))

    def execute_worker(self, worker_input: WorkerInput) -> None:
        """Blocks are never swapped or copied, so the cache needs nothing between steps."""


def _runner(vllm_config: Any) -> NeuronModelRunner:
    """Every framework gets the same runner, because they differ only in their Device."""
    if vllm_config.speculative_config:
        return MultiStepNeuronModelRunner(vllm_config)
    return NeuronModelRunner(vllm_config)
