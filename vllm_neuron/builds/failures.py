"""Remembers which builds failed, so that the next start goes straight to the one that worked.

A failure is kept as a small entry of the compile cache, beside the builds, and so reaches the
shared cache as they do.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_neuron.builds.key import Key
from vllm_neuron.builds.manifest import Manifest
from vllm_neuron.builds.store import Store

KIND = "failure"
_FILE = "failure.json"
# In the folder that NEURON_COMPILED_ARTIFACTS names, which travels without any cache.
_STEPS_FILE = "vllm-neuron-fallbacks.json"


@dataclass(frozen=True)
class Failure:
    stage: str  # "compile", or "check" for a build that compiled and then proved wrong.
    cause: str  # A whole sentence.
    code: str | None = None  # The compiler's error code, if we know what it means.


@dataclass(frozen=True)
class Fallback:
    """One step from a build that failed to a plainer one."""

    step: str
    gave_up: str
    cause: str

    def __str__(self) -> str:
        return f"{self.gave_up} {self.cause}"


def key_of(parts: list[Key]) -> Key:
    """The key of the failure of the builds with these keys."""
    return Key(KIND, parts[0].model, parts[0].fields | {"builds": [each.digest for each in parts]})


def remember(
    store: Store, key: Key, failure: Failure, steps: list[Fallback], builds: list[str]
) -> None:
    """``steps`` led from the first choice to ``builds``, which are the ids of those that worked."""
    record = {"failure": asdict(failure), "steps": list(map(asdict, steps)), "led_to": builds}
    store.keep(key, lambda folder: (folder / _FILE).write_text(json.dumps(record, indent=1)))


def recall(store: Store, key: Key) -> Failure | None:
    if not (folder := store.find(key)):
        return None
    return Failure(**json.loads((folder / _FILE).read_bytes())["failure"])


def steps_behind(store: Store, build: str) -> list[Fallback]:
    """The steps that led to the build with this id, or that followed the failure with it."""
    found: list[list[dict[str, str]]] = []
    for folder, entry in store.entries().items():
        if isinstance(entry, Manifest) and entry.kind == KIND:
            try:
                record = json.loads((folder / _FILE).read_bytes())
            except (OSError, ValueError):
                continue  # `cache prune` removes it.
            if build in (folder.name, *record["led_to"]):
                found.append(record["steps"])
    return [Fallback(**each) for each in max(found, key=len, default=[])]


def write_steps(folder: Path, steps: list[Fallback]) -> None:
    (folder / _STEPS_FILE).write_text(json.dumps(list(map(asdict, steps)), indent=1))


def read_steps(folder: Path) -> list[Fallback]:
    file = folder / _STEPS_FILE
    return [Fallback(**each) for each in json.loads(file.read_bytes())] if file.is_file() else []
