"""The `cache list`, `cache show` and `cache prune` commands."""

from __future__ import annotations

import time
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from vllm_neuron.builds import failures, key
from vllm_neuron.builds.manifest import DamagedError, Manifest, NewerFormatError
from vllm_neuron.builds.store import Store, default_root
from vllm_neuron.cli.output import Report, table

_LISTED_FIELDS = "framework", "tensor_parallel_size", "max_num_seqs", "max_model_len"
_OUTDATED = "it is outdated"
# A digest does not tell whether the code that made a build is older or newer than ours. In a
# rolling upgrade, two releases share one cache, and neither may prune what the other still needs.
_DAYS_FOR_OTHER_RELEASES = 7


def listing() -> Report:
    store = Store(default_root())
    builds = [_listing_entry(*entry) for entry in store.entries().items()]
    rows = [
        (
            build["id"][:8],
            build.get("model", ""),
            build.get("problem")
            or " ".join(str(build[name]) for name in _LISTED_FIELDS if name in build)
            or build["kind"],
            f"{build['bytes'] / 2**20:,.0f}",
            build["last_used"][:10],
        )
        for build in builds
    ]
    header = "Id", "Model", "Framework, cores, sequences, length", "MiB", "Last used"
    parts = [table(header, rows)] if rows else []
    data = {"root": str(store.root), "builds": builds}
    return Report(data, [*parts, f"{len(rows)} in {store.root}"])


def describe(id_prefix: str) -> Report:
    """Reports on the one build whose id starts with ``id_prefix``, and checks its files."""
    store = Store(default_root())
    entries = store.entries()
    folders = [folder for folder in entries if folder.name.startswith(id_prefix)]
    if len(folders) != 1:
        raise ValueError(
            f"{len(folders)} builds have an id that starts with {id_prefix}. See `cache list`."
        )
    manifest = entries[folders[0]]
    problem = _problem(folders[0], manifest)
    data: dict[str, Any] = {"id": folders[0].name, "folder": str(folders[0]), "problem": problem}
    parts: list[Any] = [str(folders[0])]
    if isinstance(manifest, Manifest):
        data |= asdict(manifest)
        parts += [
            f"{manifest.kind} of {manifest.model}, made {manifest.created}",
            table(("Field", "Value"), manifest.fields.items()),
        ]
    steps = failures.fallbacks_for(store, folders[0].name)
    data["fallbacks"] = list(map(asdict, steps))
    parts += [f"Fallback: {step}" for step in steps]
    verdict = f"It cannot be used: {problem}." if problem else "Its files match their checksums."
    return Report(data, [*parts, verdict], ok=not problem)


def prune(unused_days: float | None, max_gib: float | None, dry_run: bool) -> Report:
    """Removes leftovers and damaged or outdated builds, and then good ones as the limits require.

    A build in a later release's format does not count as damaged, and an outdated one stays for as
    long as another release uses it.
    """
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
    sizes, spared = {}, []
    for folder, manifest in sorted(store.entries().items(), key=lambda at: at[0].stat().st_mtime):
        idle_days = (time.time() - folder.stat().st_mtime) / 86400
        reason = None if isinstance(manifest, NewerFormatError) else _problem(folder, manifest)
        if _may_be_from_later_release(manifest) and idle_days < _DAYS_FOR_OTHER_RELEASES:
            reason = None
            spared.append(folder.name)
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
    lines += [
        f"Kept {name}: another release used it in the last {_DAYS_FOR_OTHER_RELEASES} days."
        for name in spared
        if name not in removed and name not in in_use
    ]
    lines = lines or ["Nothing to remove. --unused-days and --max-gib remove good builds."]
    return Report({"removed": removed, "in_use": in_use, "dry_run": dry_run}, lines)


def _may_be_from_later_release(manifest: Manifest | DamagedError) -> bool:
    """Builds from before the graph format was a digest are known to be older."""
    fields = manifest.fields if isinstance(manifest, Manifest) else {}
    return key.is_outdated(fields) and isinstance(fields.get("graph_format"), str)


def _problem(folder: Path, manifest: Manifest | DamagedError) -> str | None:
    """Returns why the build cannot be used, or None if it is intact."""
    if isinstance(manifest, DamagedError):
        return str(manifest)
    if key.is_outdated(manifest.fields):
        return _OUTDATED
    try:
        manifest.verify(folder)
    except DamagedError as error:
        return str(error)
    return None


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _listing_entry(folder: Path, manifest: Manifest | DamagedError) -> dict[str, Any]:
    used = datetime.fromtimestamp(folder.stat().st_mtime, timezone.utc).isoformat("T", "seconds")
    summary = {"id": folder.name, "bytes": _size(folder), "last_used": used}
    if isinstance(manifest, DamagedError):
        return summary | {"problem": str(manifest)}
    shown = () if manifest.kind == failures.KIND else _LISTED_FIELDS
    known = {name: manifest.fields[name] for name in shown if name in manifest.fields}
    known |= {"problem": _OUTDATED} if key.is_outdated(manifest.fields) else {}
    return summary | {"kind": manifest.kind, "model": manifest.model} | known
