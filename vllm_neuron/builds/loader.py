"""Turns a Spec into a loaded Device, and compiles only what no cache has."""

from __future__ import annotations

import functools
import logging
import os
import shutil
import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_neuron import frameworks
from vllm_neuron.builds import artifacts, compiling, failures, key, weights
from vllm_neuron.builds.shared import SharedCache
from vllm_neuron.builds.store import Store, default_root, locked
from vllm_neuron.device.interface import Device, DeviceFactory
from vllm_neuron.device.spec import Build, GraphSpec, Part, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.local import LocalFactory
from vllm_neuron.ipc.remote import RemoteFactory

logger = logging.getLogger(__name__)

UPGRADE = (
    "To add a current build to that folder, run `vllm-neuron compile --newest` with the same "
    "model, flags and variables."
)


@dataclass(frozen=True)
class LoadOptions:
    """Where builds are stored and where they run. None of this is part of a build's key."""

    cache: Path = field(default_factory=default_root)
    shared: str | None = None  # The URL of the shared cache.
    artifacts: Path | None = None  # The folder that NEURON_COMPILED_ARTIFACTS names.
    python: str | None = None  # The child's interpreter. If None, the framework runs in-process.
    step_timeout: float = 300  # How many seconds to wait for the child to answer a step.
    may_compile: bool = True
    wants_newest: bool = False  # Whether to add a current build beside an outdated one.


