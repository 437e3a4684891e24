"""Finds out which frameworks a Python interpreter has, without importing their libraries."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import platform
import re
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.registry import FRAMEWORKS
from vllm_neuron.machine import interpreter

SEPARATE_ENVIRONMENT_HINT = (
    "Give the SDK an environment of its own with install.sh, or name one in VLLM_NEURON_PYTHON."
)

_LITE = "libtorch-neuronx-lite"
_OTHERS = "torch", "transformers", "torch-neuronx", "torch-xla", "neuronx-cc", "libneuronxla", "nki"
_HANDSHAKE_SECONDS = 120


@dataclass(frozen=True)
class InstalledPackages:
    """The frameworks and the package versions that one interpreter has."""

    python: str
    frameworks: list[str]
    versions: dict[str, str]  # The version of each relevant distribution that is installed.
    # The version of the transformers in interpreter.NEWER_TRANSFORMERS, if that is installed.
    newer_transformers: str | None = None
    model_types: list[str] = field(default_factory=list)  # Those that transformers 4 knows.
    # Those whose attention cannot be replaced there, and so cannot be split by heads.
    own_attention_types: list[str] = field(default_factory=list)

    @property
    def usable_frameworks(self) -> list[str]:
        has_4 = self.versions.get("transformers", "4.").startswith("4.")
        return [n for n in self.frameworks if has_4 or not FRAMEWORKS[n].needs_transformers_4]

    def release(self, distribution: str) -> tuple[int, int] | None:
        """Returns a distribution's major and minor version, or None if it is not installed."""
        found = re.match(r"(\d+)\.(\d+)", self.versions.get(distribution, ""))
        return (int(found[1]), int(found[2])) if found else None

    def newer_stack(self) -> str | None:
        """Says so if this environment has AWS's successor to the stack that the frameworks need."""
        # After 2.9, torch-neuronx is another backend under the same name, with no tracer.
        if (self.release("torch-neuronx") or (0, 0)) >= (2, 10):
            name = "torch-neuronx"
        elif not self.frameworks and (self.release(_LITE) or (0, 0)) >= (2, 0):
            name = _LITE
        else:
            return None
        return (
            f"{name} {self.versions[name]} is part of AWS's stack for Trn2 and Trn3, which this "
            "backend does not run on"
        )

    def conflict(self) -> str | None:
        """Says why the installed packages cannot work together, or returns None if they can."""
        # torch-neuronx is built for one release of torch, and its version starts with that release.
        built_for, torch = self.versions.get("torch-neuronx", ""), self.versions.get("torch")
        differs = self.release("torch") != self.release("torch-neuronx")
        if torch and built_for.count(".") > 2 and differs:
            other = f"another torch than the installed {torch}"
            return f"torch-neuronx {built_for} was built for {other}"
        if self.frameworks and not self.usable_frameworks:
            found = self.versions["transformers"]
            return f"AWS's libraries need transformers 4, and {found} is installed"
        return None

    def __str__(self) -> str:
        listed = ", ".join(map(" ".join, {"Python": self.python, **self.versions}.items()))
        newer = self.newer_transformers
        return listed + (f", and transformers {newer} for the models that need it" if newer else "")


def current() -> InstalledPackages:
    """Surveys the interpreter that runs the framework: the SDK's own, or else this one."""
    python = interpreter.chosen()
    return _handshake(python) if python else here()


def here() -> InstalledPackages:
    """Surveys the interpreter of this process."""
    versions = {name: version(name) for name in (*_OTHERS, _LITE)}
    libraries = [entry.distribution for entry in FRAMEWORKS.values()]
    versions |= {name: version(name) or _source_version(name) for name in libraries}
    return InstalledPackages(
        platform.python_version(),
        [name for name in FRAMEWORKS if is_installed(name)],
        {name: found for name, found in versions.items() if found},
    )


def is_installed(framework: str) -> bool:
    package, _, marker_file = FRAMEWORKS[framework].marker_file.partition("/")
    folder = _package_folder(package)
    return folder is not None and (folder / marker_file).is_file()


def version(distribution: str) -> str | None:
    return _version(distribution, *sys.path)


@functools.cache
def _version(distribution: str, *_path: str) -> str | None:
    """Sizing asks hundreds of times, and each search reads the metadata again."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package_folder(package: str) -> Path | None:
    found = importlib.util.find_spec(package)
    # An import hook answered without naming a folder, so search sys.path itself.
    if found and not found.submodule_search_locations:
        found = importlib.machinery.PathFinder.find_spec(package)
    locations = found.submodule_search_locations if found else None
    return Path(next(iter(locations))) if locations else None


def _source_version(distribution: str) -> str | None:
    """Reads a library's version from its source, since a checkout has no package metadata."""
    folder = _package_folder(distribution.replace("-", "_"))
    for file in folder.glob("*version.py") if folder else ():
        if found := re.search(r"__version__\W+([\w.+]+)", file.read_text()):
            return found[1]
    return None


@functools.cache
def _handshake(python: str) -> InstalledPackages:
    """Runs this module under another interpreter, and reads the findings that it prints."""
    try:
        done = subprocess.run(
            interpreter.command(python, __name__),
            env=interpreter.environment(python),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_HANDSHAKE_SECONDS,
        )
        lines = [line for line in done.stdout.splitlines() if line.startswith('{"python"')]
        if lines:
            return InstalledPackages(**json.loads(lines[-1]))
        cause = done.stderr.strip().rpartition("\n")[2] or "it gave no answer"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise UnsupportedError(
        f"{python} cannot run a Neuron framework: {cause}. "
        f"Set {interpreter.VARIABLE} to the python of the environment that has the Neuron SDK."
    )


def _model_types() -> list[str]:
    """Reads the table of transformers 4 from its source, since importing it takes seconds."""
    folder = _package_folder("transformers")
    files = folder.glob("models/auto/configuration_auto.py") if folder else ()
    pattern = r'\(\s*"([\w.-]+)",\s*"\w+Config"'
    return [name for file in files for name in re.findall(pattern, file.read_text())]


def _own_attention_types() -> list[str]:
    folder = _package_folder("transformers")
    files = folder.glob("models/*/modeling_*.py") if folder else ()
    return [
        file.parent.name
        for file in files
        if file.stem == f"modeling_{file.parent.name}"
        and b"ALL_ATTENTION_FUNCTIONS" not in file.read_bytes()
    ]


def main() -> None:
    folder = Path(sys.prefix, interpreter.NEWER_TRANSFORMERS)
    newer = importlib.metadata.distributions(name="transformers", path=[str(folder)])
    extra = next((each.version for each in newer), None)
    types = {"model_types": _model_types(), "own_attention_types": _own_attention_types()}
    print(json.dumps(asdict(here()) | types | {"newer_transformers": extra}))
