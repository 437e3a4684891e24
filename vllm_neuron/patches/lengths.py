"""Adds to a server's refusal of a long request that we cut the length, and how to choose it.

vLLM would give our length as the model's own.
"""

from __future__ import annotations

import re
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.patches.wrapping import around, needed_by
from vllm_neuron.settings.resolve import CUT_KEY

_ABOUT_LENGTH = re.compile(r"(context|model) length|max_model_len")


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def install() -> None:
    from vllm.engine.arg_utils import AsyncEngineArgs

    @around(AsyncEngineArgs, "create_engine_config")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        if note := config.additional_config.get(CUT_KEY):
            _add_to_errors(note)
        return config


def _add_to_errors(note: str) -> None:
    @around(versions.error_class(), "__init__")
    def _(original: Any, error: Any, **fields: Any) -> None:
        text = fields.get("message", "")
        if _ABOUT_LENGTH.search(text) and note not in text:
            fields["message"] = f"{text} {note}"
        original(error, **fields)
