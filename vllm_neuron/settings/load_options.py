"""Reads from the environment where builds are stored and where they run."""

from __future__ import annotations

from vllm_neuron.builds.loader import LoadOptions
from vllm_neuron.builds.shared import SharedCache
from vllm_neuron.machine import interpreter
from vllm_neuron.settings import environment


def read(stage: int | None = None) -> LoadOptions:
    """Each stage of a pipeline has a subfolder of NEURON_COMPILED_ARTIFACTS."""
    artifacts = environment.ARTIFACTS.get()
    if shared := environment.SHARED_CACHE.get():
        SharedCache(shared)  # This reports a bad URL before the model is downloaded.
    return LoadOptions(
        shared=shared,
        artifacts=artifacts / f"stage-{stage}" if artifacts and stage is not None else artifacts,
        python=interpreter.chosen(),
        step_timeout=environment.STEP_TIMEOUT.get() or LoadOptions.step_timeout,
        may_compile=not environment.NO_COMPILE.get(),
    )
