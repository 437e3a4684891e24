"""The releases of AWS's Neuron SDK, and which drivers and runtimes work together.

The versions are from the package manifest in aws-neuron/aws-neuron-sdk, and the two conflicts from
its release notes for the runtime.
"""

from __future__ import annotations

from typing import NamedTuple

Version = tuple[int, ...]


class Sdk(NamedTuple):
    name: str
    driver: Version
    runtime: Version
    compiler: Version
    nki: Version | None = None
    nxd: Version | None = None
    nxdi: Version | None = None


SDKS = (
    Sdk("2.25", (2, 23, 9), (2, 27, 23), (2, 20), None, (0, 14), (0, 5)),
    Sdk("2.26", (2, 24, 7), (2, 28, 23), (2, 21), None, (0, 15), (0, 6)),
    Sdk("2.27", (2, 25, 4), (2, 29, 40), (2, 22), (0, 1), (0, 16), (0, 7)),
    MAIN := Sdk("2.28", (2, 26, 10), (2, 30, 51), (2, 23), (0, 2), (0, 17), (0, 8)),
    Sdk("2.29", (2, 27, 4), (2, 31, 24), (2, 24), (0, 3), (0, 18), (0, 9)),
    Sdk("2.30", (2, 28, 0), (2, 32, 31), (2, 25), (0, 4), (0, 19), (0, 10)),
    LAST_WITH_NXD := Sdk("2.31", (2, 29, 0), (2, 33, 10), (2, 26), (0, 5), (0, 19), (0, 10)),
    Sdk("2.32", (2, 30, 2), (2, 34, 10), (2, 27), (0, 6)),
)


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def conflict(driver: Version | None, runtime: Version) -> str | None:
    """Says why the runtime cannot start on the driver, or returns None if we know of no reason."""
    if driver and driver >= (2, 29) and runtime < (2, 33):
        return f"driver {dotted(driver)} refuses a runtime before 2.33"
    if driver and driver < (2, 27) and runtime[:2] == (2, 32):
        return f"runtime 2.32 refuses driver {dotted(driver)}"
    return None


def runtime_for(driver: Version | None, sdk: Sdk) -> Version:
    """Returns the SDK's runtime if it starts on the driver, and otherwise the driver's own."""
    if not (driver and conflict(driver, sdk.runtime)):
        return sdk.runtime
    reached = [each for each in SDKS if each.driver[:2] <= driver[:2]]
    return (reached[-1] if reached else MAIN).runtime
