"""Spells an engine argument as the user wrote it, for the messages that refuse it."""

from __future__ import annotations

import shlex
import sys
from typing import Any

# vLLM's short spellings of the flags that we may refuse.
_SHORT = {
    "-dc": "--diffusion-config",
    "-dpb": "--data-parallel-backend",
    "-n": "--nnodes",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
}
_LONGEST_VALUE = 80


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: Any) -> str:
    """Returns the words of the command line that gave the argument ``name`` this value.

    An argument from a YAML file or from Python is spelt as it would be on a command line.
    """
    flag = flag_of(name)
    is_switch, is_plain = isinstance(value, bool), isinstance(value, (str, int, float))
    words = sys.argv[1:]
    for at in reversed(range(len(words))):  # If a flag is repeated, the last one counts.
        head, equals, text = words[at].partition("=")
        stem = head.partition(".")[0]  # vLLM takes one key of a JSON value as --flag.key.
        if _SHORT.get(stem, stem.replace("_", "-")) != flag:
            continue
        if not (equals or is_switch):
            text = "".join(words[at + 1 : at + 2])
        # A program's own command line may use the flag's name for something else.
        if is_switch or not is_plain or _spells(text, value):
            return _joined(head, equals or " ", text)
    return _joined(flag, " ", str(value) if is_plain and not is_switch else "")


def _spells(text: str, value: Any) -> bool:
    try:
        return text.lower() == value.lower() if isinstance(value, str) else float(text) == value
    except ValueError:
        return text[:1].isdecimal()  # vLLM reads sizes such as 2k.


def _joined(flag: str, separator: str, text: str) -> str:
    text = " ".join(text.split())
    if len(text) > _LONGEST_VALUE:
        text = text[:_LONGEST_VALUE] + "..."
    return f"{flag}{separator}{shlex.quote(text)}" if text else flag
