"""Does the jobs of vLLM's OffloadingConnector, which keeps evicted blocks in host memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from vllm_neuron.checks import block_copies
from vllm_neuron.compat import offloading
from vllm_neuron.core.sequence import Sequence, Work
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import StartError
from vllm_neuron.machine.shared_memory import SharedMemory
from vllm_neuron.settings import environment, offload


class OffloadWorker:
    """It owns the host's memory, which therefore outlasts a crash of the device."""

    def __init__(self, vllm_config: Any, spec: Spec, stepper: Stepper) -> None:
        offloading.configure(vllm_config)
        self._workers = vllm_config.parallel_config.world_size
        self._block_bytes = size = offload.block_bytes(spec)
        # vLLM divides the host's memory by what a block takes in all of its workers.
        self.page_bytes = -(-size // self._workers)
        self._memory = SharedMemory(spec.offload_bytes // size * size)
        self._offload = stepper.offload_to(self._memory.path)
        if environment.START_CHECK.get() is not False:
            self._check(spec, stepper)

    def step(
        self, metadata: Any, sequences: Mapping[str, Sequence], works: Collection[Work]
    ) -> Any:
        """Does a step's jobs before its works are launched, and returns vLLM's report of that."""
        saves, loads = offloading.jobs(metadata)
        for job in saves:
            self._offload.save_later(sequences.get(job.request_id), job.pairs)
        is_idle = all(each.ended for each in sequences.values())
        copied = self._offload.copy(works, [pair for job in loads for pair in job.pairs], is_idle)
        each = copied.seconds / max(copied.saved + copied.loaded, 1)
        saved, loaded = (
            offloading.Transfer(count * self._block_bytes, count * each)
            for count in (copied.saved, copied.loaded)
        )
        return offloading.report(metadata, self._workers, saved, loaded)

    def prepare_for_sleep(self) -> None:
        """The weights are read again afterwards, and may have changed.

        0.35 empties the host's cache for that reason, unless it is told to keep it. 0.16 does not.
        """
        if offloading.IS_OLDER:
            self._offload.forget()
        else:
            self._offload.copy((), (), is_idle=True)

    def close(self) -> None:
        self._memory.close()

    def _check(self, spec: Spec, stepper: Stepper) -> None:
        try:
            fault = block_copies.first_fault(stepper.device, spec, self._memory.path)
        except (OSError, RuntimeError) as error:
            fault = f"copying blocks to the host and back failed ({error})"
        if fault:
            raise StartError(f"The check at start failed: {fault}. Remove --kv-offloading-size.")
