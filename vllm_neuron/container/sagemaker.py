"""Turns SageMaker's model folder and variables into the arguments of `vllm serve`.

vLLM's own parser says what each flag takes. The text of a value cannot: `false` turns a switch off,
but it is also a valid name for a model.
"""

from __future__ import annotations

import argparse
import difflib
import functools
import itertools
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from vllm_neuron.container.health import read_config
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.settings import environment

PREFIX = "SM_VLLM_"
PORT = "8080"
MODEL_FOLDER = "/opt/ml/model"
BUILD_FOLDER = "neuron-build"  # Inside the model's folder.

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


def translate(words: list[str], variables: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Returns the server's arguments and its environment.

    ``words`` are the arguments after `serve`. SageMaker passes none, and any that a user passes win
    over the variables.
    """
    # Deployment templates often cannot leave a variable out, so an empty one counts as unset.
    given = {name: value for name, value in variables.items() if value}
    # vLLM's SageMaker routes read the same variable.
    folder = Path(given.get("SAGEMAKER_MODEL_PATH", MODEL_FOLDER))
    _require_readable(folder)
    model = given.pop(f"{PREFIX}MODEL", None)
    if words and not words[0].startswith("-"):
        model, *words = words
    model = model or _packed_model(folder) or given.get("HF_MODEL_ID")
    if not model and f"{PREFIX}CONFIG" not in given and "--config" not in words:
        raise UnsupportedError(
            f"There is no model to serve: {folder} has no config.json. Put the model's files at "
            f"the top of the archive, or set {PREFIX}MODEL or HF_MODEL_ID."
        )
    if model and model.startswith("-"):
        raise UnsupportedError(f"The model is {model!r}, which vLLM would take for a flag.")

    # In an inference pipeline, SageMaker chooses each container's port.
    port = given.get("SAGEMAKER_BIND_TO_PORT") or given.get(f"{PREFIX}PORT", PORT)
    given[f"{PREFIX}PORT"] = port
    arguments = [model] if model else []
    for name in sorted(given):
        if name.startswith(PREFIX):
            arguments += _arguments_for(name, given[name])
    _refuse_key([*arguments, *words], given)
    return [*arguments, *words], {**variables, **_build_variable(model, folder, given)}


def _refuse_key(words: list[str], variables: Mapping[str, str]) -> None:
    """With a key, the endpoint would pass its health checks and then refuse every request."""
    flags = {word.partition("=")[0].replace("_", "-") for word in words}
    files = [path for flag, path in itertools.pairwise(words) if flag == "--config"]
    in_a_file = any(read_config(path).get("api_key") for path in files)
    if "VLLM_API_KEY" in variables or "--api-key" in flags or in_a_file:
        raise UnsupportedError(
            "An API key is set, but SageMaker sends none to /invocations, so every request would "
            f"be refused. Remove VLLM_API_KEY, {PREFIX}API_KEY or --api-key. On SageMaker, IAM "
            "decides who may call the endpoint."
        )


def _packed_model(folder: Path) -> str | None:
    """Returns the folder if it holds a model. It may hold only the build for a model of the Hub."""
    has_model = any((folder / name).is_file() for name in ("config.json", "params.json"))
    return str(folder) if has_model else None


def _require_readable(folder: Path) -> None:
    """Explains the failure that an image which does not run as root can meet on SageMaker."""
    if not os.path.exists(folder):
        return
    # The folder comes first, since nothing in it can be listed if it is closed.
    if os.access(folder, os.R_OK | os.X_OK):
        packed = *folder.glob("*.json"), *folder.glob("*.safetensors"), folder / BUILD_FOLDER
        closed = [path for path in packed if path.exists() and not os.access(path, os.R_OK)]
    else:
        closed = [folder]
    if closed:
        raise UnsupportedError(
            f"User {os.getuid()} cannot read {closed[0]}. SageMaker expects a container to run as "
            "root, so build the image with --build-arg RUN_AS=0."
        )


def _build_variable(model: str | None, folder: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Returns NEURON_COMPILED_ARTIFACTS for a build that came with the model, if there is one."""
    is_cpu = given.get(environment.CPU_MODE.name, "0").strip().lower() not in ("", "0", "false")
    if is_cpu or environment.ARTIFACTS.name in given:
        return {}
    for parent in [Path(model), folder] if model else [folder]:
        # The server would try to compile into an empty folder, and this one is read-only.
        if any((build := parent / BUILD_FOLDER).glob("*")):
            return {environment.ARTIFACTS.name: str(build)}
    if environment.SHARED_CACHE.name not in given:
        print(
            f"Warning: {folder / BUILD_FOLDER} holds no build, so the server may have to compile. "
            "That takes longer than the 8 minutes that SageMaker allows a start by default. "
            "See docs/containers.md.",
            file=sys.stderr,
        )
    return {}


def _arguments_for(name: str, value: str) -> list[str]:
    """Returns the arguments that one variable stands for. Errors never quote a possible secret."""
    flag = "--" + name.removeprefix(PREFIX).lower().replace("_", "-")
    actions = _actions()
    if flag not in actions or flag == "--help":
        close = difflib.get_close_matches(flag, list(actions), n=1, cutoff=0.8)
        remedy = f"Did you mean {_variable_for(close[0])}?" if close else "Remove it."
        raise UnsupportedError(f"{name} is set, but `vllm serve` has no flag {flag}. {remedy}")
    action = actions[flag]
    if action.nargs == 0:
        return _switch(name, flag, value, action)
    if action.nargs == "?" and value.lower() in ("true", "false"):
        return [flag] if value.lower() == "true" else []
    if flag == "--config":  # vLLM looks for this flag as a word of its own.
        return [flag, value]
    if isinstance(action, argparse._AppendAction):
        return [f"{flag}={each}" for each in _several(name, value)]
    values = [value] if action.nargs in (None, "?") else _several(name, value)
    if len(values) <= 1:  # After an equals sign, a value can begin with a dash.
        return [f"{flag}={each}" for each in values]
    if any(each.startswith("-") for each in values):
        raise UnsupportedError(
            f"One of the values in {name} begins with a dash, so vLLM would take it for a flag. "
            "Such a value works only as the flag's single value."
        )
    return [flag, *values]


def _switch(name: str, flag: str, value: str, action: argparse.Action) -> list[str]:
    is_on = _SWITCHES.get(value.strip().lower())
    if is_on is None:
        raise UnsupportedError(f"{name} is a switch. Set it to true or false.")
    if is_on:
        return [flag]
    # Some switches are on by default, so leaving the flag out would not turn them off.
    effect = _effect(action, flag)
    return [each for each in action.option_strings if _effect(action, each) != effect][:1]


def _effect(switch: argparse.Action, flag: str) -> argparse.Namespace:
    """Returns what a flag sets. Releases differ in how they spell a switch's opposite."""
    switch(argparse.ArgumentParser(), namespace := argparse.Namespace(), None, flag)
    return namespace


def _several(name: str, value: str) -> list[str]:
    """Returns the items of a JSON array. Any other text is one value, spaces and all."""
    if not value.lstrip().startswith("["):
        return [value]
    try:
        items = json.loads(value)
    except ValueError as error:
        raise UnsupportedError(
            f'{name} begins with "[", but is not a JSON array such as ["a", "b"]: {error}.'
        ) from error
    return [each if isinstance(each, str) else json.dumps(each) for each in items]


def _variable_for(flag: str) -> str:
    return PREFIX + flag.lstrip("-").upper().replace("-", "_")


@functools.cache
def _actions() -> dict[str, argparse.Action]:
    """Returns the action behind each flag of the installed vLLM's `serve`."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    from vllm_neuron.compat import versions

    parser = ServeSubcommand().subparser_init(versions.argument_parser()().add_subparsers())
    return dict(parser._option_string_actions)
