"""A LoRA adapter as it was when a request was admitted.

Clients reuse ids and names for other weights, and they overwrite or delete an adapter's folder
while requests still need it. So each request holds a copy of the files in memory, which all the
requests for the same version share, and which goes with the last of them.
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

_latest: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()  # By path.
_lock = threading.Lock()  # vLLM admits requests on a thread of their own.
_READ_ATTEMPTS = 3


@dataclass(frozen=True)
class Adapter:
    """Two are equal if they were read from the same version of the same folder."""

    path: str
    stamp: peft.Stamp
    files: dict[str, bytes] = field(compare=False, repr=False)

    @property
    def version(self) -> str:
        """Short text that differs for every other adapter, for vLLM's prefix cache to hash."""
        return hashlib.sha256(repr(self.stamp).encode()).hexdigest()[:32]

    def load_with(self, load: Callable[[str], None]) -> None:
        """Calls ``load`` with a folder that holds these files: the original, if it still does."""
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


def hold(path: str) -> Adapter:
    """The adapter that is at ``path`` now, or the last one that was, if its files are gone.

    This never fails. An adapter that cannot be used fails its requests when it is loaded.
    """
    with _lock:
        stamp, adapter = peft.stamp(path), _latest.get(path)
        if adapter and stamp in (adapter.stamp, (path,)):
            return adapter
        for _ in range(_READ_ATTEMPTS):  # Someone may be saving it at this moment.
            files = {}
            for file in peft.files_in(path):
                with suppress(OSError):
                    files[file.name] = file.read_bytes()
            before, stamp = stamp, peft.stamp(path)
            if stamp == before:
                break
        _latest[path] = adapter = Adapter(path, before, files)
        return adapter
