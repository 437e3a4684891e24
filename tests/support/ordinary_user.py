"""Runs a command as a user who is not root, on a machine that seems to have one Inferentia2.

It all happens in a private mount namespace, so nothing changes for any other process.
"""

import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import sdk
from vllm_neuron.machine import hardware

NOBODY = 65534
IS_ROOT = os.geteuid() == 0


@dataclass
class User:
    home: Path
    prefix: list  # What to put before a command to run it as this user.

    @property
    def variables(self):
        folders = "HOME", "TMPDIR", "VLLM_CACHE_ROOT", "VLLM_RPC_BASE_PATH", "HF_HOME"
        return dict.fromkeys(folders, str(self.home))

    def copy_of(self, folder):
        """Copies a folder's files into the user's home, where the user can read them."""
        copy = Path(tempfile.mkdtemp(dir=self.home))
        copy.chmod(0o755)
        for file in filter(Path.is_file, Path(folder).iterdir()):
            shutil.copyfile(file, copy / file.name).chmod(0o644)
        return copy

    def run(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True)


@contextmanager
def ordinary_user():
    with tempfile.TemporaryDirectory(prefix="vllm-user-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (home := folder / "home").mkdir()
        view = _View(folder)
        if not hardware.chips():
            _add_chip(view)
        if IS_ROOT:
            os.chown(home, NOBODY, NOBODY)
            _expose_code(view)
            enter, leave = [], f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups"
        else:  # Mounting takes the root of a user namespace, which a second one then gives up.
            enter, leave = ["--map-root-user"], f"unshare --map-user {NOBODY} --map-group {NOBODY}"
        script = "\n".join([*view.mounts(), f'exec {leave} -- "$@"'])
        user = User(home, ["unshare", *enter, "--mount", "sh", "-ec", script, "sh"])
        if not shutil.which("unshare"):
            pytest.skip("no mount namespace can be made without unshare")
        if (tried := user.run("true")).returncode:
            pytest.skip(f"no mount namespace can be made here: {tried.stderr}")
        yield user


class _View:
    """Covers folders with others, which hold what we put there and some of the real entries."""

    def __init__(self, folder):
        self._folder, self._covers, self._kept = folder, {}, []

    def cover(self, real):
        cover = self._covers.setdefault(real, self._folder / f"cover-{len(self._covers)}")
        cover.mkdir(exist_ok=True)
        return cover

    def keep(self, real, entry):
        place = self.cover(real) / entry.relative_to(real)
        place.parent.mkdir(parents=True, exist_ok=True)
        if entry.is_symlink():
            place.symlink_to(entry.readlink())
            return
        place.mkdir() if entry.is_dir() else place.touch()
        self._kept.append((entry, place))

    def extend(self, real):
        """Returns a cover that has every real entry."""
        for entry in real.iterdir():
            self.keep(real, entry)
        return self.cover(real)

    def mounts(self):
        pairs = *self._kept, *((cover, real) for real, cover in self._covers.items())
        return [shlex.join(["mount", "-n", "--rbind", *map(str, pair)]) for pair in pairs]


def _add_chip(view):
    """Adds the files of a driver from before SDK 2.30, whose core_count only root can read."""
    (device := view.extend(hardware.DEV) / "neuron0").touch()
    device.chmod(0o666)
    chip = view.extend(hardware.SYSFS.parent) / hardware.SYSFS.name / "neuron0"
    for folder in "info/architecture", "neuron_core0", "neuron_core1":
        (chip / folder).mkdir(parents=True)
    (chip / "info/architecture/device_name").write_text("Inferentia2\n")
    (chip / "core_count").write_text("2\n")
    # Unless we are root, the user owns this file, and could read it in the driver's mode.
    (chip / "core_count").chmod(0o400 if IS_ROOT else 0)


def _expose_code(view):
    """Python, the packages or the checkout may lie in a folder that only root can enter."""
    needed = sys.base_prefix, sys.prefix, *sys.path, sdk.HOME
    paths = {Path(each).resolve() for each in needed if os.path.isdir(each)}
    for path in paths:
        closed = [each for each in path.parents if not each.stat().st_mode & stat.S_IXOTH]
        if closed and paths.isdisjoint(path.parents):
            view.keep(closed[-1], path)
