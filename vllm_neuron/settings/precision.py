"""Chooses whether the device holds the weights in 8 bits, and says what they take."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint, gib
from vllm_neuron.model.architecture import experts_per_token
from vllm_neuron.model.config import load_config
from vllm_neuron.settings.sizing import Decision

logger = logging.getLogger(__name__)


def may_narrow(spec: Spec) -> bool:
    """Whether we may choose 8 bits unasked. A float checkpoint's user expects its own answers."""
    return bool(spec.model.stored_format) and not spec.quantization


def fitted(spec: Spec, size: Callable[[Spec], Decision]) -> Decision:
    """Returns ``size(spec)``, or that of a Spec with 8-bit weights if only those fit."""
    try:
        sized = size(spec)
    except DoesNotFitError:
        if not may_narrow(spec):
            raise
        with suppress(UnsupportedError):  # The first error has the better remedies.
            sized = size(replace(spec, quantization="s8"))
            logger.warning(
                "Unpacked to %s, the weights do not fit. They are held as %s, which changes the "
                "answers slightly. A larger --tensor-parallel-size would avoid that.",
                spec.dtype, described(sized.spec),
            )  # fmt: skip
            _warn_of_experts(sized.spec, "Raise --tensor-parallel-size")
            return sized
        raise
    if spec.model.stored_format or spec.quantization:
        logger.info("The weights are held as %s.", described(sized.spec))
    _warn_of_experts(sized.spec, "If the model fits without --quantization, remove that flag")
    return sized


def _warn_of_experts(spec: Spec, remedy: str) -> None:
    if spec.quantization and not spec.cpu and experts_per_token(load_config(spec.model)):
        logger.warning(
            "Experts in 8 bits were many times slower than in 16 on Trn1, and some did not compile "
            "(docs/testing.md). %s.",
            remedy,
        )


def weight_type(spec: Spec) -> str:
    return {None: spec.dtype, "s8": "int8"}.get(spec.quantization, "FP8")


def described(spec: Spec) -> str:
    where = "of host memory" if spec.cpu else "on each core"
    return f"{weight_type(spec)}, in {gib(Footprint.of(spec).weights)} {where}"
