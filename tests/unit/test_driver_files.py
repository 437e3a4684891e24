"""The driver's files, as a user who is not root meets them."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Root reads a file of any mode, so it becomes the user of our image. The imports come first, since
# that user may not be able to read the checkout.
READER = """
import json, os, sys
from pathlib import Path
from vllm_neuron.machine import cores, hardware, instances

root = Path(sys.argv[1])
hardware.DEV, hardware.SYSFS, hardware.DRIVER = root / "dev", root / "sys", root / "version"
if os.getuid() == 0:
    os.setgroups([]), os.setgid(10001), os.setuid(10001)
try:
    (root / "sys/neuron0/core_count").read_text()
    sys.exit("This user can read core_count, so the test shows nothing.")
except PermissionError:
    pass
print(json.dumps({
    "installed": hardware.installed_cores(),
    "instance": hardware.instance_cores(),
    "visible": cores.available(),
    "like": list(instances.like_this_machine()),
    "target": hardware.target(),
    "memory": hardware.memory_in_use(),
    "driver": hardware.driver_version(),
}))
"""


@pytest.fixture
def root():
    """An inf2.24xlarge under SDK 2.28's driver, of which a container has one chip."""
    with tempfile.TemporaryDirectory() as folder:  # Only its owner can enter pytest's tmp_path.
        root = Path(folder)
        files = {"dev/neuron0": ("", 0o666), "version": ("2.26.5.0\n", 0o444)}
        # The real mode is 0400 and the owner root. A test that is not root owns the file itself.
        secret = 0o400 if root.stat().st_uid == 0 else 0o000
        for chip in (f"sys/neuron{index}" for index in range(6)):
            files[f"{chip}/core_count"] = "2", secret
            files[f"{chip}/info/architecture/device_name"] = "Inferentia2\n", 0o644
            for core in 0, 1:
                files[f"{chip}/neuron_core{core}/stats/memory_usage/device_mem/total"] = "7", 0o644
        for name, (text, mode) in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
            (root / name).chmod(mode)
        for each in root, *filter(Path.is_dir, root.rglob("*")):
            each.chmod(0o755)
        yield root


def read_as_a_user(root):
    done = subprocess.run(
        [sys.executable, "-c", READER, root],
        cwd=Path(__file__).parents[2],
        env={},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_user_learns_all_that_root_does(root):
    assert read_as_a_user(root) == {
        "installed": 2,
        "instance": 12,
        "visible": 2,
        "like": ["inf2.24xlarge"],
        "target": "trn1",
        "memory": {f"neuron0/neuron_core{core}": {"total": 7} for core in (0, 1)},
        "driver": [2, 26, 5],
    }


def test_a_sandbox_that_hides_the_drivers_files(root):
    for each in root / "version", *root.glob("sys/*"):
        each.chmod(0o000)
    found = read_as_a_user(root)
    assert (found["visible"], found["instance"], found["target"]) == (2, 12, "trn1")
    assert (found["like"], found["memory"], found["driver"]) == ([], {}, None)
