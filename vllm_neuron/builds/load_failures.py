"""Explains why a build that compiled does not load."""

from __future__ import annotations

import os
from contextlib import suppress

from vllm_neuron.builds.failures import Failure
from vllm_neuron.builds.known_errors import DEVICE_MEMORY, LOAD_ERRORS, NO_RUNTIME, identify
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError, error_chain
from vllm_neuron.frameworks.memory.footprint import Footprint, gib
from vllm_neuron.machine import hardware
from vllm_neuron.model.weights.files import weight_files


def failure_of(error: BaseException, spec: Spec) -> Failure | None:
    """Returns the failure, if the error is one of the runtime's known ones, and otherwise None."""
    # TorchScript puts a traceback before the runtime's own line.
    lines = "\n".join(map(str, error_chain(error))).splitlines()
    if spec.cpu or not (code := identify("\n".join(lines), LOAD_ERRORS)):
        return None
    known = LOAD_ERRORS[code]
    line = next(each for each in lines if identify(each, {code: known}))
    cause = f"Loading failed ({line.strip()[-300:]}). {known.meaning}"
    if code == DEVICE_MEMORY:
        used = Footprint.of(spec).total
        share = used / hardware.CORE_BYTES
        cause += f" By our estimate the model takes {gib(used)}, which is {share:.2f} of a core."
    if code == NO_RUNTIME:
        _drop_from_page_cache(spec.model.path)
    return Failure("load", f"{cause} {known.remedy}", code)


def _drop_from_page_cache(model: str) -> None:
    """Frees the host memory that caches the checkpoint, since the runtime needs contiguous pages.

    On Trn1 this let a job start that had failed for lack of them (foxl-ai/kiln,
    docs/neuron-notes.md at fc21e10). Doing it before every start would make each one read the
    checkpoint from the disk again.
    """
    with suppress(OSError, UnsupportedError):  # Random weights need no files.
        for path in weight_files(model):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
