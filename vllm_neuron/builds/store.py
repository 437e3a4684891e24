"""The local compile cache. It has one folder for each build, named by the digest of its key."""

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

# A POSIX lock keeps out other processes, but not other threads of this one.
_THREAD_LOCK = threading.RLock()


def default_root() -> Path:
    """Returns the compile cache's folder, which lies in vLLM's cache folder.

    This repeats how vLLM finds that folder, because importing vLLM is too slow.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    return Path(os.environ.get("VLLM_CACHE_ROOT") or home).expanduser().absolute() / "neuron"


class Store:
    """The local compile cache, optionally backed by a shared one.

    A build that it has handed out cannot be pruned until the Store is closed.
    """

    def __init__(self, root: Path, shared: SharedCache | None = None) -> None:
        self.root = root
        # Counts the builds that were obtained, by source: "local", "shared" or "compiled".
        self.sources: Counter[str] = Counter()
        self._builds = root / "builds"
        self.shared = shared
        self._held = ExitStack()

    def obtain(self, key: Key, make: Callable[[Path], None]) -> Path:
        """Returns the build's folder. If no cache has it, ``make`` fills an empty folder."""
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
        """Whether the local or the shared cache has this key. The files are not checked."""
        is_local = (self._builds / key.digest / manifest.NAME).is_file()
        return is_local or bool(self.shared and self.shared.has(key))

    def find(self, key: Key) -> Path | None:
        """Returns the entry's folder if a cache has an intact copy, and otherwise None.

        This is meant for small entries, such as failures.
        """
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

    def keep(self, key: Key, fill: Callable[[Path], object], share: bool = True) -> None:
        """Adds a small entry, whose files ``fill`` writes. ``share`` uploads it too."""
        with tempfile.TemporaryDirectory(prefix="vllm-neuron-") as scratch:
            fill(Path(scratch))
            Manifest.seal(Path(scratch), key.kind, key.model, key.fields)
            if self.shared and share:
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
        """Maps each local entry's folder to its manifest, or to the error from reading that."""
        manifests: dict[Path, Manifest | DamagedError] = {}
        for folder in sorted(self._builds.glob("*")):
            if folder.is_dir() and not folder.suffix:
                try:
                    manifests[folder] = Manifest.read(folder)
                except DamagedError as error:
                    manifests[folder] = error
        return manifests

    def leftovers(self) -> list[Path]:
        """Returns the temporary folders of compiles that were killed, failed or still run."""
        return sorted([*self._builds.glob("*.partial"), *self.root.glob("logs/*")])

    def remove(self, folder: Path, dry_run: bool = False) -> bool:
        """Deletes the folder. Returns False instead if an engine is using or compiling it."""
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
        """Whether the folder holds an intact build for the key. If so, it is marked as in use."""
        with ExitStack() as attempt:
            try:
                self._mark_in_use(folder, attempt)
                saved = Manifest.read(folder)
                if saved.fields != key.fields:
                    raise DamagedError("its manifest is another build's")
                saved.verify(folder)
            except (DamagedError, OSError) as error:
                if not quietly and os.path.exists(folder):
                    logger.warning("The build in %s cannot be used: %s.", folder, error)
                return False
            self._held.push(attempt.pop_all())
        with suppress(OSError):
            os.utime(folder)  # Pruning reads this time as the build's last use.
        return True

    def _mark_in_use(self, folder: Path, until: ExitStack) -> None:
        fcntl.flock(until.enter_context((folder / manifest.NAME).open("rb")), fcntl.LOCK_SH)

    def _publish(self, folder: Path, key: Key, make: Callable[[Path], None]) -> str:
        """Downloads or makes the build, moves it into place, and returns its source."""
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
        """Logs how the key differs from that of the most similar cached build."""
        known = [*self.entries().values(), *(self.shared.manifests() if self.shared else ())]
        alike = [each for each in known if isinstance(each, Manifest) and each.kind == key.kind]
        gaps = [differences(each.fields, key.fields) for each in alike]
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
    """Holds an exclusive lock for ``folder``. Without ``wait``, raises BlockingIOError if busy.

    It is a POSIX lock, because NFS honours those and the compiler's forked workers do not inherit
    them.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _THREAD_LOCK, folder.with_suffix(".lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if not wait:
                raise BlockingIOError from None
            logger.info("Another process is making %s. Waiting for it.", folder)
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield
