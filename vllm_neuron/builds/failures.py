"""Remembers which builds failed, so that the next start goes straight to the one that worked.

A failure is stored as a small entry of the compile cache, beside the builds, and so it is copied to
the shared cache as they are.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_neuron.builds.key import Key
from vllm_neuron.builds.known_errors import KNOWN_ERRORS, LOAD_ERRORS, KnownError
from vllm_neuron.builds.manifest import Manifest
from vllm_neuron.builds.store import Store

KIND = "failure"
_FILE = "failure.json"
# This file lists the fallbacks in the folder that NEURON_COMPILED_ARTIFACTS names, because users
# copy that folder to machines that have no compile cache.
_STEPS_FILE = "vllm-neuron-fallbacks.json"


@dataclass(frozen=True)
class Failure:
    stage: str  # "compile", "load", or "check" for a build that loaded and then proved wrong.
    cause: str  # What went wrong, as a whole sentence.
    code: str | None = None  # The compiler's or the runtime's error code, if we know what it means.
    part: str | None = None  # The name of the Part that is to blame, if that is known.
    graph: str | None = None  # "prefill", "decode", "score" or "sampler", if only that failed.

    @property
    def known(self) -> KnownError | None:
        return (KNOWN_ERRORS | LOAD_ERRORS).get(self.code or "")


@dataclass(frozen=True)
class Fallback:
    """One step of the fallback chain, from a build that failed to a simpler one."""

    step: str  # The step's name, such as SLOT_CACHE.
    gave_up: str  # A sentence that says what the step costs the user.
    cause: str  # A sentence that says how the build before it failed.

    def __str__(self) -> str:
        return f"{self.gave_up} {self.cause}"


def key_of(parts: list[Key]) -> Key:
    """Returns the key under which a failure of the parts with these keys is stored."""
    return Key(KIND, parts[0].model, parts[0].fields | {"builds": [part.digest for part in parts]})


def remember(
    store: Store, key: Key, failure: Failure, steps: list[Fallback], builds: list[str], share: bool
) -> None:
    """Stores a failure in the compile cache.

    ``builds`` are the ids of the builds that worked instead, and ``steps`` are the fallbacks that
    led to them from the first choice. Without ``share``, only the local cache gets the entry.
    """
    record = {"failure": asdict(failure), "steps": list(map(asdict, steps)), "led_to": builds}
    store.keep(key, lambda folder: (folder / _FILE).write_text(json.dumps(record, indent=1)), share)


def recall(store: Store, key: Key) -> Failure | None:
    """Returns the failure that is stored under this key, or None."""
    if not (folder := store.find(key)):
        return None
    return Failure(**json.loads((folder / _FILE).read_bytes())["failure"])


def fallbacks_for(store: Store, build: str) -> list[Fallback]:
    """Returns the fallbacks that are recorded for a cache entry.

    ``build`` is the id of either a build that the fallbacks led to, or a failure that caused them.
    If several records match, the longest list is returned.
    """
    step_lists: list[list[dict[str, str]]] = []
    for folder, entry in store.entries().items():
        if isinstance(entry, Manifest) and entry.kind == KIND:
            try:
                record = json.loads((folder / _FILE).read_bytes())
            except (OSError, ValueError):
                continue  # The entry is damaged, and `cache prune` removes it.
            if build in (folder.name, *record["led_to"]):
                step_lists.append(record["steps"])
    return [Fallback(**step) for step in max(step_lists, key=len, default=[])]


def write_steps(folder: Path, steps: list[Fallback]) -> None:
    (folder / _STEPS_FILE).write_text(json.dumps(list(map(asdict, steps)), indent=1))


def read_steps(folder: Path) -> list[Fallback]:
    file = folder / _STEPS_FILE
    return [Fallback(**each) for each in json.loads(file.read_bytes())] if file.is_file() else []
