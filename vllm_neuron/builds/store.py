"""The local cache: a folder for each build, named by its key's digest."""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vllm_neuron.builds import manifest
from vllm_neuron.builds.key import Key
from vllm_neuron.builds.manifest import DamagedError, Manifest
from vllm_neuron.builds.shared import SharedCache
from vllm_neuron.errors import differences

logger = logging.getLogger(__name__)

_THREADS = threading.RLock()  # A POSIX lock keeps out other processes alone.


def default_root() -> Path:
    """As vLLM finds its own, which is too slow to import for this."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    return Path(os.environ.get("VLLM_CACHE_ROOT") or home).expanduser().absolute() / "neuron"


class Store:
    """What it has handed out stays, even through a prune, until it is closed."""

    def __init__(self, root: Path, shared: SharedCache | None = None) -> None:
        self.root = root
        self.sources: Counter[str] = Counter()  # How many were "local", "shared" and "compiled".
        self._builds = root / "builds"
        self.shared = shared
        self._held = ExitStack()

    def obtain(self, key: Key, make: Callable[[Path], None]) -> Path:
        """The build's folder. On a miss, ``make`` fills an empty one."""
        folder = self._builds / key.digest
        source = "local"
        if not self._hold(folder, key, quietly=False):
            if not self.is_writable():
                logger.warning("%s is read-only, so this build will not be kept.", self.root)
                scratch = tempfile.TemporaryDirectory(prefix="vllm-neuron-")
                folder = Path(self._held.enter_context(scratch), key.digest)
            with locked(folder):
                if not self._hold(folder, key, quietly=True):
                    source = self._publish(folder, key, make)
        self.sources[source] += 1
        logger.info("Using the %s in %s (%s).", key.kind, folder, source)
        if self.shared and source != "shared":
            self.shared.upload(key, folder)
        return folder

    def has(self, key: Key) -> bool:
        """Whether a cache claims to have it. Its files are not checked."""
        is_local = (self._builds / key.digest / manifest.NAME).is_file()
        return is_local or bool(self.shared and self.shared.has(key))

    def find(self, key: Key) -> Path | None:
        """The entry's folder, if a cache has it whole. This is for small entries."""
        folder = self._builds / key.digest
        if self._hold(folder, key, quietly=False):
            if self.shared:
                self.shared.upload(key, folder)
            return folder
        if not (self.shared and self.shared.has(key)):
            return None
        scratch = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="vllm-neuron-")))
        if not self.shared.download(key, scratch):
            return None
        self.keep(key, lambda empty: shutil.copytree(
            scratch, empty, dirs_exist_ok=True, ignore=shutil.ignore_patterns(manifest.NAME)
        ))  # fmt: skip
        return scratch

    def keep(self, key: Key, fill: Callable[[Path], object]) -> None:
        """Adds a small entry that ``fill`` writes, to each cache that can take it."""
        with tempfile.TemporaryDirectory(prefix="vllm-neuron-") as scratch:
            fill(Path(scratch))
            Manifest.seal(Path(scratch), key.kind, key.model, key.fields)
            if self.shared:
                self.shared.upload(key, Path(scratch))
            if self.is_writable():
                folder = self._builds / key.digest
                with locked(folder):
                    partial = _emptied(folder.with_suffix(".partial"))
                    shutil.copytree(scratch, partial, dirs_exist_ok=True)
                    partial.chmod(self._builds.stat().st_mode)
                    _replace(folder, partial)

    def is_writable(self) -> bool:
        try:
            self._builds.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._builds).close()
        except OSError:
            return False
        return True

    def entries(self) -> dict[Path, Manifest | DamagedError]:
        found: dict[Path, Manifest | DamagedError] = {}
        for folder in sorted(self._builds.glob("*")):
            if folder.is_dir() and not folder.suffix:
                try:
                    found[folder] = Manifest.read(folder)
                except DamagedError as error:
                    found[folder] = error
        return found

    def leftovers(self) -> list[Path]:
        """Of compiles that were killed, failed or are running."""
        return sorted([*self._builds.glob("*.partial"), *self.root.glob("logs/*")])

    def remove(self, folder: Path, dry_run: bool = False) -> bool:
        """False if an engine is using or compiling it."""
        with ExitStack() as locks:
            try:
                locks.enter_context(locked(self._builds / folder.stem, wait=False))
                with suppress(FileNotFoundError):
                    file = locks.enter_context((folder / manifest.NAME).open("r+b"))
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            if not dry_run:
                shutil.rmtree(folder)
        return True

    def close(self) -> None:
        self._held.close()

    def _hold(self, folder: Path, key: Key, quietly: bool) -> bool:
        with ExitStack() as attempt:
            try:
                self._mark_in_use(folder, attempt)
                found = Manifest.read(folder)
                if found.fields != key.fields:
                    raise DamagedError("its manifest is another build's")
                found.verify(folder)
            except (DamagedError, OSError) as error:
                if not quietly and os.path.exists(folder):
                    logger.warning("The build in %s cannot be used: %s.", folder, error)
                return False
            self._held.push(attempt.pop_all())
        with suppress(OSError):
            os.utime(folder)  # When it was last used.
        return True

    def _mark_in_use(self, folder: Path, until: ExitStack) -> None:
        fcntl.flock(until.enter_context((folder / manifest.NAME).open("rb")), fcntl.LOCK_SH)

    def _publish(self, folder: Path, key: Key, make: Callable[[Path], None]) -> str:
        partial = folder.with_suffix(".partial")
        try:
            is_shared = self.shared and self.shared.download(key, _emptied(partial))
            if not is_shared:
                self._explain_miss(key)
                make(_emptied(partial))
                Manifest.seal(partial, key.kind, key.model, key.fields)
            _replace(folder, partial)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._mark_in_use(folder, self._held)
        return "shared" if is_shared else "compiled"

    def _explain_miss(self, key: Key) -> None:
        known = [*self.entries().values(), *(self.shared.manifests() if self.shared else ())]
        gaps = [
            differences(each.fields, key.fields)
            for each in known
            if isinstance(each, Manifest) and each.kind == key.kind
        ]
        nearest = list(min(gaps, key=len, default={}).values())
        cause = f"In the nearest, {'; '.join(nearest[:6])}" if nearest else "The cache has none"
        more = f"; and {len(nearest) - 6} more differ" if len(nearest) > 6 else ""
        logger.info("No cached %s match %s. %s%s.", key.kind, key.model, cause, more)


def _replace(folder: Path, partial: Path) -> None:
    manifest.flush(partial)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """A POSIX lock, which NFS honours and which a compiler's forked workers do not inherit."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _THREADS, folder.with_suffix(".lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if not wait:
                raise BlockingIOError from None
            logger.info("Another process is making %s. Waiting for it.", folder)
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield
