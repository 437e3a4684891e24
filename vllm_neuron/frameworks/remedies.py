"""What to tell a user whose SDK is missing or wrong. It depends on the host's driver."""

from __future__ import annotations

from vllm_neuron.frameworks.registry import TNX
from vllm_neuron.machine import hardware, sdks

CHANGE_DRIVER = (
    f"For the tested SDK, {sdks.MAIN.name}, launch its Deep Learning AMI Neuron (Ubuntu 24.04), or "
    f"put aws-neuronx-dkms {sdks.dotted(sdks.MAIN.driver)} on the host and reboot."
)


def driver_is_too_new() -> bool:
    """Says whether the host's driver refuses the runtime of the SDK that we test."""
    return bool(sdks.conflict(hardware.driver_version(), sdks.MAIN.runtime))


def install_sdk(framework: str | None = None) -> str:
    """Says how to get an SDK that starts on this host, and has the framework if one is named."""
    run = "run this in the project's folder, which makes a new virtual environment:"
    if driver_is_too_new():
        sdk = sdks.LAST_WITH_NXD.name
        return (
            f"{CHANGE_DRIVER} To keep this host's driver, which refuses that SDK's runtime, you "
            f"can try static graphs on SDK {sdk}, which is not tested. For that, {run} "
            f"SDK={sdk} ./install.sh FOLDER"
        )
    choice = "SDK=2.25 VLLM=0.9.2 " if framework == TNX else ""
    return f"To install vLLM and the SDK, {run} {choice}./install.sh FOLDER"


def install_runtime(sdk: sdks.Sdk) -> str:
    """Says how to get a runtime for the SDK's packages that the host's driver accepts."""
    driver = hardware.driver_version()
    runtime = sdks.runtime_for(driver, sdk)
    install = (
        f"aws-neuronx-runtime-lib {sdks.dotted(runtime)} and aws-neuronx-collectives "
        f"{sdks.dotted(runtime[:2])} with apt or dnf"
    )
    if runtime == sdk.runtime:
        return f"Install {install}."
    if driver_is_too_new():
        return (
            f"{CHANGE_DRIVER} To keep this host's driver, install {install}, which is not tested "
            "and cannot overlap steps."
        )
    return f"Put aws-neuronx-dkms {sdks.dotted(sdk.driver)} on the host, or install {install}."
