"""Runs the loaded graphs on NxDI's example inputs, so that no request pays for a first run."""

from __future__ import annotations

import itertools
import logging
import re
import time
from typing import Any

logger = logging.getLogger(__name__)

SECONDS = 10
# The runtime reports this for a graph that ran to its end, but met a NaN on the way.
_NUMERICAL_ERROR = re.compile(r"status=1003\b|numerical error", re.IGNORECASE)


def first_failure(model: Any) -> str | None:
    """Warms the graphs up. Says which one failed and how, or returns None if none did.

    The smallest graph of each kind always runs, and larger ones follow while there is time.
    """
    deadline = time.monotonic() + SECONDS
    by_bucket = itertools.zip_longest(*(graph.input_generator() for graph in model.models))
    for bucket, examples in enumerate(by_bucket):
        for graph, example in zip(model.models, examples, strict=True):
            if example is None:
                continue
            if bucket and time.monotonic() > deadline:
                logger.info("The warm-up ran out of time. Larger graphs start on their first use.")
                return None
            name = f"{graph.tag} (bucket {bucket})"
            try:
                _run(model, example)
            except RuntimeError as error:
                if not _NUMERICAL_ERROR.search(str(error)):
                    return f"The graph {name} failed in the warm-up: {error}"
                logger.warning(
                    "The graph %s met a NaN in the warm-up, whose inputs are not real tokens: %s",
                    name, str(error).strip().splitlines()[-1],
                )  # fmt: skip
    return None


def _run(model: Any, example: Any) -> None:
    runtime, config = model.traced_model.nxd_model, model.neuron_config
    if config.async_mode:
        for outputs in runtime.forward_async([example] * config.tp_degree):
            outputs[0].cpu()  # A rank reports its error when its output is read.
    else:
        runtime.forward(example)
