"""Keeps a LoRA adapter as it was when a request was admitted.

Clients reuse ids and names for other weights, and they overwrite or delete an adapter's folder
while requests still need it. So each request holds a copy of the files in memory. All requests for
the same version share one copy, which is freed when nothing refers to it any more.
"""

from __future__ import annotations

import hashlib
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vllm_neuron.errors import AdapterError
from vllm_neuron.model import peft

# The newest version of the adapter at each path, for as long as something else holds it.
_latest: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()
_lock = threading.Lock()  # vLLM admits requests on a separate thread.
_READ_ATTEMPTS = 3


@dataclass(frozen=True)
class Adapter:
    """One version of an adapter, with the contents of its files.

    Two Adapters are equal if they were read from the same version of the same folder.
    """

    path: str
    stamp: peft.Stamp
    files: dict[str, bytes] = field(compare=False, repr=False)

    @property
    def version(self) -> str:
        """A short string that identifies this version, for vLLM's prefix cache to hash."""
        return hashlib.sha256(repr(self.stamp).encode()).hexdigest()[:32]

    def load_with(self, load: Callable[[str], None]) -> None:
        """Calls ``load`` with a folder that holds this version's files.

        That is the original folder if it has not changed, and otherwise a temporary copy.
        """
        if self._is_unchanged():
            try:
                load(self.path)
            except AdapterError:
                if self._is_unchanged():
                    raise
            if self._is_unchanged():
                return
        with tempfile.TemporaryDirectory(prefix="vllm-neuron-adapter-") as folder:
            try:
                for name, content in self.files.items():
                    Path(folder, name).write_bytes(content)
                load(folder)
            except (AdapterError, OSError) as error:
                raise AdapterError(str(error).replace(folder, self.path)) from error

    def _is_unchanged(self) -> bool:
        return peft.stamp(self.path) == self.stamp


def snapshot(path: str) -> Adapter:
    """Returns the adapter that is at ``path`` now, with its files read into memory.

    If the files are gone, it returns the last version, provided that something still holds that.
    This never fails. An adapter that cannot be used fails its requests when it is loaded.
    """
    with _lock:
        stamp, adapter = peft.stamp(path), _latest.get(path)
        if adapter and stamp in (adapter.stamp, (path,)):
            return adapter
        for _ in range(_READ_ATTEMPTS):  # Someone may be saving the adapter at this moment.
            files = {}
            for file in peft.files_in(path):
                with suppress(OSError):
                    files[file.name] = file.read_bytes()
            before, stamp = stamp, peft.stamp(path)
            if stamp == before:
                break
        _latest[path] = adapter = Adapter(path, before, files)
        return adapter
