"""What the runners of both engines do alike: load, sleep, profile and manage adapters."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.builds.loader import BuildLoader
from vllm_neuron.compat import versions
from vllm_neuron.core import health, sleep
from vllm_neuron.core.adapter_files import Adapter, snapshot
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Build, Part, Spec
from vllm_neuron.engine import draft_times, metrics, summary
from vllm_neuron.engine.adapters import snapshot_of
from vllm_neuron.engine.pooling import Pooler
from vllm_neuron.engine.profiling import Profiler
from vllm_neuron.engine.startup import Startup, host_tower
from vllm_neuron.frameworks.validation import audit
from vllm_neuron.ipc.watchdog import WatchedDevice
from vllm_neuron.machine import exit_with_parent
from vllm_neuron.settings import chip, environment, load_options
from vllm_neuron.settings.checkpoint import adapter_folder, download
from vllm_neuron.settings.resolve import follow_fallback, spec_of, user_args_of

logger = logging.getLogger(__name__)


def downloaded(vllm_config: Any, will_load: bool = True) -> Spec:
    """Downloads and audits the model and its draft. Returns the Spec with their local folders."""
    spec = spec_of(vllm_config)
    where = vllm_config.load_config.download_dir, vllm_config.model_config.hf_token
    speculation = spec.speculation
    if speculation and speculation.draft:
        speculation = replace(speculation, draft=download(speculation.draft, *where))
    spec = replace(spec, model=download(spec.model, *where), speculation=speculation)
    audit(spec, will_load)
    return spec


class TimedLoader(BuildLoader):
    """A loader whose devices have a time limit on each call, even during the check at start."""

    def __init__(self, spec: Spec) -> None:
        chosen = load_options.read(spec.stage)
        if spec.cpu and not environment.STEP_TIMEOUT.get():  # A healthy CPU step can be very slow.
            chosen = replace(chosen, step_timeout=math.inf)
        super().__init__(chosen)

    def load(self, spec: Spec, builds: dict[Part, Build]) -> Device:
        device, seconds = super().load(spec, builds), self._load_options.step_timeout
        if self._load_options.python or seconds == math.inf:  # A child has a limit of its own.
            return device
        return WatchedDevice(device, seconds)


class RunnerBase:
    stepper: Stepper
    profiler: Profiler | None = None
    stepper_class = Stepper

    def __init__(self, vllm_config: Any) -> None:
        self.vllm_config = vllm_config
        self.model_config = vllm_config.model_config
        self.spec = spec_of(vllm_config)
        self.load_seconds = 0.0
        self.local_rank = 0  # Which of its replica's workers on this host it is.

    def load_model(self) -> None:
        started, name = time.monotonic(), self.spec.model.path
        exit_with_parent.die_with_server()
        chip.take_cores(self.vllm_config, self.spec, self.local_rank)
        self._load(replace(downloaded(self.vllm_config), stage=self.spec.stage))
        self.load_seconds = time.monotonic() - started
        # A pipeline's earlier stages have no stepper.
        can = self.stepper.device.capabilities if hasattr(self, "stepper") else None
        steps, sources = self.start.fallbacks, self._loader.store.sources
        choices = summary.describe(self.vllm_config, self.spec, can, steps, sources)
        logger.info(
            "Loaded %s on %s%s in %.0f s, with a %s cache.\n%s",
            name, self.spec.framework, " in CPU mode" * self.spec.cpu, self.load_seconds,
            "paged" if self.spec.paging else "slot", choices,
        )  # fmt: skip

    def _new_loader(self) -> BuildLoader:
        return TimedLoader(self.spec)

    def _load(self, first: Spec) -> None:
        self._loader = self._new_loader()
        if not first.task.generates:
            self.pooler = Pooler(first.model, self.model_config)
        startup = Startup(self._loader, first, user_args_of(self.vllm_config))
        self.start = startup.report
        device = startup.open()
        self.spec = spec = startup.spec
        self._parts = startup.builds
        if spec != first:
            follow_fallback(self.vllm_config, spec)
        replica = versions.replica_index(self.vllm_config.parallel_config)
        self.stepper = self.stepper_class(device, spec, self.model_config.seed, replica)
        if spec.takes_media:
            self.stepper.encoder.use_on_host(partial(host_tower, spec))
        self.stepper.drafter.policy = draft_times.policy_for(spec)
        stats = self.stepper.timed_device.stats
        stats.builds, stats.max_sequences = dict(self._loader.store.sources), spec.slots
        stats.fallbacks = metrics.fallbacks_of(self.start, spec)
        for path in spec.preloaded_adapters.values():
            self.stepper.load_adapter(snapshot(path))

    def probe_forward(self) -> str | None:
        return health.probe(self.stepper, self.spec.task.generates)

    def sleep(self) -> None:
        sleep.sleep(self.stepper, self._reopen)

    def wake_up(self) -> None:
        sleep.wake(self.stepper)

    def _reopen(self) -> Device:
        """Loads the builds that passed the check at start, even if the cache has newer ones."""
        self._loader.restart()
        return self._loader.load(self.spec, self._parts)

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

    def get_model(self) -> Any:
        raise NotImplementedError("On Neuron the model is a set of compiled graphs, not a module.")

    def adapter_of(self, request: Any) -> Adapter | None:
        """Returns a LoRARequest's adapter and registers it, as offline use skips ``add_lora``."""
        if request is None:
            return None
        adapter = snapshot_of(request)
        self.stepper.adapters.register(request.lora_int_id, adapter)
        return adapter

    def add_lora(self, lora_request: Any) -> bool:
        self._require_lora()
        path = adapter_folder(lora_request.lora_name, lora_request.lora_path, self.spec)
        adapter = snapshot(path)
        self._preload(adapter)
        return self.stepper.adapters.register(lora_request.lora_int_id, adapter)

    def remove_lora(self, lora_id: int) -> bool:
        self._require_lora()
        return self.stepper.remove_adapter(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        self._require_lora()
        self._preload(self.stepper.adapters.pin(lora_id))
        return True

    def list_loras(self) -> set[int]:
        self._require_lora()
        return self.stepper.adapters.ids()

    def close(self) -> None:
        if stepper := vars(self).pop("stepper", None):
            stepper.close()
            self._loader.close()

    def _preload(self, adapter: Adapter) -> None:
        """A sleeping device is left alone, since an adapter is also loaded at its first use."""
        if not sleep.is_asleep(self.stepper):
            self.stepper.load_adapter(adapter)

    def _require_lora(self) -> None:
        if not frameworks.describe(self.spec).takes_adapters:
            name = self.spec.framework
            raise NotImplementedError(f"{name} has no LoRA. Use NxDI or torch-neuronx.")
        if self.spec.lora is None:
            raise ValueError("LoRA is not enabled. Start with --enable-lora.")
