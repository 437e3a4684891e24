"""The `compile` command, and the parsing of `vllm serve` flags that `verify` also uses."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import vllm_neuron
from vllm_neuron.cli.output import Report
from vllm_neuron.machine.interpreter import temporary_variables


def engine_arguments(words: list[str]) -> Any:
    """Parses a model and the flags of `vllm serve` into EngineArgs, with vLLM's own parser."""
    if not words:
        raise ValueError("Name a model, and any flags of `vllm serve`.")
    os.environ[vllm_neuron._CLAIMED] = "1"
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand

    from vllm_neuron.compat import versions

    parser = versions.argument_parser()(prog="vllm-neuron")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    flags = parser.parse_args(["serve", *words])
    flags.model = flags.model_tag or flags.model
    return EngineArgs.from_cli_args(flags)


def resolved(words: list[str]) -> Any:
    """Returns the VllmConfig for these flags, as if this machine had all the cores they need."""
    arguments = engine_arguments(words)
    with temporary_variables({"NEURON_RT_VISIBLE_CORES": "0-1023"}):
        return arguments.create_engine_config()


def compile_only(words: list[str], wants_newest: bool = False) -> Report:
    """Compiles the builds that `vllm serve` would need with these flags, and loads nothing."""
    config = resolved(words)
    from vllm_neuron.builds.loader import UPGRADE, BuildLoader
    from vllm_neuron.device.spec import Spec
    from vllm_neuron.engine.runner import downloaded
    from vllm_neuron.engine.startup import Startup
    from vllm_neuron.settings import environment, load_options
    from vllm_neuron.settings.resolve import user_args_of

    if environment.CPU_MODE.get():
        raise ValueError("CPU mode compiles nothing. Unset VLLM_NEURON_CPU_MODE.")
    folders: list[str] = []
    lines: list[str] = []
    steps, failures, sources = [], [], Counter[str]()
    is_outdated = False
    last: Spec | None = None
    # A pipeline's last stage comes first, because the others follow it if it falls back.
    for spec in reversed(downloaded(config, will_load=False).by_stage()):
        chosen = replace(load_options.read(spec.stage), may_compile=True, wants_newest=wants_newest)
        with closing(BuildLoader(chosen)) as loader:
            has_folder = chosen.artifacts and not loader.outdated
            if not (has_folder or chosen.shared or loader.store.is_writable()):
                raise ValueError(f"{chosen.cache} is read-only. Set VLLM_CACHE_ROOT.")
            startup = Startup(loader, spec.following(last or spec), user_args_of(config))
            startup.compile()
        last = last or startup.spec
        is_outdated |= bool(loader.outdated)
        verb = "Compiled" if "compiled" in loader.store.sources else "Already built"
        folders[:0] = startup.report.builds
        lines[:0] = [f"{verb}: {each}" for each in startup.report.builds]
        steps += startup.report.fallbacks
        failures += loader.store.shared.failures if loader.store.shared else []
        sources.update(loader.store.sources)
    data: dict[str, Any] = {"builds": folders, "sources": sources, "upload_failures": failures}
    data["fallbacks"] = list(map(asdict, steps))
    lines += [f"Fallback: {step}" for step in steps]
    lines += [f"NEURON_COMPILED_ARTIFACTS has only an outdated build. {UPGRADE}"] * is_outdated
    return Report(data, [*lines, *failures], ok=not failures)
