"""Accepts the arguments of earlier Neuron backends, which this vLLM may no longer have."""

from __future__ import annotations

import argparse
import inspect
import json
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_neuron.patches import defaults
from vllm_neuron.patches.wrapping import around, needed_by

_OVERRIDES = "override_neuron_config"
_SPECULATIVE = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "speculative_max_model_len": "max_model_len",
}
# vLLM merges these into speculative_config only after we have read that.
_SHORT_SPECULATIVE = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_WITHOUT_EFFECT = "use_v2_block_manager", "swap_space", "max_seq_len_to_capture"
_OLD = (_OVERRIDES, "device", *_SPECULATIVE, *_WITHOUT_EFFECT)


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def accept_keywords() -> None:
    """Makes EngineArgs accept the old keywords.

    The platform calls this as it loads. vLLM loads its general plugins too late, after EngineArgs
    has refused an unknown keyword.
    """
    _after_import("vllm.engine.arg_utils", _patch_engine_args)
    _after_import("vllm.entrypoints.llm", _mark_llm_defaults)


def accept_flags(parser: argparse.ArgumentParser) -> None:
    flags: dict[str, dict[str, Any]] = {
        "--override-neuron-config": {"type": _dictionary, "help": "The Neuron library's settings."},
        "--device": {},
        "--use-v2-block-manager": {"action": "store_true", "default": None},
        "--swap-space": {"type": float},
        "--speculative-model": {},
        "--num-speculative-tokens": {"type": int},
        "--speculative-max-model-len": {"type": int},
        # The chart passes this to every image. vLLM 0.9.2 lacks it, and here it fetches nothing.
        "--allowed-media-domains": {"nargs": "+"},
    }
    known = parser._option_string_actions
    for flag, options in flags.items():
        if flag not in known:
            options.setdefault("help", argparse.SUPPRESS)
            parser.add_argument(flag, **options)
    known["--block-size"].choices = None  # Older scripts pass the model's length as the size.
    known["--block-size"].type = int
    if "--async-scheduling" in known:
        known["--async-scheduling"].default = None


def _dictionary(text: str) -> Any:
    """Parses JSON, or the older form ``a=1,b=2``."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    return {key.strip(): int(value) for key, value in (item.split("=") for item in text.split(","))}


def _patch_engine_args(module: Any) -> None:
    fields = module.EngineArgs.__dataclass_fields__
    missing = [name for name in _OLD if name not in fields]

    def translate(original: Any, args: Any, *rest: Any, **keywords: Any) -> None:
        old = {name: keywords.pop(name, None) for name in missing}
        if "async_scheduling" in fields:  # 0.13's default of False would hide the user's False.
            keywords.setdefault("async_scheduling", None)
        for name in defaults.NAMES:
            keywords.setdefault(name, defaults.marked(getattr(module.EngineArgs, name)))
        original(args, *rest, **keywords)
        apply_old(args, old)

    for owner in module.EngineArgs, module.AsyncEngineArgs:
        around(owner, "__init__")(translate)
    from_cli_args = module.EngineArgs.from_cli_args.__func__

    def from_flags(owner: Any, namespace: argparse.Namespace) -> Any:
        args = from_cli_args(owner, namespace)
        apply_old(args, {name: getattr(namespace, name, None) for name in missing})
        # This flag belongs to the server, but its adapters decide which tables the graphs need.
        named = getattr(namespace, "lora_modules", None) or ()
        args.lora_modules = {each.name: each.path for each in named}
        return args

    module.EngineArgs.from_cli_args = classmethod(from_flags)

    @around(module.EngineArgs, "add_cli_args")
    def _(original: Any, parser: argparse.ArgumentParser) -> Any:
        parser = original(parser)
        marks = {name: defaults.marked(parser.get_default(name)) for name in defaults.NAMES}
        parser.set_defaults(**marks)
        return parser

    module.EngineArgs.add_cli_args = staticmethod(module.EngineArgs.add_cli_args)


def _mark_llm_defaults(module: Any) -> None:
    """LLM has defaults of its own, and hands them to EngineArgs as if the user had."""
    keywords = inspect.unwrap(module.LLM.__init__).__kwdefaults__
    for name in keywords.keys() & defaults.NAMES:
        keywords[name] = defaults.marked(keywords[name])


def apply_old(args: Any, old: dict[str, Any]) -> None:
    """Moves the values of the old arguments to where this vLLM keeps them."""
    if old.get("device") not in (None, "auto", "neuron", "cpu"):
        raise ValueError(f"--device ({old['device']}) is not supported on Neuron. Remove the flag.")
    if getattr(args, "runner", None) == "embedding":  # NeMo passes the older name of the task.
        args.runner = "pooling"
    if old.get(_OVERRIDES):
        additional = dict(args.additional_config or {})
        if _OVERRIDES in additional:
            raise ValueError(f"{_OVERRIDES} is given twice. Keep the one in additional_config.")
        args.additional_config = additional | {_OVERRIDES: old[_OVERRIDES]}
    if flat := {key: old[name] for name, key in _SPECULATIVE.items() if old.get(name)}:
        args.speculative_config = flat | (args.speculative_config or {})
    for name, key in _SHORT_SPECULATIVE.items():
        value, config = getattr(args, name, None), args.speculative_config or {}
        if value is not None and key not in config:  # vLLM refuses a key that is given twice.
            args.speculative_config = config | {key: value}
            setattr(args, name, None)


def _after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Calls ``patch`` with the module ``name`` as soon as that module has been imported.

    vLLM loads its platform in the middle of importing ``name``, which is too late for an import
    hook. But Python makes a module an attribute of its package once it has run, and this waits
    for that assignment.
    """
    package_name, _, child = name.rpartition(".")
    __import__(package_name)
    package = sys.modules[package_name]
    if child in vars(package):
        patch(vars(package)[child])
        return

    class Waiting(ModuleType):
        def __setattr__(self, attribute: str, value: Any) -> None:
            super().__setattr__(attribute, value)
            if attribute == child:
                super().__setattr__("__class__", ModuleType)
                patch(value)

    package.__class__ = Waiting
