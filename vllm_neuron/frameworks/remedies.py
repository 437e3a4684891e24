"""What to tell a user whose SDK is missing or wrong. It depends on the host's driver."""

from __future__ import annotations

from vllm_neuron.frameworks.registry import FRAMEWORKS, NXDI, STATIC
from vllm_neuron.machine import hardware, sdks

INDEX = "https://pip.repos.neuron.amazonaws.com"
CHANGE_DRIVER = (
    f"For the tested SDK, {sdks.MAIN.name}, launch its Deep Learning AMI Neuron (Ubuntu 24.04), or "
    f"put aws-neuronx-dkms {sdks.dotted(sdks.MAIN.driver)} on the host and reboot."
)


def driver_is_too_new() -> bool:
    """Says whether the host's driver refuses the runtime of the SDK that we test."""
    return bool(sdks.conflict(hardware.driver_version(), sdks.MAIN.runtime))


def install_command(framework: str, sdk: str | None = None) -> str:
    """Returns the pip command that installs a framework, from its usual SDK or from ``sdk``.

    Without the constraints file, pip would mix the parts of several SDKs.
    """
    entry = FRAMEWORKS[framework]
    return (
        f"pip install '.[{entry.extra}]' -c requirements/sdk-{sdk or entry.sdk}.txt "
        f"--extra-index-url {INDEX}"
    )


def install_sdk(in_new_environment: bool = False) -> str:
    """Says how to get an SDK that starts on this host."""
    where = "in a new virtual environment, from" if in_new_environment else "in"
    run = f"run this {where} this project's folder"
    vllm = " -r requirements/vllm-0.16.0.txt" * in_new_environment
    if not driver_is_too_new():
        return f"To install SDK {sdks.MAIN.name}, {run}: {install_command(NXDI)}{vllm}"
    return (
        f"{CHANGE_DRIVER} To keep this host's driver, which refuses that SDK's runtime, you can "
        f"try static graphs on SDK {sdks.LAST_WITH_NXD.name}, which is not tested. For that, "
        f"{run}: {install_command(STATIC, sdks.LAST_WITH_NXD.name)}{vllm}"
    )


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
