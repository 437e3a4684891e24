"""The methods that the V0 and V1 workers have in common."""

from __future__ import annotations

from typing import Any

from vllm_neuron.device.spec import Spec
from vllm_neuron.model.architecture import ModelDims


class SharedWorker:
    model_runner: Any
    cache_config: Any
    _spec: Spec

    def load_model(self) -> None:
        self.model_runner.load_model()
        self._spec = self.model_runner.spec  # A fallback may have changed the Spec.

    def initialize_cache(self, num_gpu_blocks: int, num_cpu_blocks: int) -> None:
        self._spec.require_blocks(num_gpu_blocks, num_cpu_blocks)
        self.cache_config.num_gpu_blocks = num_gpu_blocks
        self.cache_config.num_cpu_blocks = num_cpu_blocks

    def get_cache_block_size_bytes(self) -> int:
        """Returns the size of one block's keys and values, over all layers and cores."""
        spec = self._spec
        return ModelDims.of(spec.model).cache_bytes(spec.dtype, spec.tp, spec.block_size)

    def sleep(self, level: int = 1) -> None:
        """Both levels free everything, since the weights can be read from their files again."""
        self.model_runner.sleep()

    def wake_up(self, tags: list[str] | None = None) -> None:
        """The weights and the cache are loaded together, at the first of their tags."""
        self.model_runner.wake_up()

    def add_lora(self, lora_request: Any) -> bool:
        return bool(self.model_runner.add_lora(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return bool(self.model_runner.remove_lora(lora_id))

    def pin_lora(self, lora_id: int) -> bool:
        return bool(self.model_runner.pin_lora(lora_id))

    def list_loras(self) -> set[int]:
        return set(self.model_runner.list_loras())
