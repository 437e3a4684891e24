"""Reads a launch line of `vllm serve`, with its variables, in any of vLLM's spellings.

vLLM takes longer to make its own parser than all the rest of `plan` takes. So this one is made of
the same class and of EngineArgs' fields alone, and the HTTP server's flags are only passed on.
"""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import json
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from vllm.engine import arg_utils

from vllm_neuron.compat import versions
from vllm_neuron.patches import spellings
from vllm_neuron.settings.flag_names import flag_of

FIELDS = {each.name: each for each in dataclasses.fields(arg_utils.AsyncEngineArgs)}
_ALIASES = dict(
    each.split("=")
    for each in """
    api_server_count=-asc attention_config=-ac compilation_config=-cc data_parallel_address=-dpa
    data_parallel_backend=-dpb data_parallel_external_lb=-dpe data_parallel_hybrid_lb=-dph
    data_parallel_multi_port_external_lb=-dpm data_parallel_rank=-dpn data_parallel_rpc_port=-dpp
    data_parallel_size=-dp data_parallel_size_local=-dpl data_parallel_start_rank=-dpr
    decode_context_parallel_size=-dcp diffusion_config=-dc enable_expert_parallel=-ep nnodes=-n
    node_rank=-r pipeline_parallel_size=-pp prefill_context_parallel_size=-pcp quantization=-q
    speculative_config=-sc tensor_parallel_size=-tp
    gpu_memory_utilization=--device-memory-utilization
    """.split()
)
_POSITIVE = """
    block_size data_parallel_size gpu_memory_utilization kv_cache_memory_bytes max_loras
    max_model_len max_num_batched_tokens max_num_seqs nnodes pipeline_parallel_size
    tensor_parallel_size
""".split()
_GROUPS = """
    additional_config hf_overrides limit_mm_per_prompt mm_processor_kwargs speculative_config
""".split()
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=")
_ALIKE = 0.89  # No flag of the HTTP server is spelt this much like one of the engine.


@dataclass(frozen=True)
class Line:
    """What the user has typed. Flags have EngineArgs' names."""

    model: str
    flags: dict[str, Any] = field(default_factory=dict)
    server_flags: dict[str, Any] = field(default_factory=dict)  # With their values as typed.
    variables: dict[str, str] = field(default_factory=dict)


def parse(words: Sequence[str]) -> Line:
    words, variables = list(words), {}
    while words and _VARIABLE.match(words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    if len(words) > 1 and words[0].endswith("vllm") and words[1] == "serve":
        del words[:2]
    flags = vars(_Parser().parse_args(["serve", *words])) if words else {}
    flags = {name: value for name, value in flags.items() if value is not None}
    named, tagged = flags.pop("model", None), flags.pop("model_tag", None)
    if not (tagged or named):
        raise ValueError("Name a model, and any flags of `vllm serve`.")
    others = _server_flags(flags.pop("others"))
    del flags["serve"]
    for name in _POSITIVE:
        if flags.get(name, 1) <= 0:
            raise ValueError(f"{flag_of(name)} must be above 0.")
    for name in _GROUPS:
        if not isinstance(flags.get(name, {}), dict):
            raise ValueError(f"{flag_of(name)} takes a JSON object.")
    if flags.get("gpu_memory_utilization", 1) > 1:
        raise ValueError("--gpu-memory-utilization must be at most 1.")
    return Line(tagged or named, flags, others, variables)


class _Parser(versions.argument_parser()):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument("serve")
        for name, each in FIELDS.items():
            self.add_argument(flag_of(name), *_ALIASES.get(name, "").split(), **_options(each))
        spellings.accept_flags(self)

    def parse_known_args(self, words: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        namespace, others = super().parse_known_args(words, namespace)
        if others and not others[0].startswith("-"):
            namespace.model_tag = others.pop(0)
        namespace.others = others
        return namespace, []

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message[0].upper()}{message[1:]}.")


def _options(engine_field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Returns how argparse is to read a field of EngineArgs, judging by its annotation."""
    annotation = str(engine_field.type)
    kinds = set(re.findall(r"\w+", re.sub(r"'[^']*'(?!>)", "", annotation)))
    if "bool" in kinds and not kinds & {"str", "dict"}:
        return {"action": argparse.BooleanOptionalAction}
    is_whole = "int" in kinds or any(map(str.isdecimal, kinds))

    def value(text: str) -> Any:
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
        # For the length, these two mean "as long as fits".
        if text == "None" or (engine_field.name == "max_model_len" and text in ("auto", "-1")):
            return None
        if "dict" in kinds or "str" in kinds:
            return text
        if "float" in kinds:
            return float(text)
        return arg_utils.human_readable_int(text) if is_whole else text

    options: dict[str, Any] = {"type": value}
    if typing.get_origin(engine_field.type) is typing.Literal:
        options["choices"] = typing.get_args(engine_field.type)
    if kinds & {"list", "set", "tuple"} and "dict" not in kinds:
        options["nargs"] = "+"
    elif engine_field.name == "hf_token":
        options |= {"nargs": "?", "const": True}
    return options


def _server_flags(words: list[str]) -> dict[str, Any]:
    """Returns each flag's values as they were typed, or True for a flag that has none."""
    flags: dict[str, list[str]] = {}
    names = {alias: name for name, alias in _ALIASES.items()}
    for word in words:
        head, equals, text = word.partition("=")
        if word.startswith("-"):
            name = names.get(head) or head.removeprefix("--").replace("-", "_")
            alike = difflib.get_close_matches(name.removeprefix("no_"), FIELDS, 1, _ALIKE)
            if alike or name.startswith("_"):
                hint = "".join(f" Did you mean {flag_of(each)}?" for each in alike)
                raise ValueError(f"`vllm serve` has no flag {head}.{hint}")
            values = flags[name] = [text] * bool(equals)
        elif flags:
            values.append(word)
        else:
            raise ValueError(f"{word} follows no flag that takes it.")
    return {name: each[0] if len(each) == 1 else each or True for name, each in flags.items()}
