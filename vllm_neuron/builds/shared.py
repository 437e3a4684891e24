"""A compile cache that machines share, at any URL that fsspec can open.

A download or upload that fails never stops an engine. Files are named by their checksums and the
manifest is uploaded last, so neither a broken upload nor two uploads at once can leave an
incomplete build.
"""

from __future__ import annotations

import logging
from pathlib import Path

from vllm_neuron.builds import manifest
from vllm_neuron.builds.key import Key
from vllm_neuron.builds.manifest import DamagedError, Manifest
from vllm_neuron.errors import UnsupportedError

logger = logging.getLogger(__name__)

_MANIFESTS_READ = 200  # At most this many manifests are read to explain a cache miss.


class SharedCache:
    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url
        self.failures: list[str] = []  # One message for each upload that failed.
        # The digests of builds whose download failed. An upload overwrites these.
        self._damaged: set[str] = set()
        try:
            self._files, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UnsupportedError(
                f"VLLM_NEURON_SHARED_CACHE is {url}, which cannot be opened: {error}. "
                "For S3, install this package's s3 extra."
            ) from error
        self._root = root.rstrip("/")

    def has(self, key: Key) -> bool:
        try:
            return bool(self._files.exists(f"{self._root}/{key.digest}/{manifest.NAME}"))
        except Exception as error:  # Each of fsspec's back ends has errors of its own.
            logger.debug("%s cannot be read: %s.", self.url, error)
            return False

    def download(self, key: Key, folder: Path) -> bool:
        """Copies the build into ``folder`` and checks its files. Returns whether that worked."""
        remote = f"{self._root}/{key.digest}"
        try:
            if not self._files.exists(f"{remote}/{manifest.NAME}"):
                return False
            self._damaged.add(key.digest)
            remote_manifest = Manifest.parse(self._files.cat_file(f"{remote}/{manifest.NAME}"))
            if remote_manifest.fields != key.fields:
                raise DamagedError("its manifest is another build's")
            for name, entry in remote_manifest.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                self._files.get_file(f"{remote}/{entry['sha256']}", str(folder / name))
            remote_manifest.verify(folder)
            (folder / manifest.NAME).write_bytes(remote_manifest.to_bytes())
        except Exception as error:  # Each of fsspec's back ends has errors of its own.
            logger.warning("Build %s cannot be taken from %s: %s.", key.digest, self.url, error)
            return False
        self._damaged.remove(key.digest)
        return True

    def upload(self, key: Key, folder: Path) -> None:
        """Copies the build to the shared cache, unless a copy not known to be damaged is there."""
        remote = f"{self._root}/{key.digest}"
        try:
            if key.digest not in self._damaged and self._files.exists(f"{remote}/{manifest.NAME}"):
                return
            if "s3" not in self._files.protocol:  # On S3, makedirs would create the bucket.
                self._files.makedirs(remote, exist_ok=True)
            for name, entry in Manifest.read(folder).files.items():
                self._files.put_file(str(folder / name), f"{remote}/{entry['sha256']}")
            self._files.put_file(str(folder / manifest.NAME), f"{remote}/{manifest.NAME}")
        except Exception as error:
            self.failures.append(f"Build {key.digest} cannot be copied to {self.url}: {error}.")
            logger.warning(self.failures[-1])
        else:
            logger.info("Copied build %s to %s.", key.digest, self.url)

    def manifests(self) -> list[Manifest]:
        try:
            paths = self._files.glob(f"{self._root}/*/{manifest.NAME}")[:_MANIFESTS_READ]
            return [Manifest.parse(self._files.cat_file(path)) for path in paths]
        except Exception as error:
            logger.debug("%s cannot be listed: %s.", self.url, error)
            return []
