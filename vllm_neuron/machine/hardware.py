"""Finds this machine's chips and memory, from the files of the driver and the kernel."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from pathlib import Path

DEV = Path("/dev")
SYSFS = Path("/sys/devices/virtual/neuron_device")
DRIVER = Path("/sys/module/neuron/version")
# A container's memory limit, under version 2 and version 1 of Linux's control groups.
MEMORY_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
CORE_BYTES = 16 << 30  # The device memory of one core, on both Inferentia2 and Trainium1.
# The 8-bit float E4M3 ends at 448 on a GPU. These chips read codes above 240 as infinity or NaN.
LARGEST_E4M3 = 240.0
CORES_PER_CHIP = 2

TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
# The environment variables that change what the tracer or the compiler produces.
COMPILER_VARIABLES = """
    NEURON_CC_FLAGS NEURON_LOGICAL_NC_CONFIG NEURON_RT_VIRTUAL_CORE_SIZE
    NXD_LAYOUT_TRANSFORMATION_OPTIONS DISABLE_NUMERIC_CC_TOKEN UNSAFE_FP8FNCAST
    XLA_DENSE_GATHER_FACTOR XLA_DOWNCAST_BF16 XLA_HANDLE_SPECIAL_SCALAR XLA_USE_BF16
""".split()


def _read(file: Path) -> str:
    """Returns a file's text, or "" if the file is missing or closed to this user."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _glob(folder: Path, pattern: str) -> list[Path]:
    """Path.glob would raise PermissionError below a folder that is closed to this user."""
    return sorted(folder / name for name in glob.glob(pattern, root_dir=folder))


def driver_version() -> tuple[int, ...] | None:
    """Returns the version of the host's driver, if one is loaded. A container sees it too."""
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", _read(DRIVER))
    return tuple(map(int, found.groups())) if found else None


def chips() -> list[str]:
    """Returns the names of the chips that this process can use, such as "neuron0".

    They come from /dev, because a container sees all of the machine's chips in sysfs but has only
    its own device files.
    """
    return [path.name for path in _glob(DEV, "neuron[0-9]*")]


def chip_name() -> str | None:
    """Returns the driver's name for the kind of chip, such as "Inferentia2", if there is a chip."""
    files = (SYSFS / chip / "info/architecture/device_name" for chip in chips())
    return next(filter(None, map(_read, files)), None)


def target() -> str:
    """Returns the hardware target to compile for.

    Inferentia2 and Trainium1 have the same core design, which AWS calls trn1.
    """
    name = (os.environ.get(TARGET_VARIABLE) or chip_name() or "trn1").lower()
    name = name.replace("trainium", "trn").replace("inferentia", "inf")
    return "trn1" if name in ("inf2", "trn1n") else name


def installed_cores() -> int:
    """Returns the number of cores on the chips that this process can use."""
    return sum(map(_core_count, chips()))


def instance_cores() -> int:
    """Returns the number of cores in the whole instance. A container may have only some."""
    listed = [path.name for path in _glob(SYSFS, "neuron[0-9]*")]
    return sum(map(_core_count, listed or chips()))


def _core_count(chip: str) -> int:
    # Before SDK 2.30's driver, only root can read this file.
    return int(_read(SYSFS / chip / "core_count") or CORES_PER_CHIP)


def memory_in_use() -> dict[str, dict[str, int]]:
    """Returns the driver's counts of used device memory, in bytes, by core and then by kind.

    A core is named as in "neuron0/neuron_core1". The kind "total" is all the memory that any
    process uses now, and the other kinds, such as "tensors", are parts of it.
    """
    cores = {}
    for chip in chips():
        for folder in _glob(SYSFS / chip, "neuron_core*/stats/memory_usage/device_mem"):
            files = {"total": folder / "total"}
            files |= {file.parent.name: file for file in _glob(folder, "*/total")}
            with contextlib.suppress(ValueError):
                counts = {kind: int(_read(file)) for kind, file in files.items()}
                cores[f"{chip}/{folder.parents[2].name}"] = counts
    return cores


def host_bytes() -> int:
    """Returns the host memory that this process may use, which a container may limit."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = map(_read, MEMORY_LIMITS)
    return min([total, *(int(text) for text in limits if text.isdecimal())])
