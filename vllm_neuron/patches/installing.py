"""Installs every patch of vLLM, once in each process."""

from __future__ import annotations

import functools
import logging

from vllm_neuron.compat import versions
from vllm_neuron.patches import (
    api_key,
    arguments,
    both_engines,
    lengths,
    media,
    model_config,
    ports,
    refusals,
)


@functools.cache
def install() -> None:
    _share_vllms_log()
    refusals.install()
    both_engines.install()
    arguments.install()
    lengths.install()
    model_config.install()
    media.install()
    api_key.install()
    ports.install()
    if versions.IS_V0:
        from vllm_neuron.patches import v0

        v0.install()
    else:
        from vllm_neuron.patches import hosts, v1

        v1.install()
        hosts.install()


def _share_vllms_log() -> None:
    """Puts our loggers under vLLM's, because vLLM configures only the loggers under its name."""
    logging.getLogger("vllm_neuron").parent = logging.getLogger("vllm")
