"""Builds and loads a Spec and runs the check at start, with a fallback where a build fails."""

from __future__ import annotations

import gc
import logging
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.builds import artifacts, failures, load_failures
from vllm_neuron.builds.compiling import CompileError
from vllm_neuron.builds.failures import Failure, Fallback
from vllm_neuron.builds.key import Key
from vllm_neuron.builds.loader import BuildLoader
from vllm_neuron.checks import encoder, startup
from vllm_neuron.checks.probe import CheckReport
from vllm_neuron.device.interface import Capabilities, Device
from vllm_neuron.device.spec import HOST_SAMPLING, HOST_TOWER, PLAIN_GRAPHS, Build, Part, Spec
from vllm_neuron.errors import DeviceLostError, GraphError, StartError, UnsupportedError
from vllm_neuron.settings import environment, paging
from vllm_neuron.settings.fallbacks import COSTS, FallbackChain, NoFallbackError, usual_steps

logger = logging.getLogger(__name__)

_LAST_RESORT = (
    "An older SDK may compile it: 2.25 is the oldest that this backend is tested with. "
    "`vllm-neuron verify` writes all that a bug report needs."
)
_FP8_CACHE = (
    "The 8-bit cache is the likeliest cause, since a model's keys and values may not fit its "
    "range. Remove --kv-cache-dtype, or the override that asks for that cache."
)


def host_tower(spec: Spec) -> Device:
    """Loads the model's tower in this process, to run on the CPU."""
    return frameworks.get(spec.framework).load(spec.tower_on_host, None)


class _CheckError(GraphError):
    """The check at start found a fault, and knows more of it than a GraphError says."""

    def __init__(self, fault: str, advice: str = "", **blamed: str) -> None:
        """``blamed`` is the ``part`` or the ``graph`` of the Failure."""
        super().__init__(fault)
        cause = f"The check at start failed: {fault}. {advice}".rstrip()
        self.failure = Failure("check", cause, **blamed)


@dataclass
class StartReport:
    """What happened during a start. `vllm-neuron verify` includes it in its report."""

    fallbacks: list[Fallback] = field(default_factory=list)
    builds: list[str] = field(default_factory=list)  # The folder of each part's build.
    check: CheckReport | None = None
    # The device's capabilities as it was loaded, before a wrong sampler was switched off.
    built_capabilities: Capabilities | None = None


