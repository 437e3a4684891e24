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
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.table import FRAMEWORKS, NXDI
from vllm_neuron.machine import hardware, runtime_library
from vllm_neuron.settings import environment, flags

DRIVER = Path("/sys/module/neuron/version")
# Maps each release of NxDI to the Neuron SDK that it belongs to.
_SDKS = {(0, 5): "2.25", (0, 6): "2.26", (0, 7): "2.27", (0, 8): "2.28", (0, 9): "2.29"}
_TESTED_NXDI = (0, 5), (0, 8), (0, 9)
_INSTALL = installed.install_command(NXDI)
# Maps each release of NxDI to the compiler of the same SDK.
_COMPILERS = {(0, 5): (2, 20), (0, 6): (2, 21), (0, 7): (2, 22), (0, 8): (2, 23), (0, 9): (2, 24)}
# These two map each release of the compiler to the runtime library and to the nki package of the
# same SDK.
_RUNTIMES = {
    (2, 20): (2, 27, 23),
    (2, 21): (2, 28, 23),
    (2, 22): (2, 29, 40),
    (2, 23): (2, 30, 51),
    (2, 24): (2, 31, 24),
}
_NKI = {(2, 22): (0, 1), (2, 23): (0, 2), (2, 24): (0, 3)}
_MAIN_COMPILER = 2, 23
_FIRST_SYNCHRONOUS_RUNTIME = 2, 33  # This is the runtime library of SDK 2.31.
_USE_228 = "Install SDK 2.28 (NxDI 0.8), the last for Inf2 and Trn1."


class Finding(NamedTuple):
    subject: str
    status: str  # "ok", "warning" or "problem"
    detail: str
    remedy: str = ""


