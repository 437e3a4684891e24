"""Opens one stage of a pipeline, and connects it to the others through vLLM's process group."""

from __future__ import annotations

import math
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from vllm import distributed
from vllm.platforms import current_platform

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Build, Part, Spec
from vllm_neuron.engine.runner import TimedLoader
from vllm_neuron.errors import UnsupportedError, differences
from vllm_neuron.pipeline.device import Calls, PipelineDevice
from vllm_neuron.pipeline.ring import SILENCE_SECONDS, Ring
from vllm_neuron.pipeline.stage import Call, Stage
from vllm_neuron.pipeline.transport import Neighbours

_STOPPING_SECONDS = 2
_SWITCH_SECONDS = 2e-4
# Each host works these out for itself, and all must come to the same.
_SHARED = "dtype", "max_len", "slots", "paging", "stages", "quantization"


def join_group(vllm_config: Any, rank: int, local_rank: int, init_method: str) -> int:
    """Joins vLLM's process groups, and returns which stage this worker is."""
    count = vllm_config.parallel_config.pipeline_parallel_size
    type(current_platform).stages_per_host = vllm_config.parallel_config.local_world_size
    # A step passes through several threads, and each would wait up to 5 ms for the GIL.
    sys.setswitchinterval(_SWITCH_SECONDS)
    distributed.init_distributed_environment(count, rank, init_method, local_rank, "gloo")
    distributed.ensure_model_parallel_initialized(1, count)
    return int(distributed.get_pp_group().rank_in_group)


class Connection:
    """A stage's place in the pipeline."""

    def __init__(self, spec: Spec, on_message: Callable[[Any], None]) -> None:
        """``on_message`` gets whatever arrives that is not a Call."""
        assert spec.stage is not None
        group, count = distributed.get_pp_group(), len(spec.stages)
        self.calls = Calls(self.send)
        self._on_message, self._is_released = on_message, False
        hand_on = self.calls.answer if spec.is_last_stage else self.send
        self.stage = Stage(f"Stage {spec.stage}", hand_on)
        self.ring = Ring(
            Neighbours(group.cpu_group, (spec.stage - 1) % count, (spec.stage + 1) % count),
            self._deliver,
            # vLLM stops only the workers on its own host.
            on_stop=lambda: os.kill(os.getpid(), signal.SIGTERM),
        )

    def send(self, message: Any) -> None:
        self.ring.send(message)

    def _deliver(self, message: Any) -> None:
        if not isinstance(message, Call):
            self._on_message(message)
            return
        # After a sleep the stages load again, and may be as silent as they were at the start.
        if message.method == "release":
            self._is_released = True
            self.ring.limit_silence(math.inf)
        elif message.method == "submit" and self._is_released:
            self._is_released = False
            self.ring.limit_silence(SILENCE_SECONDS)
        self.stage.inbox.put(message)

    def close(self) -> bool:
        """Returns whether the stage's Device is now free to be closed."""
        self.ring.close()
        return self.stage.stop(_STOPPING_SECONDS)


class PipelineLoader(TimedLoader):
    """The last stage's loader. What it loads is the whole pipeline, once all stages are ready."""

    def __init__(self, spec: Spec, connection: Connection, steps: int) -> None:
        super().__init__(spec)
        self._connection, self._steps = connection, steps

    def load(self, spec: Spec, builds: dict[Part, Build]) -> Device:
        stage, calls = self._connection.stage, self._connection.calls
        stage.device = super().load(spec, builds)
        stage.start()
        calls.start("open", spec)()
        return PipelineDevice(calls, stage.device, self._steps)


def require_same_settings(own: Spec, last: Spec) -> None:
    def shared(spec: Spec) -> dict[str, Any]:
        sizes = spec.lora and (spec.lora.max_loras, spec.lora.max_rank)
        kind = spec.model.config["model_type"]
        return {name: getattr(spec, name) for name in _SHARED} | {"lora": sizes, "model": kind}

    if names := list(differences(shared(own), shared(last))):
        raise UnsupportedError(
            f"Stage {own.stage} and the last stage differ in {', '.join(names)}. "
            "Start every host with the same model, flags and variables."
        )