class Startup:
    """Goes down the fallback chain until a Spec works.

    ``spec`` is the Spec that is being tried, so after a successful start it is the one that works.
    """

    def __init__(self, loader: BuildLoader, spec: Spec, user_args: Mapping[str, Any]) -> None:
        self.spec = spec
        self.report = StartReport()
        self.builds: dict[Part, Build] = {}  # Those that ``open`` has loaded.
        self._loader = loader
        self._chain = FallbackChain(spec, user_args)
        self._may_fall_back = environment.FALLBACKS.get() is not False
        # A failure is remembered only once a later build has got past the same stage, since the
        # fault may otherwise lie with the machine or the weights.
        self._unconfirmed: list[tuple[Key, Failure]] = []
        self._switched_off: Fallback | None = None  # The step that turned a wrong sampler off.

    def compile(self) -> None:
        """Makes the builds without loading them, so it needs no device."""
        self._export(self._build())

    def open(self) -> Device:
        """Returns a loaded Device that has passed the check at start, unless that is off."""
        try:
            while True:
                builds = self._build()
                try:
                    device = self._load_and_check(builds)
                except RuntimeError as error:
                    if not (failure := self._failure_of(error)):
                        raise
                else:
                    break
                # The error is gone by now, and with it the last hold on a model that half loaded.
                gc.collect()
                self._loader.restart()
                self._fall_back(failure)
            self.builds = builds
            self._remember("load", builds)
            self._remember("check", builds)
            self._export(builds)
            return device
        except BaseException:
            self._loader.close()
            raise

    def _failure_of(self, error: RuntimeError) -> Failure | None:
        """Returns what an error in loading or checking says of the build, if anything."""
        if isinstance(error, StartError | DeviceLostError):  # They may quote another's failure.
            return None
        if failure := load_failures.failure_of(error, self.spec):
            return failure
        if not isinstance(error, GraphError):
            return None
        return (error if isinstance(error, _CheckError) else _CheckError(str(error))).failure

    def _build(self) -> dict[Part, Build]:
        """Returns each part's build, and falls back for as long as compiles fail."""
        if self.spec.cpu:
            return self._loader.prepare(self.spec)
        if folder := self._loader.artifacts_build(self.spec):
            self._repeat_steps_of(folder)
            return self._loader.prepare(self.spec)
        # Replicas take turns here, so that only the first of them meets a failure.
        with self._loader.one_at_a_time(self.spec):
            while True:
                self._skip_known_failures()
                try:
                    builds = self._loader.prepare(self.spec)
                except CompileError as error:
                    self._loader.restart()
                    blame = error.code, error.part, error.graph
                    self._fall_back(Failure("compile", str(error), *blame))
                    continue
                except UnsupportedError as error:
                    if not self.report.fallbacks:
                        raise
                    raise self._giving_up(str(error)) from error
                self._remember("compile", builds)
                return builds

    def _repeat_steps_of(self, folder: Path) -> None:
        """Takes the steps that led to the folder's build, and keeps one that needs no build."""
        steps = failures.read_steps(folder)
        built = {} if self.spec.adopted else artifacts.read(folder).fields
        self.spec = self._chain.repeat(self.spec, steps, built)
        for step in steps:
            logger.warning("The build in %s is a fallback. %s", folder, step)
        kept = [step for step in self.report.fallbacks if step.step == HOST_TOWER]
        self.report.fallbacks = steps + kept

    def _skip_known_failures(self) -> None:
        """Takes the fallbacks that the compile cache remembers, without trying those builds."""
        while self._may_fall_back:
            key = self._loader.failure_key(self.spec)
            failure = failures.recall(self._loader.store, key)
            if not failure:
                return
            try:
                plainer, step = self._chain.step_down(self.spec, failure)
            except NoFallbackError:
                return  # The user's settings ask for this very build, so it gets another try.
            if failure.stage == "compile" and self._loader.has(self.spec):
                return  # It has compiled since.
            self.spec = plainer
            self.report.fallbacks.append(step)
            logger.warning("Falling back, as cache entry %s remembers. %s", key.digest, step)

    def _fall_back(self, failure: Failure) -> None:
        """Moves ``spec`` one step down the fallback chain, or raises StartError."""
        if failure.known and failure.known.is_machine_fault:
            raise self._giving_up(failure.cause)
        if not self._may_fall_back:
            raise self._giving_up(failure.cause, "VLLM_NEURON_FALLBACKS=0 rules out other builds.")
        needs_build = failure.part != Part.TOWER.name
        if needs_build and (folder := self._loader.artifacts_build(self.spec)):
            remedy = f"NEURON_COMPILED_ARTIFACTS ({folder}) rules out others. Name an empty folder."
            raise self._giving_up(failure.cause, remedy)
        try:
            plainer, step = self._chain.step_down(self.spec, failure)
        except NoFallbackError as obstacles:
            has_remedy = failure.stage == "load" or _FP8_CACHE in failure.cause
            advice = "" if self.spec.cpu or has_remedy else _LAST_RESORT
            raise self._giving_up(failure.cause, str(obstacles), advice) from None
        self._unconfirmed.append((self._loader.failure_key(self.spec), failure))
        self.spec = plainer
        self.report.fallbacks.append(step)
        logger.warning("Falling back to a plainer build. %s", step)

    def _load_and_check(self, builds: dict[Part, Build]) -> Device:
        device = self._loader.load(self.spec, builds)
        self.report.built_capabilities = device.capabilities
        # A pipeline is checked as a whole, by its last stage.
        if environment.START_CHECK.get() is False or not self.spec.is_last_stage:
            return device
        self.report.check = check = startup.check(device, self.spec)
        needs_build = not device.capabilities.returns_logits or self._may_replace_sampler()
        if check.logits_fault or (check.sampler_fault and needs_build):
            # Closing waits for the failed call, which may raise again.
            with suppress(RuntimeError):
                device.close()
            if check.logits_fault:
                advice = _FP8_CACHE * device.capabilities.has_8_bit_cache
                raise _CheckError(check.logits_fault, advice)
            raise _CheckError(f"its sampler is wrong: {check.sampler_fault}", graph="sampler")
        if Part.TOWER in self.spec.compiled_parts():
            self._check_tower(device, check)
        if fault := check.clearing_fault:
            device.capabilities = replace(device.capabilities, clears_blocks=False)
            logger.warning("A NaN will empty the whole prefix cache, because %s.", fault)
        if fault := check.mask_fault:
            device.capabilities = replace(device.capabilities, applies_masks=False)
            logger.warning(
                "The graph that applies masks is wrong: %s. Requests with a grammar or other "
                "limits on their tokens are sampled on the host, which is slower.", fault,
            )  # fmt: skip
        if check.sampler_fault:
            self._sample_on_host(device, f"The device's sampler is wrong: {check.sampler_fault}.")
        logger.info("The loaded model passed the check at start in %.1f s.", check.seconds)
        return device

    def _check_tower(self, device: Device, report: CheckReport) -> None:
        with closing(host_tower(self.spec)) as reference:
            encoder.check(device, reference, self.spec, report)
        if report.tower_fault:
            with suppress(RuntimeError):
                device.close()
            raise _CheckError(report.tower_fault, part=Part.TOWER.name)

    def _may_replace_sampler(self) -> bool:
        """Whether these builds have our exact sampler, and plain graphs could take their place.

        Plain graphs copy a divided cache, which costs more than sampling on the host does.
        """
        plain = self.spec.after(PLAIN_GRAPHS)
        has_sampler = PLAIN_GRAPHS in usual_steps(self.spec) and not paging.is_divided(self.spec)
        return has_sampler and self._may_fall_back and self._loader.can_provide(plain)

    def _sample_on_host(self, device: Device, cause: str) -> None:
        """Switches the device's sampler off.

        These graphs return logits as well as tokens, so the host can sample without another build.
        """
        try:
            self._chain.require_host_sampling_allowed(self.spec)
        except UnsupportedError as obstacle:
            device.close()
            raise self._giving_up(cause, str(obstacle)) from None
        device.capabilities = replace(
            device.capabilities.without_feedback(),
            max_top_k=0,
            has_exact_sampler=False,
            has_fused_speculation=False,
        )
        self._switched_off = step = Fallback(HOST_SAMPLING, COSTS[HOST_SAMPLING], cause)
        self.report.fallbacks.append(step)
        logger.warning("%s", step)

    def _remember(self, stage: str, builds: dict[Part, Build]) -> None:
        """Stores the earlier failures at ``stage``, now that ``builds`` have got past it."""
        if stage == "check" and self.spec.model.is_random:
            return  # Real weights share the key, and random ones say too little about them.
        ids = [Path(each.folder).name for each in builds.values() if each.folder]
        store = self._loader.store
        for key, failure in self._unconfirmed:
            if failure.stage == stage:
                # If nothing has compiled here, an unknown error may be this machine's alone.
                share = bool(stage == "check" or failure.code or store.sources.get("compiled"))
                failures.remember(store, key, failure, self._steps_built(), ids, share)

    def _export(self, builds: dict[Part, Build]) -> None:
        exported = self._loader.export(builds, self._steps_built())
        self.report.builds = [each.folder for each in exported.values() if each.folder]

    def _steps_built(self) -> list[Fallback]:
        """Returns the fallbacks that changed the build.

        Switching a wrong sampler off is not one of them, because the same build is still used.
        """
        return [step for step in self.report.fallbacks if step is not self._switched_off]

    def _giving_up(self, *sentences: str) -> StartError:
        tried = " ".join(f"{step.cause} So: {step.gave_up}" for step in self.report.fallbacks)
        earlier = f"\nBefore that: {tried}" if tried else ""
        return StartError(" ".join(filter(None, sentences)) + earlier)
