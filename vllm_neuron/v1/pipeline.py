"""The runners of a pipeline's stages.

The last stage runs the core, on a Device that spans all stages. The others only serve its calls.
vLLM gives a worker the next step only once it has answered the last, which would leave the earlier
stages idle. So the stage before the last, which answers at once, announces each step to it.
"""

from __future__ import annotations

import gc
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from vllm_neuron.builds.loader import BuildLoader
from vllm_neuron.compat import v1 as compat
from vllm_neuron.device.spec import Spec
from vllm_neuron.engine.runner import RunnerBase
from vllm_neuron.engine.stages import Connection, PipelineLoader, require_same_settings
from vllm_neuron.engine.startup import Startup
from vllm_neuron.pipeline.ring import SILENCE_SECONDS
from vllm_neuron.settings.resolve import user_args_of
from vllm_neuron.v1.outputs import PendingOutput
from vllm_neuron.v1.runner import NeuronModelRunner

logger = logging.getLogger(__name__)


def runner_for(vllm_config: Any, spec: Spec) -> RunnerBase:
    return (LastStageRunner if spec.is_last_stage else EarlierStageRunner)(vllm_config, spec)


class EarlierStageRunner(RunnerBase):
    def __init__(self, vllm_config: Any, spec: Spec) -> None:
        super().__init__(vllm_config)
        self.spec = spec
        self._announces = spec.stage == len(spec.stages) - 2
        self._adapter_ids: queue.Queue[set[int]] = queue.Queue()
        self._connection = Connection(spec, self._adapter_ids.put)

    def _load(self, first: Spec) -> None:
        self._loader = self._new_loader()
        self._open(first)
        self._connection.stage.open, self._connection.stage.release = self._follow, self._release
        self._connection.stage.start()

    def _open(self, spec: Spec) -> None:
        startup = Startup(self._loader, spec, user_args_of(self.vllm_config))
        self.start = startup.report
        self._connection.stage.device, self.spec = startup.open(), startup.spec

    def _follow(self, last: Spec) -> None:
        require_same_settings(self.spec, last)
        if self.spec.following(last) != self.spec:
            logger.warning("Falling back to plainer graphs, as the last stage has.")
            self._release()
            self.spec = self.spec.following(last)
        if not hasattr(self._connection.stage, "device"):
            self._loader.restart()
            self._open(self.spec)

    def _release(self) -> None:
        if device := vars(self._connection.stage).pop("device", None):
            device.close()
            gc.collect()

    def begin_serving(self) -> None:
        self._connection.ring.limit_silence(SILENCE_SECONDS)

    def execute_model(self, scheduled: Any, _: None = None) -> None:
        """Ray's executor passes a second argument up to vLLM 0.16."""
        if self._announces:
            self._connection.send(scheduled)

    def _leave_to_last_stage(self, *_: Any, **__: Any) -> None:
        """The last stage does this for the whole pipeline."""

    sample_tokens = probe_forward = sleep = wake_up = profile = _leave_to_last_stage

    def add_lora(self, _: Any) -> bool:
        """Adapters are the last stage's business, and vLLM joins the answers with ``all``."""
        return True

    remove_lora = pin_lora = add_lora  # type: ignore[assignment]

    def list_loras(self) -> set[int]:
        """vLLM wants the same answer from every worker, so the last stage's is passed along."""
        ids = self._adapter_ids.get()
        if not self._announces:
            self._connection.send(ids)
        return ids

    def close(self) -> None:
        if self._connection.close() and hasattr(self, "_loader"):
            self._release()
            self._loader.close()


@dataclass
class _Launched:
    pending: PendingOutput | None = None
    last_call: Future[Any] | None = None
    error: Exception | None = None
    is_constrained: threading.Event = field(default_factory=threading.Event)


def _in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method hold the core's lock, since Ray may call it while a step is being launched."""

    def locked(runner: LastStageRunner, *args: Any, **kwargs: Any) -> Any:
        with runner._core:
            return method(runner, *args, **kwargs)

    return locked


class LastStageRunner(NeuronModelRunner):
    """A second thread launches the announced steps, and vLLM's thread finishes them."""

    def __init__(self, vllm_config: Any, spec: Spec) -> None:
        super().__init__(vllm_config)
        self.spec = spec
        self._core = threading.Lock()  # The two threads take turns with the Stepper.
        self._announced: queue.Queue[Any] = queue.Queue()
        self._launched: queue.Queue[_Launched] = queue.Queue()
        self._current = _Launched()
        self._connection = Connection(spec, self._announced.put)

    def _new_loader(self) -> BuildLoader:
        return PipelineLoader(self.spec, self._connection, self.spec.steps_in_flight)

    def begin_serving(self) -> None:
        self._connection.ring.limit_silence(SILENCE_SECONDS)
        threading.Thread(target=self._launch_all, daemon=True, name="neuron-launcher").start()

    def _launch_all(self) -> None:
        while True:
            scheduled, step = self._announced.get(), _Launched()
            try:
                with self._core:
                    step.pending = self._launch(scheduled)
                    step.last_call = self._connection.calls.newest
            except Exception as error:  # vLLM's thread raises it.
                step.error = error
            self._launched.put(step)
            # The next launch may have to finish this step, which needs its grammars' masks.
            if step.pending and step.pending.has_grammar:
                step.is_constrained.wait()

    def execute_model(self, scheduled: Any, _: None = None) -> Any:
        self._current = step = self._launched.get()
        if self.profiler:
            with self._core:
                self.profiler.step()
        if step.error:
            raise step.error
        return None if step.pending else compat.step_output([], {})

    def sample_tokens(self, grammar: Any) -> Any:
        step = self._current
        if step.pending is None:  # execute_model raised, and the engine reports that.
            return None
        step.pending.constrain(grammar, self.spec.lookahead)
        step.is_constrained.set()
        if step.last_call:  # Later steps can be launched while this waits.
            step.last_call.result()
        with self._core:
            return step.pending.get_output()

    def sleep(self) -> None:
        with self._core:
            super().sleep()
            self._connection.calls.start("release")()

    wake_up = _in_turn(NeuronModelRunner.wake_up)
    probe_forward = _in_turn(NeuronModelRunner.probe_forward)
    profile = _in_turn(NeuronModelRunner.profile)
    add_lora = _in_turn(NeuronModelRunner.add_lora)
    remove_lora = _in_turn(NeuronModelRunner.remove_lora)
    pin_lora = _in_turn(NeuronModelRunner.pin_lora)

    def list_loras(self) -> set[int]:
        self._connection.send(self.stepper.adapters.ids() if self.spec.lora else set())
        return super().list_loras()

    def close(self) -> None:
        if self._connection.close():
            super().close()
