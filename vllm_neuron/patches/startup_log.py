"""Keeps out of the log the few lines of vLLM and PyTorch that mislead on Neuron.

Each is matched by its logger and its first words, so that nothing else is hidden. Where a hook of
the platform can remove a line's cause, platform.py uses that instead.
"""

from __future__ import annotations

import logging
import re

from vllm_neuron.patches.wrapping import needed_by

# vLLM says these of the class that stands in for the model, and of settings that we have yet to
# choose. Our own lines give the real ones.
_PROVISIONAL = "Resolved architecture|Using max model len|Chunked prefill is|Asynchronous sched"
_MISLEADING = {
    **dict.fromkeys(("vllm.config", "vllm.config.model"), _PROVISIONAL),
    # The second advises steps of a GPU's size, and ours always have room for the drafts.
    "vllm.config.vllm": rf"{_PROVISIONAL}|max_num_scheduled_tokens is set to \d+ based on the spec",
    # A scheduler of the user's own still gets its warning, before we extend it.
    "vllm.config.scheduler": rf"{_PROVISIONAL}|Using custom scheduler class \S* ?\S*[Nn]euron",
    # These packages only look for a GPU.
    "vllm.triton_utils.importing": "Triton is installed but 0 active|Triton not installed",
    "torch.utils.cpp_extension": "No CUDA runtime is found",
}


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def install() -> None:
    for name in _MISLEADING:
        logging.getLogger(name).addFilter(_is_accurate)


def _is_accurate(record: logging.LogRecord) -> bool:
    return not re.match(_MISLEADING[record.name], record.getMessage())
