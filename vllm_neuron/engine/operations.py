"""What operators ask of a running engine between steps: health probes, sleep and profiles."""

from __future__ import annotations

from typing import Any

from vllm_neuron.builds.loader import BuildLoader
from vllm_neuron.compat import versions
from vllm_neuron.core import health, sleep
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Build, Part, Spec
from vllm_neuron.engine.profiling import Profiler


class Operations:
    """The part of a runner that answers these requests."""

    vllm_config: Any
    spec: Spec
    stepper: Stepper
    _loader: BuildLoader
    _parts: dict[Part, Build]
    profiler: Profiler | None = None

    def probe_forward(self) -> str | None:
        return health.probe(self.stepper, self.spec.task.generates)

    def sleep(self) -> None:
        sleep.sleep(self.stepper, self._reopen)

    def wake_up(self) -> None:
        sleep.wake(self.stepper)

    def profile(self, is_start: bool, prefix: str | None = None, **settings: Any) -> None:
        """A second start, and a stop without a start, do nothing."""
        if is_start and not self.profiler:
            replica = versions.replica_index(self.vllm_config.parallel_config)
            name = "_".join(filter(None, (prefix, f"replica{replica}")))
            profiler = Profiler(self.vllm_config, self.stepper, not self.spec.cpu, name)
            profiler.start(**settings)
            self.profiler = profiler
        elif self.profiler and not is_start:
            profiler, self.profiler = self.profiler, None
            profiler.stop()

    def _reopen(self) -> Device:
        """Loads the builds that passed the check at start, even if the cache has newer ones."""
        self._loader.restart()
        return self._loader.load(self.spec, self._parts)