class BuildLoader:
    """Finds or compiles a Spec's builds, and loads them as a Device.

    It protects those builds from pruning until it is closed. Close it after the Device, which needs
    them in order to restart.
    """

    def __init__(self, options: LoadOptions) -> None:
        self.store = Store(options.cache, SharedCache(options.shared) if options.shared else None)
        # The folder that NEURON_COMPILED_ARTIFACTS names, if all that it has is an outdated build.
        self.outdated: Path | None = None
        named = options.artifacts and artifacts.newest(options.artifacts)
        if named and artifacts.holds_outdated(named):
            if options.wants_newest:
                named = artifacts.successor(named)
            else:
                self.outdated, named = named, None
        self._load_options = replace(options, artifacts=named)
        self._weights = functools.partial(weights.digest, options.cache / "checksums")
        if options.python:
            logger.info("The framework runs under %s: %s.", options.python, installed.current())
        self._factory = self._new_factory()

    def open(self, spec: Spec) -> Device:
        """Builds and loads the Spec, without fallbacks and without the check at start."""
        try:
            return self.load(spec, self.build(spec))
        except BaseException:
            self.close()
            raise

    def build(self, spec: Spec) -> dict[Part, Build]:
        return self.export(self.prepare(spec), [])

    def prepare(self, spec: Spec) -> dict[Part, Build]:
        """Returns the Spec's parts, each with a build that was found in a cache or compiled.

        No build is copied to NEURON_COMPILED_ARTIFACTS yet; ``export`` does that.
        """
        prepared = {name: Build(part) for name, part in spec.parts().items()}
        if spec.cpu:
            return prepared
        compiling.warn_of_host_memory(spec, will_trace=not self.has(spec))
        if self.outdated:
            logger.warning(
                "NEURON_COMPILED_ARTIFACTS (%s) holds an outdated build, which gives only its "
                "sizes. The graphs come from the compile cache, or are compiled into it. %s",
                self.outdated, UPGRADE,
            )  # fmt: skip
        for name, part in spec.compiled_parts().items():
            try:
                prepared[name] = self._with_graphs(self._with_weights(part), name.value)
            except compiling.CompileError as error:
                error.part = name.name
                raise
        return prepared

    def export(
        self, builds: dict[Part, Build], steps: list[failures.Fallback]
    ) -> dict[Part, Build]:
        """Copies the builds to NEURON_COMPILED_ARTIFACTS, if that is set and lacks them."""
        if not (named := self._load_options.artifacts) or builds[Part.TARGET].part.adopted:
            return builds
        exported = dict(builds)
        for name, (part, built) in builds.items():
            if not built:
                continue
            if not artifacts.is_ours(folder := named / name.value):
                artifacts.fill(folder, Path(built), steps if name is Part.TARGET else [])
                artifacts.require_match(folder, key.of_graphs(part, self._weights))
            exported[name] = Build(part, str(folder))
        return exported

    def load(self, spec: Spec, builds: dict[Part, Build]) -> Device:
        return self._factory.load(spec, builds)

    def has(self, spec: Spec) -> bool:
        """Whether the Spec's graphs exist already, in a cache or in the user's folder."""
        if spec.cpu:
            return False
        if self.artifacts_build(spec):
            return True
        return all(map(self.store.has, self._keys(spec)))

    def can_provide(self, spec: Spec) -> bool:
        """Whether this Spec's builds could be found or compiled, in place of the current ones."""
        return not self.artifacts_build(spec) and (self._load_options.may_compile or self.has(spec))

    def artifacts_build(self, spec: Spec) -> Path | None:
        """Returns the folder that NEURON_COMPILED_ARTIFACTS names, if it holds a build."""
        named = self._load_options.artifacts
        return named if named and (spec.adopted or artifacts.is_ours(named)) else None

    def failure_key(self, spec: Spec) -> key.Key:
        """Returns the key under which a failure of this Spec's builds is remembered."""
        return failures.key_of(self._keys(spec))

    def one_at_a_time(self, spec: Spec) -> AbstractContextManager[None]:
        """Returns a lock that makes processes which start with this Spec take turns.

        Nothing is locked if the Spec is built already, or if the cache is read-only.
        """
        if self.has(spec) or not self.store.is_writable():
            return nullcontext()
        return locked(self.store.root / "builds" / f"{self.failure_key(spec).digest}-start")

    def restart(self) -> None:
        """Ends the child, if there is one, so that the next attempt starts in a clean process."""
        self._factory.close()
        self._factory = self._new_factory()

    def close(self) -> None:
        self._factory.close()
        self.store.close()

    def _keys(self, spec: Spec) -> list[key.Key]:
        return [key.of_graphs(part, self._weights) for part in spec.compiled_parts().values()]

    def _new_factory(self) -> DeviceFactory:
        python = self._load_options.python
        return RemoteFactory(python, self._load_options.step_timeout) if python else LocalFactory()

    def _with_graphs(self, part: GraphSpec, subfolder: str) -> Build:
        """Returns the part with its build, from the user's folder, a cache or a new compile."""
        if named := self._load_options.artifacts:
            if part.adopted:
                return Build(part, str(named))
            if artifacts.is_ours(named / subfolder):
                artifacts.require_match(named / subfolder, key.of_graphs(part, self._weights))
                return Build(part, str(named / subfolder))
            artifacts.require_writable(named / subfolder)
        build_key = key.of_graphs(part, self._weights)

        def make(folder: Path) -> None:
            if not self._load_options.may_compile:
                raise self._may_not_compile()
            compiling.compile_graphs(self._factory, part, folder, self._work() / build_key.digest)

        return Build(part, str(self.store.obtain(build_key, make)))

    def _may_not_compile(self) -> UnsupportedError:
        forbidden = "VLLM_NEURON_DISABLE_WARMUP_COMPILE is set"
        if self.outdated:
            return UnsupportedError(
                f"NEURON_COMPILED_ARTIFACTS ({self.outdated}) holds only an outdated build, no "
                f"cache has a current one, and {forbidden}. {UPGRADE}"
            )
        return UnsupportedError(
            f"No cache has this build (the line above says why), and {forbidden}. "
            "Run `vllm-neuron compile` first."
        )

    def _work(self) -> Path:
        """Returns the folder for the compiler's logs and temporary files."""
        if chosen := os.environ.get("BASE_COMPILE_WORK_DIR"):
            return Path(chosen).absolute()
        return self.store.root / "logs" if self.store.is_writable() else Path(tempfile.mkdtemp())

    def _with_weights(self, spec: GraphSpec) -> GraphSpec:
        """Adds the path of an 8-bit checkpoint to the overrides, if the library needs one."""
        quantized = frameworks.get(spec.framework).describe(spec).quantized_checkpoint
        if not quantized:
            return spec
        named = spec.overrides.get(quantized.override)
        if named and _has_content(Path(named)):
            return spec
        weights_key = key.of_quantized_weights(spec, self._weights)
        folder = self.store.obtain(weights_key, lambda to: self._factory.quantize(spec, str(to)))
        if named and not spec.model.is_random:  # A later start would take them for the real ones.
            self._export(folder, Path(named))
        return replace(spec, overrides=spec.overrides | {quantized.override: str(folder)})

    def _export(self, folder: Path, named: Path) -> None:
        """Copies an 8-bit checkpoint to the path that the user's override names.

        AWS's backends write it there, and users' scripts rely on that.
        """
        with locked(folder):
            if not _has_content(named):
                named.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=named.parent) as beside:
                    shutil.copytree(folder, Path(beside, "weights")).replace(named)


def _has_content(path: Path) -> bool:
    return path.is_file() or any(path.glob("*"))
