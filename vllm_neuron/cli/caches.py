"""cache list, show and prune."""

from __future__ import annotations

import time
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from vllm_neuron.builds import failures
from vllm_neuron.builds.manifest import DamagedError, Manifest, NewerFormatError
from vllm_neuron.builds.store import Store, default_root
from vllm_neuron.cli.output import Report, table

_SUMMARY = "framework", "tensor_parallel_size", "max_num_seqs", "max_model_len"


def listing() -> Report:
    store = Store(default_root())
    builds = [_summary(*entry) for entry in store.entries().items()]
    rows = [
        (
            each["id"][:8],
            each.get("model", ""),
            each.get("problem")
            or " ".join(str(each[key]) for key in _SUMMARY if key in each)
            or each["kind"],
            f"{each['bytes'] / 2**20:,.0f}",
            each["last_used"][:10],
        )
        for each in builds
    ]
    header = "Id", "Model", "Framework, cores, sequences, length", "MiB", "Last used"
    parts = [table(header, rows)] if rows else []
    return Report(
        {"root": str(store.root), "builds": builds}, [*parts, f"{len(rows)} in {store.root}"]
    )


def describe(start: str) -> Report:
    store = Store(default_root())
    entries = store.entries()
    folders = [folder for folder in entries if folder.name.startswith(start)]
    if len(folders) != 1:
        raise ValueError(
            f"{len(folders)} builds have an id that starts with {start}. See `cache list`."
        )
    found = entries[folders[0]]
    problem = _problem(folders[0], found)
    data: dict[str, Any] = {"id": folders[0].name, "folder": str(folders[0]), "problem": problem}
    parts: list[Any] = [str(folders[0])]
    if isinstance(found, Manifest):
        data |= asdict(found)
        parts += [
            f"{found.kind} of {found.model}, made {found.created}",
            table(("Field", "Value"), found.fields.items()),
        ]
    steps = failures.steps_behind(store, folders[0].name)
    data["fallbacks"] = list(map(asdict, steps))
    parts += [f"Fallback: {step}" for step in steps]
    verdict = f"It cannot be used: {problem}." if problem else "Its files match their checksums."
    return Report(data, [*parts, verdict], ok=not problem)


def prune(unused_days: float | None, max_gib: float | None, dry_run: bool) -> Report:
    store = Store(default_root())
    removed, in_use = {}, []

    def remove(folder: Path, reason: str) -> bool:
        if is_gone := store.remove(folder, dry_run):
            removed[folder.name] = reason
        else:
            in_use.append(folder.name)
        return is_gone

    for folder in store.leftovers():
        remove(folder, "left by a compile")
    sizes = {}
    for folder, found in sorted(store.entries().items(), key=lambda each: each[0].stat().st_mtime):
        idle_days = (time.time() - folder.stat().st_mtime) / 86400
        reason = None if isinstance(found, NewerFormatError) else _problem(folder, found)
        if unused_days is not None and idle_days >= unused_days:
            reason = f"unused for {idle_days:.0f} days"
        if not (reason and remove(folder, reason)):
            sizes[folder] = _size(folder)
    for folder in list(sizes):
        is_over = max_gib is not None and sum(sizes.values()) > max_gib * 2**30
        if is_over and folder.name not in in_use and remove(folder, "least recently used"):
            del sizes[folder]
    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} {name}: {reason}." for name, reason in removed.items()]
    lines += [f"Kept {name}: it is in use." for name in in_use]
    data = {"removed": removed, "in_use": in_use, "dry_run": dry_run}
    return Report(
        data, lines or ["Nothing to remove. --unused-days and --max-gib remove good builds."]
    )


def _problem(folder: Path, found: Manifest | DamagedError) -> str | None:
    if isinstance(found, DamagedError):
        return str(found)
    try:
        found.verify(folder)
    except DamagedError as error:
        return str(error)
    return None


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _summary(folder: Path, found: Manifest | DamagedError) -> dict[str, Any]:
    used = datetime.fromtimestamp(folder.stat().st_mtime, timezone.utc)
    summary = {
        "id": folder.name,
        "bytes": _size(folder),
        "last_used": used.isoformat("T", "seconds"),
    }
    if isinstance(found, DamagedError):
        return summary | {"problem": str(found)}
    shown = () if found.kind == failures.KIND else _SUMMARY
    known = {key: found.fields[key] for key in shown if key in found.fields}
    return summary | {"kind": found.kind, "model": found.model} | known