def examine() -> Report:
    findings: list[Finding] = []
    for subject, check in {
        "devices": _devices,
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
    rows = [
        (each.subject, each.status, f"{each.detail}\n{each.remedy}".strip()) for each in findings
    ]
    data = {"findings": [each._asdict() for each in findings]}
    return Report(
        data, [table(("", "", ""), rows)], all(each.status != "problem" for each in findings)
    )


def _devices() -> Iterator[Finding]:
    chips = hardware.chips()
    if environment.CPU_MODE.get():
        yield Finding("devices", "ok", "CPU mode is on, and needs none")
        return
    if not chips:
        remedy = "Install aws-neuronx-dkms, or give the container --device /dev/neuron0. "
        yield Finding(
            "devices",
            "problem",
            "no /dev/neuron*",
            remedy + "Elsewhere, set VLLM_NEURON_CPU_MODE=1.",
        )
        return
    cores, visible = hardware.installed_cores(), hardware.visible_cores() or []
    name = hardware.chip_name() or "Neuron"
    yield Finding("devices", "ok", f"{len(chips)} x {name}, {cores} cores, {len(visible)} visible")
    if visible and max(visible) >= cores:
        remedy = f"Keep NEURON_RT_VISIBLE_CORES within 0-{cores - 1}."
        yield Finding("cores", "problem", f"core {max(visible)} does not exist", remedy)
    if hardware.target() != "trn1":
        remedy = "For Trn2 and later, use AWS's own plugin."
        yield Finding("devices", "warning", f"the target is {hardware.target()}", remedy)
    if inaccessible := [
        chip for chip in chips if not os.access(hardware.DEV / chip, os.R_OK | os.W_OK)
    ]:
        remedy = "Add this user to the group that owns the device files."
        yield Finding("devices", "problem", f"no access to {', '.join(inaccessible)}", remedy)
    if DRIVER.is_file():
        yield Finding("driver", "ok", DRIVER.read_text().strip())
    else:
        yield Finding(
            "driver", "warning", "its version cannot be read", "Check `modinfo neuron` on the host."
        )


def _sdk() -> Iterator[Finding]:
    survey = installed.current()
    yield Finding("packages", "ok", str(survey))
    if environment.CPU_MODE.get():
        return
    libraries = {entry.distribution: name for name, entry in FRAMEWORKS.items()}
    placeholders = [
        name
        for name, framework in libraries.items()
        if name in survey.versions and framework not in survey.frameworks
    ]
    placeholders += [
        name
        for name in ("torch-neuronx", "neuronx-cc", "libneuronxla")
        if (survey.release(name) or (2, 0)) < (1, 13)
    ]
    for name in placeholders:
        yield Finding(
            name, "problem", "it is PyPI's placeholder", f"pip uninstall {name}; {_INSTALL}"
        )
    if not survey.frameworks:
        yield Finding(
            "SDK", "problem", "no framework is installed", f"{_INSTALL}, or set VLLM_NEURON_PYTHON."
        )
        return
    yield Finding("frameworks", "ok", ", ".join(survey.frameworks))
    if "neuronx-cc" not in survey.versions:
        yield Finding("neuronx-cc", "problem", "the compiler is not installed", _INSTALL)
    if conflict := survey.conflict():
        yield Finding("SDK", "problem", conflict, installed.SEPARATE_ENVIRONMENT_HINT)
    if NXDI in survey.frameworks and (release := survey.release(NXDI)):
        name = f"SDK {_SDKS.get(release, 'unknown')}"
        if release not in _TESTED_NXDI:
            yield Finding("SDK", "warning", f"{name} has not been tested", _USE_228)
        elif release > (0, 8):
            yield Finding("SDK", "warning", f"AWS supports {name} on Trn2 and later", _USE_228)
        else:
            yield Finding("SDK", "ok", name)


def _compiler() -> Iterator[Finding]:
    """Checks that the compiler, NxDI and nki come from the same SDK, which pip does not ensure."""
    if environment.CPU_MODE.get():
        return
    survey = installed.current()
    compiler, nki = survey.release("neuronx-cc"), survey.release("nki")
    # _sdk has already reported a missing compiler or PyPI's placeholder.
    if not compiler or compiler < (2, 0):
        return
    name = f"neuronx-cc {_dotted(compiler)}"
    nxdi = survey.release(NXDI) if NXDI in survey.frameworks else None
    if compiler not in _RUNTIMES:
        yield Finding("compiler", "warning", f"{name} is from an SDK that is not tested", _INSTALL)
    elif nxdi and compiler != _COMPILERS.get(nxdi, compiler):
        detail = f"{name} and NxDI {_dotted(nxdi)} are from different SDKs"
        yield Finding("compiler", "warning", detail, _INSTALL)
    wanted = _NKI.get(compiler)
    if wanted and nki != wanted:
        found = f"{_dotted(nki)} is installed" if nki else "it is not installed"
        detail = f"{name} goes with nki {_dotted(wanted)}, and {found}"
        yield Finding("nki", "problem" if nki else "warning", detail, _INSTALL)
    elif nki and nki >= (0, 3):
        detail = f"the kernels of nki {_dotted(nki)} do not run on Inf2 or Trn1"
        yield Finding("nki", "warning", detail, _INSTALL)
    elif nki:
        yield Finding("nki", "ok", survey.versions["nki"])


def _runtime() -> Iterator[Finding]:
    if environment.CPU_MODE.get():
        return
    compiler = installed.current().release("neuronx-cc") or _MAIN_COMPILER
    wanted = _RUNTIMES.get(compiler, _RUNTIMES[_MAIN_COMPILER])
    remedy = f"Install aws-neuronx-runtime-lib {_dotted(wanted)} with apt or dnf."
    try:
        release = runtime_library.version()
    except OSError as error:
        yield Finding("runtime", "problem", f"its library cannot be loaded ({error})", remedy)
        return
    name = f"libnrt {_dotted(release)}"
    if release >= _FIRST_SYNCHRONOUS_RUNTIME:
        detail = f"{name} ignores NxDI's asynchronous mode, so steps cannot overlap"
        yield Finding("runtime", "warning", detail, remedy)
    elif release[:2] != wanted[:2]:
        age = "older" if release < wanted else "newer"
        yield Finding("runtime", "warning", f"{name} is {age} than the compiler's SDK", remedy)
    else:
        yield Finding("runtime", "ok", name)


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def _vllm() -> Iterator[Finding]:
    remedy = f"pip install vllm=={releases.TESTED[2]}"
    if not (version := installed.version("vllm")):
        yield Finding("vLLM", "problem", "it is not installed", remedy)
    elif warning := releases.verdict(version):
        yield Finding("vLLM", "warning", warning, remedy)
    elif version == "0.9.2" and (installed.here().release("transformers") or (0, 0)) > (4, 53):
        yield Finding(
            "vLLM",
            "problem",
            "0.9.2 fails beside this transformers",
            "pip install transformers==4.53.3",
        )
    else:
        yield Finding("vLLM", "ok", version)


def _plugins() -> Iterator[Finding]:
    package_folder = Path(vllm_neuron.__file__).parent
    other_versions = {each.version for each in importlib.metadata.distributions(name="vllm-neuron")}
    other_versions.discard(vllm_neuron.__version__)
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
            yield Finding(
                "plugin", "warning", f"another platform is installed: {each.value}", remedy
            )
    if "neuron" not in os.environ.get("VLLM_PLUGINS", "neuron").split(","):
        yield Finding("plugin", "problem", "VLLM_PLUGINS leaves it out", "Add neuron to that list.")


def _settings() -> Iterator[Finding]:
    for variable in environment.VARIABLES:
        variable.get()
    flags.refuse_variables()
    root = default_root()
    if Store(root).is_writable():
        yield Finding("cache", "ok", str(root))
    else:
        yield Finding(
            "cache", "warning", f"{root} is read-only", "To keep new builds, set VLLM_CACHE_ROOT."
        )
