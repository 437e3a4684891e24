"""From a Spec to a Device, compiling only what no cache has."""

from __future__ import annotations

import functools
import logging
import os
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_neuron.builds import artifacts, compiling, key, weights
from vllm_neuron.builds.shared import SharedCache
from vllm_neuron.builds.store import Store, default_root, locked
from vllm_neuron.device.interface import Device, Host, UnsupportedError
from vllm_neuron.device.spec import NXDI, Spec
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.local import LocalHost
from vllm_neuron.link.remote import RemoteHost

logger = logging.getLogger(__name__)

_QUANTIZED_PATH = "quantized_checkpoints_path"


@dataclass(frozen=True)
class Places:
    """Where builds are kept and run. None of this shapes them."""

    cache: Path = field(default_factory=default_root)
    shared: str | None = None
    artifacts: Path | None = None
    python: str | None = None
    patience: float = 300
    may_compile: bool = True


class Opener:
    """Close it after its Device, which restarts from the builds that this holds."""

    def __init__(self, places: Places) -> None:
        self.store = Store(places.cache, SharedCache(places.shared) if places.shared else None)
        self._places = places
        self._host: Host = LocalHost()
        self._weights = functools.partial(weights.digest, places.cache / "checksums")
        if places.python:
            logger.info("The framework runs under %s: %s.", places.python, installed.current())
            self._host = RemoteHost(places.python, places.patience)

    def open(self, spec: Spec) -> Device:
        try:
            return self._host.load(spec, self.build(spec))
        except BaseException:
            self.close()
            raise

    def build(self, spec: Spec) -> list[Spec]:
        """The Spec's parts, ready to load."""
        if spec.cpu:
            return spec.parts()
        compiling.warn_of_host_memory(spec)
        parts = zip(map(self._with_weights, spec.parts()), artifacts.PARTS, strict=False)
        return [replace(part, build=str(self._graphs(part, name))) for part, name in parts]

    def close(self) -> None:
        self._host.close()
        self.store.close()

    def _graphs(self, spec: Spec, subfolder: str) -> Path:
        named = self._places.artifacts
        if named and spec.adopted:
            return named
        wanted = key.of_graphs(spec, self._weights)

        def make(folder: Path) -> None:
            if not self._places.may_compile:
                raise UnsupportedError(
                    "No cache has this build (the line above says why), and "
                    "VLLM_NEURON_DISABLE_WARMUP_COMPILE is set. Run `vllm-neuron compile` first."
                )
            compiling.compile_graphs(self._host, spec, folder, self._work() / wanted.digest)

        cached = functools.partial(self.store.obtain, wanted, make)
        return artifacts.obtain(named / subfolder, wanted, cached) if named else cached()

    def _work(self) -> Path:
        if chosen := os.environ.get("BASE_COMPILE_WORK_DIR"):
            return Path(chosen).absolute()
        return self.store.root / "logs" if self.store.is_writable() else Path(tempfile.mkdtemp())

    def _with_weights(self, spec: Spec) -> Spec:
        """NxDI reads 8-bit weights from a checkpoint of their own."""
        if spec.framework != NXDI or not spec.overrides.get("quantized"):
            return spec
        named = spec.overrides.get(_QUANTIZED_PATH)
        if named and _has_content(Path(named)):
            return spec
        wanted = key.of_quantized_weights(spec, self._weights)
        folder = self.store.obtain(wanted, lambda empty: self._host.quantize(spec, str(empty)))
        if named:
            self._export(folder, Path(named))
        return replace(spec, overrides=spec.overrides | {_QUANTIZED_PATH: str(folder)})

    def _export(self, folder: Path, named: Path) -> None:
        """AWS's backends write them where the override says, and scripts count on that."""
        with locked(folder):
            if not _has_content(named):
                named.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=named.parent) as beside:
                    shutil.copytree(folder, Path(beside, "weights")).replace(named)


def _has_content(path: Path) -> bool:
    return path.is_file() or any(path.glob("*"))
