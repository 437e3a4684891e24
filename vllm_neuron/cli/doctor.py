"""The `doctor` command, which checks that this machine's devices and packages work together."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import vllm_neuron
from vllm_neuron.builds.store import Store, default_root
from vllm_neuron.cli.output import Report, table
from vllm_neuron.compat import releases
from vllm_neuron.frameworks import installed, remedies
from vllm_neuron.frameworks.registry import FRAMEWORKS, NXD, NXDI, STATIC
from vllm_neuron.machine import cores, hardware, runtime_library, sdks
from vllm_neuron.machine.sdks import dotted
from vllm_neuron.settings import chip, environment, flags

_TESTED_SDKS = "2.25", "2.28", "2.29"
_FIRST_SYNCHRONOUS_RUNTIME = 2, 33


class Finding(NamedTuple):
    subject: str
    status: str  # "ok", "warning" or "problem"
    detail: str
    remedy: str = ""


def examine() -> Report:
    findings: list[Finding] = []
    for subject, check in {
        "devices": _devices,
        "cores": _cores,
        "SDK": _sdk,
        "compiler": _compiler,
        "runtime": _runtime,
        "vLLM": _vllm,
        "plugin": _plugins,
        "settings": _settings,
    }.items():
        try:
            findings += check()
        # Our error messages give the cause first, and end with a sentence that gives the remedy.
        except (RuntimeError, ValueError) as error:
            cause, _, remedy = str(error).rpartition(". ")
            findings.append(Finding(subject, "problem", cause, remedy))
    rows = [(subject, status, "\n".join(texts).strip()) for subject, status, *texts in findings]
    data = {"findings": [each._asdict() for each in findings]}
    ok = all(each.status != "problem" for each in findings)
    return Report(data, [table(("", "", ""), rows)], ok)


def _devices() -> Iterator[Finding]:
    chips = hardware.chips()
    if environment.CPU_MODE.get():
        yield Finding("devices", "ok", "CPU mode is on, and needs none")
        return
    if not chips:
        remedy = "Install aws-neuronx-dkms, or give the container --device /dev/neuron0. "
        remedy += "Elsewhere, set VLLM_NEURON_CPU_MODE=1."
        yield Finding("devices", "problem", "no /dev/neuron*", remedy)
        return
    name = hardware.chip_name() or "Neuron"
    yield Finding("devices", "ok", f"{len(chips)} x {name}, {hardware.installed_cores()} cores")
    if hardware.target() != "trn1":
        remedy = "For Trn2 and later, use AWS's own plugin."
        yield Finding("devices", "warning", f"the target is {hardware.target()}", remedy)
    if closed := [each for each in chips if not os.access(hardware.DEV / each, os.R_OK | os.W_OK)]:
        remedy = "Add this user to the group that owns the device files."
        yield Finding("devices", "problem", f"no access to {', '.join(closed)}", remedy)
    if not (driver := hardware.driver_version()):
        remedy = "Run `modinfo neuron` on the host. From 2.29 on, it needs runtime 2.33 or later."
        yield Finding("driver", "warning", "its version cannot be read", remedy)
    elif conflict := sdks.conflict(driver, sdks.MAIN.runtime):
        detail = f"{conflict}, and so that of the tested SDK"
        yield Finding("driver", "warning", detail, remedies.CHANGE_DRIVER)
    else:
        yield Finding("driver", "ok", dotted(driver))


def _cores() -> Iterator[Finding]:
    if hardware.chips() and not environment.CPU_MODE.get():
        cores.refuse_absent()
        yield Finding("cores", "ok", f"{cores.available()} visible")


def _sdk() -> Iterator[Finding]:
    survey = installed.current()
    yield Finding("packages", "ok", str(survey))
    if environment.CPU_MODE.get():
        return
    if newer := survey.newer_stack():
        yield Finding("SDK", "problem", newer, remedies.install_sdk())
        return
    install = remedies.install_sdk()
    libraries = {entry.distribution: name for name, entry in FRAMEWORKS.items()}
    unusable = [name for name, framework in libraries.items() if framework not in survey.frameworks]
    placeholders = [name for name in unusable if name in survey.versions]
    tools = "torch-neuronx", "neuronx-cc", "libneuronxla"
    placeholders += [name for name in tools if (survey.release(name) or (2, 0)) < (1, 13)]
    for name in placeholders:
        yield Finding(name, "problem", "it is PyPI's placeholder", install)
    if not survey.frameworks:
        remedy = f"If the SDK has an environment of its own, set VLLM_NEURON_PYTHON. {install}"
        yield Finding("SDK", "problem", "no framework is installed", remedy)
        return
    yield Finding("frameworks", "ok", ", ".join(survey.frameworks))
    if "neuronx-cc" not in survey.versions:
        yield Finding("neuronx-cc", "problem", "the compiler is not installed", install)
    if conflict := survey.conflict():
        yield Finding("SDK", "problem", conflict, installed.SEPARATE_ENVIRONMENT_HINT)
    if library := _library_of(survey):
        yield _verdict_on_sdk(library, _sdks_with(survey, library))


def _library_of(survey: installed.InstalledPackages) -> str | None:
    """Returns the library whose release tells which SDK is installed."""
    if NXDI in survey.frameworks:
        return NXDI
    return NXD if STATIC in survey.frameworks else None


def _sdks_with(survey: installed.InstalledPackages, library: str) -> list[sdks.Sdk]:
    """Returns the SDKs that have the installed release of NxDI or NxD. Two SDKs may share one."""
    release = survey.release(library) or ()
    return [each for each in sdks.SDKS if (each.nxdi if library == NXDI else each.nxd) == release]


def _verdict_on_sdk(library: str, candidates: list[sdks.Sdk]) -> Finding:
    name = " or ".join(each.name for each in candidates) or "of an unknown release"
    if library == NXD and sdks.LAST_WITH_NXD in candidates:
        remedy = "Run `vllm-neuron verify MODEL` before you rely on it."
        return Finding("SDK", "warning", f"SDK {name} has not been tested", remedy)
    if name not in _TESTED_SDKS:
        detail = f"SDK {name} has not been tested"
    elif library == NXDI and candidates[0].runtime > sdks.MAIN.runtime:
        detail = f"AWS supports the NxDI of SDK {name} only on Trn2 and later"
    else:
        return Finding("SDK", "ok", f"SDK {name}")
    return Finding("SDK", "warning", detail, remedies.install_sdk())


def _compilers_sdk(survey: installed.InstalledPackages) -> sdks.Sdk | None:
    compiler = survey.release("neuronx-cc")
    return next((each for each in sdks.SDKS if each.compiler == compiler), None)


def _compiler() -> Iterator[Finding]:
    """Checks that the compiler, the library and nki are from one SDK, which pip does not ensure."""
    if environment.CPU_MODE.get():
        return
    survey = installed.current()
    compiler, nki = survey.release("neuronx-cc"), survey.release("nki")
    # _sdk has already reported a missing compiler, PyPI's placeholder and AWS's newer stack.
    if not compiler or compiler < (2, 0) or survey.newer_stack():
        return
    name, install = f"neuronx-cc {dotted(compiler)}", remedies.install_sdk()
    sdk, library = _compilers_sdk(survey), _library_of(survey)
    if not sdk:
        yield Finding("compiler", "warning", f"{name} is from an SDK that is not tested", install)
    elif library and sdk not in (_sdks_with(survey, library) or [sdk]):
        detail = f"{name} and {library} {survey.versions[library]} are from different SDKs"
        yield Finding("compiler", "warning", detail, install)
    if sdk and sdk.nki and nki != sdk.nki:
        found = f"{dotted(nki)} is installed" if nki else "it is not installed"
        detail = f"{name} goes with nki {dotted(sdk.nki)}, and {found}"
        yield Finding("nki", "problem" if nki else "warning", detail, install)
    elif nki and nki >= (0, 3) and library == NXDI:  # Static graphs use no kernels.
        detail = f"NxDI's kernels for nki {dotted(nki)} do not run on Inf2 or Trn1"
        yield Finding("nki", "warning", detail, remedies.install_sdk())
    elif nki:
        yield Finding("nki", "ok", survey.versions["nki"])


def _runtime() -> Iterator[Finding]:
    if environment.CPU_MODE.get():
        return
    survey, driver = installed.current(), hardware.driver_version()
    # Where the packages have to be replaced, the runtime must suit their replacement.
    advised = sdks.LAST_WITH_NXD if remedies.driver_is_too_new() else sdks.MAIN
    sdk = (None if survey.newer_stack() else _compilers_sdk(survey)) or advised
    remedy = remedies.install_runtime(sdk)
    try:
        release = runtime_library.version()
    except OSError as error:
        yield Finding("runtime", "problem", f"its library cannot be loaded ({error})", remedy)
        return
    name = f"libnrt {dotted(release)}"
    if conflict := sdks.conflict(driver, release):
        yield Finding("runtime", "problem", f"{name} cannot start, because {conflict}", remedy)
    elif release >= _FIRST_SYNCHRONOUS_RUNTIME:
        if remedies.driver_is_too_new():
            remedy = remedies.CHANGE_DRIVER
        elif sdk.runtime >= _FIRST_SYNCHRONOUS_RUNTIME:
            remedy = f"{remedies.install_runtime(sdks.MAIN)} {remedies.install_sdk()}"
        detail = f"{name} has no implicit asynchronous mode, so steps cannot overlap"
        yield Finding("runtime", "warning", detail, remedy)
    elif release[:2] != sdk.runtime[:2]:
        age = "older" if release < sdk.runtime else "newer"
        yield Finding("runtime", "warning", f"{name} is {age} than the compiler's SDK", remedy)
    else:
        yield Finding("runtime", "ok", name)


def _vllm() -> Iterator[Finding]:
    remedy = f"pip install vllm=={releases.TESTED[2]}"
    if not (version := installed.version("vllm")):
        yield Finding("vLLM", "problem", "it is not installed", remedy)
    elif warning := releases.verdict(version):
        yield Finding("vLLM", "warning", warning, remedy)
    elif version == "0.9.2" and (installed.here().release("transformers") or (0, 0)) > (4, 53):
        remedy = "pip install transformers==4.53.3"
        yield Finding("vLLM", "problem", "0.9.2 fails beside this transformers", remedy)
    else:
        yield Finding("vLLM", "ok", version)


def _plugins() -> Iterator[Finding]:
    package_folder = Path(vllm_neuron.__file__).parent
    # AWS's package has had our version numbers too, but it has no command of this name.
    other_versions = {
        each.version
        for each in importlib.metadata.distributions(name="vllm-neuron")
        if not each.entry_points.select(group="console_scripts", name="vllm-neuron")
    }
    if other_versions or (package_folder / "worker").is_dir():
        where = ", ".join(other_versions) or package_folder / "worker"
        detail = f"AWS's package of the same name is installed too ({where})"
        remedy = "Run `pip uninstall vllm-neuron` until it finds none, then install this one again."
        yield Finding("plugin", "problem", detail, remedy)
    else:
        yield Finding("plugin", "ok", f"vllm-neuron {vllm_neuron.__version__}")
    for each in importlib.metadata.entry_points(group="vllm.platform_plugins"):
        if each.value != "vllm_neuron:register":
            remedy = "vLLM takes one platform. Uninstall the other, or set VLLM_PLUGINS=neuron."
            detail = f"another platform is installed: {each.value}"
            yield Finding("plugin", "warning", detail, remedy)
    if "neuron" not in os.environ.get("VLLM_PLUGINS", "neuron").split(","):
        yield Finding("plugin", "problem", "VLLM_PLUGINS leaves it out", "Add neuron to that list.")


def _settings() -> Iterator[Finding]:
    for variable in environment.VARIABLES:
        variable.get()
    flags.refuse_variables()
    chip.refuse_unsafe_variables()
    root = default_root()
    if Store(root).is_writable():
        yield Finding("cache", "ok", str(root))
    else:
        remedy = "To keep new builds, set VLLM_CACHE_ROOT."
        yield Finding("cache", "warning", f"{root} is read-only", remedy)
