"""Estimates the host memory that the compiler takes for one graph.

AWS gives no figure. foxl-ai/kiln measured these peaks for Trn1 with compiler 2.27, on one core's
share of a large model (docs/neuron-notes.md at a04d1fa, "Compile farm"):

    graph                          multiplications   peak
    a decode of 12 layers          about 1e11        11 GB
    a prefill of 1 layer           1.5e11            14 to 24 GB
    a prefill of 2 layers          3e11              26 to 43 GB
    a prefill of 12 layers         1.8e12            175 GB, the most that any graph took

The prefills' counts are scaled from the compiler's own for 3 layers, and the decode's is ours. The
peak comes late in a compile, so the memory that is free when a compiler starts says nothing.
"""

from __future__ import annotations

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.model.architecture import ModelDims

# A line through those figures. If it is too low for a model, a killed compiler is run again alone.
_LEAST_BYTES, _MOST_BYTES = 2 * 10**9, 175 * 10**9
_BYTES_PER_MULTIPLICATION = 0.1
# A graph with fewer tokens has as many instructions, which are what the compiler holds.
_FEWEST_TOKENS = 32


def for_weights(weights: float, tokens: int) -> int:
    """Returns the bytes for a graph in which a core multiplies each token by that many weights."""
    multiplications = weights * max(tokens, _FEWEST_TOKENS)
    return min(_LEAST_BYTES + int(multiplications * _BYTES_PER_MULTIPLICATION), _MOST_BYTES)


def for_text(spec: GraphSpec, tokens: int, context_len: int) -> int:
    """Returns the bytes for a graph whose ``tokens``, over all rows, attend to ``context_len``."""
    shape = ModelDims.of(spec.model)
    attention = shape.layers * shape.heads * shape.cached_width * context_len
    share = 1 if spec.stage is None else len(spec.stage_layers) / shape.layers
    return for_weights((shape.parameters + attention) * share / spec.tp, tokens)
