"""Finds this machine's NeuronCores, from the driver's files and the runtime's variables."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from vllm_neuron.errors import UnsupportedError

DEV = Path("/dev")
SYSFS = Path("/sys/devices/virtual/neuron_device")
# A container's memory limit, under version 2 and version 1 of Linux's control groups.
MEMORY_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
CORE_BYTES = 16 << 30  # The device memory of one core, on both Inferentia2 and Trainium1.
CORES_PER_CHIP = 2
# This variable repeats the value that we gave NEURON_RT_NUM_CORES, so that we do not later mistake
# that value for the user's.
_OUR_COUNT = "_VLLM_NEURON_NUM_CORES"

TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
# The environment variables that change what the tracer or the compiler produces.
COMPILER_VARIABLES = (
    "NEURON_CC_FLAGS",
    "NEURON_LOGICAL_NC_CONFIG",
    "NEURON_RT_VIRTUAL_CORE_SIZE",
    "NXD_LAYOUT_TRANSFORMATION_OPTIONS",
    "DISABLE_NUMERIC_CC_TOKEN",
    "UNSAFE_FP8FNCAST",
    "XLA_DENSE_GATHER_FACTOR",
    "XLA_DOWNCAST_BF16",
    "XLA_HANDLE_SPECIAL_SCALAR",
    "XLA_USE_BF16",
)


def chips() -> list[str]:
    """Returns the names of the chips that this process can use, such as "neuron0".

    They come from /dev, because a container sees all of the machine's chips in sysfs but has only
    its own device files.
    """
    return sorted(path.name for path in DEV.glob("neuron[0-9]*"))


def chip_name() -> str | None:
    """Returns the driver's name for the kind of chip, such as "Inferentia2", if there is a chip."""
    files = (SYSFS / chip / "info/architecture/device_name" for chip in chips())
    return next((file.read_text().strip() for file in files if file.is_file()), None)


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
    listed = [path.name for path in SYSFS.glob("neuron[0-9]*")]
    return sum(map(_core_count, listed or chips()))


def _core_count(chip: str) -> int:
    file = SYSFS / chip / "core_count"
    return int(file.read_text()) if file.is_file() else CORES_PER_CHIP


def parse_cores(text: str) -> list[int]:
    """Parses a value of NEURON_RT_VISIBLE_CORES, such as ``3``, ``0-7`` or ``0,1,4-5``."""
    cores: list[int] = []
    for part in text.split(","):
        first, dash, last = (each.strip() for each in part.partition("-"))
        if not first.isdecimal() or (dash and not (last.isdecimal() and int(last) >= int(first))):
            raise UnsupportedError(
                f"NEURON_RT_VISIBLE_CORES is {text!r}. Give numbers or ranges, as in 0,1,4-7."
            )
        cores += range(int(first), int(last or first) + 1)
    if len(set(cores)) < len(cores):
        raise UnsupportedError(f"NEURON_RT_VISIBLE_CORES ({text}) names a core twice.")
    return cores


def format_cores(cores: list[int]) -> str:
    """Writes cores as a value for NEURON_RT_VISIBLE_CORES."""
    if len(cores) > 1 and cores == list(range(cores[0], cores[-1] + 1)):
        return f"{cores[0]}-{cores[-1]}"
    return ",".join(map(str, cores))


def visible_cores() -> list[int] | None:
    """Returns the ids of the cores that the runtime may use.

    It returns None if there is no chip and no variable names any cores, as on a machine that only
    compiles.
    """
    if text := os.environ.get("NEURON_RT_VISIBLE_CORES"):
        return parse_cores(text)
    if text := _users_core_count():
        if not text.isdecimal():
            raise UnsupportedError(f"NEURON_RT_NUM_CORES is {text!r}. Give a number of cores.")
        return list(range(int(text)))
    return list(range(installed_cores())) or None


def _users_core_count() -> str | None:
    text = os.environ.get("NEURON_RT_NUM_CORES")
    return None if text == os.environ.get(_OUR_COUNT) else text


def reserve_cores(count: int) -> None:
    """Has the runtime take only ``count`` cores instead of all, unless the user has chosen cores.

    The number is never lowered, because an earlier engine's child process may have to start again.
    """
    if os.environ.get("NEURON_RT_VISIBLE_CORES") or _users_core_count():
        return
    if count > 1:  # Cores that work together are reserved as whole chips.
        count += -count % CORES_PER_CHIP
    count = max(count, int(os.environ.get("NEURON_RT_NUM_CORES") or 0))
    os.environ["NEURON_RT_NUM_CORES"] = os.environ[_OUR_COUNT] = str(count)


def memory_in_use() -> dict[str, dict[str, int]]:
    """Returns the driver's counts of used device memory, in bytes, by core and then by kind.

    A core is named as in "neuron0/neuron_core1". The kind "total" is all the memory that any
    process uses now, and the other kinds, such as "tensors", are parts of it.
    """
    cores = {}
    for chip in chips():
        for folder in sorted((SYSFS / chip).glob("neuron_core*/stats/memory_usage/device_mem")):
            files = {"total": folder / "total"}
            files |= {file.parent.name: file for file in sorted(folder.glob("*/total"))}
            with contextlib.suppress(OSError, ValueError):
                counts = {kind: int(file.read_text()) for kind, file in files.items()}
                cores[f"{chip}/{folder.parents[2].name}"] = counts
    return cores


def host_bytes() -> int:
    """Returns the host memory that this process may use, which a container may limit."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = (file.read_text().strip() for file in MEMORY_LIMITS if file.is_file())
    return min([total, *(int(text) for text in limits if text.isdecimal())])
