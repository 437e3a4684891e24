"""What a bug report needs to say about this machine and this command, without any secrets."""

from __future__ import annotations

import logging
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import vllm_neuron
from vllm_neuron.builds.manifest import DamagedError, Manifest
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import installed
from vllm_neuron.machine import hardware, instances, runtime_library, sdks

HIDDEN = "<hidden>"
_PREFIXES = "NEURON_", "VLLM_NEURON_", "NXD_", "XLA_"
_OTHER_VARIABLES = "BASE_COMPILE_WORK_DIR", "VLLM_CACHE_ROOT", "VLLM_PLUGINS", "VLLM_USE_V1"
_SECRET_VARIABLE = re.compile(r"TOKEN$|KEY(_ID)?$|SECRET|PASSWORD|CREDENTIAL")
# This matches vLLM's --api-key and --hf-token, with either separator, and their abbreviations.
_SECRET_FLAG = re.compile(r"--(api[-_]k|hf[-_]t)")
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)\S+")


def machine() -> dict[str, Any]:
    try:
        survey = installed.current()
        sdk = {"sdk_python": survey.python, **survey.versions}
    except UnsupportedError as error:  # The interpreter that VLLM_NEURON_PYTHON names is unusable.
        sdk = {"sdk_error": str(error)}
    return {
        "chips": hardware.chips(),
        "chip": hardware.chip_name(),
        "instances": list(instances.like_this_machine()),
        "cpu": platform.machine(),
        "host_cores": len(os.sched_getaffinity(0)),
        "host_bytes": hardware.host_bytes(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "driver": sdks.dotted(hardware.driver_version() or ()) or None,
        "runtime_library": _runtime_library(),
        "vllm": installed.version("vllm"),
        "vllm-neuron": vllm_neuron.__version__,
        "engine_torch": installed.version("torch"),
        "engine_transformers": installed.version("transformers"),
        **sdk,
    }


def _runtime_library() -> str | None:
    try:
        return sdks.dotted(runtime_library.version())
    except OSError:  # A machine without a device usually has no runtime library.
        return None


def variables() -> dict[str, str]:
    """Returns the environment variables that affect Neuron or this backend, with secrets hidden."""
    return {
        name: HIDDEN if _is_secret(name) else value
        for name, value in sorted(os.environ.items())
        if name.startswith(_PREFIXES) or name in (*_OTHER_VARIABLES, *hardware.COMPILER_VARIABLES)
    }


def _is_secret(name: str) -> bool:
    return name not in hardware.COMPILER_VARIABLES and bool(_SECRET_VARIABLE.search(name))


def command_line(words: list[str]) -> list[str]:
    """Returns the `verify` command with these arguments, with API keys and tokens hidden."""
    shown, is_secret = [], False
    for word in words:
        if word.startswith("--"):
            flag, equals, _ = word.partition("=")
            is_secret = bool(_SECRET_FLAG.match(flag))
            shown.append(f"{flag}={HIDDEN}" if is_secret and equals else word)
        else:
            shown.append(HIDDEN if is_secret else word)
    return ["vllm-neuron", "verify", *shown]


def without_logins(value: Any) -> Any:
    """Returns a copy of a report in which each URL's login and query string are hidden."""
    if isinstance(value, dict):
        return {key: without_logins(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_logins(each) for each in value]
    if isinstance(value, str):
        return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, value))
    return value


def build(folder: str) -> dict[str, Any]:
    """Describes the build in ``folder`` from its manifest."""
    described = {"id": Path(folder).name, "folder": folder}
    try:
        manifest = Manifest.read(Path(folder))
    except DamagedError as error:  # A build by one of AWS's backends has no manifest.
        return {**described, "fields": None, "problem": str(error)}
    return {**described, "created": manifest.created, "fields": manifest.fields}


@contextmanager
def recording(lines: list[str]) -> Iterator[None]:
    """Appends this backend's log messages to ``lines`` while the context is open.

    They show how far a start got, and which steps it took.
    """

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(self.format(record))

    recorder, logger = Recorder(), logging.getLogger("vllm_neuron")
    recorder.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(recorder)
    try:
        yield
    finally:
        logger.removeHandler(recorder)
