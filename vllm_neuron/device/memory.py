"""How much memory a Spec takes on each core, and the largest sizes that fit."""

from __future__ import annotations

from dataclasses import dataclass, replace

from vllm_neuron.device import sharding
from vllm_neuron.device.interface import UnsupportedError
from vllm_neuron.device.model import Shape, itemsize, skeleton
from vllm_neuron.device.spec import STATIC, Checkpoint, Spec

_SHORTEST = 128
# Below this length a default gives up sequences before it gives up more context.
_USEFUL_LENGTH = 1024


@dataclass(frozen=True)
class Footprint:
    """Bytes on each core, or in CPU mode on the host."""

    weights: int
    per_token: int

    @classmethod
    def of(cls, spec: Spec) -> Footprint:
        models = [spec.model]
        if spec.speculation and spec.speculation.draft:
            models.append(spec.speculation.draft)
            if spec.speculation.fused and spec.speculation.method != "eagle":
                models *= 2  # The fused graph has weights and a cache of its own.
        if spec.framework == STATIC:
            weights, per_token = zip(*(_of_static(model, spec) for model in models), strict=True)
            return cls(sum(weights), sum(per_token))
        shapes = [Shape.of(model) for model in models]
        width = 1 if spec.quantization or spec.overrides.get("quantized") else itemsize(spec.dtype)
        return cls(
            weights=sum(shape.parameters for shape in shapes) * width // spec.tp,
            per_token=sum(shape.cache_bytes_per_token(spec.dtype, spec.tp) for shape in shapes),
        )

    def total(self, tokens: int) -> int:
        return self.weights + self.per_token * tokens

    def tokens_within(self, budget: int) -> int:
        return max(budget - self.weights, 0) // self.per_token


def _of_static(checkpoint: Checkpoint, spec: Spec) -> tuple[int, int]:
    model, shape = skeleton(checkpoint), Shape.of(checkpoint)
    splits = sharding.plan(model, shape, spec.tp)
    pieces = sharding.key_pieces(splits)
    # An embedding model has no cache. One layer's worth stands for its activations.
    layers = shape.layers if checkpoint.pooling else 1
    per_token = shape.cache_bytes_per_token(spec.dtype, 1) // pieces // layers
    return sharding.parameters_per_core(model, splits) * itemsize(spec.dtype), per_token


def shrink(spec: Spec, tokens: int, fixed_len: bool, fixed_slots: bool) -> Spec:
    """Halve whichever of length and slots is free until the cache has ``tokens`` at most."""
    length, slots = spec.max_len, spec.slots
    while length * slots > tokens:
        can_shorten = not fixed_len and length > _SHORTEST
        if can_shorten and length > _USEFUL_LENGTH:
            length = max(length // 2, _USEFUL_LENGTH)
        elif not fixed_slots and slots > 1:
            slots //= 2
        elif can_shorten:
            length = max(length // 2, _SHORTEST)
        else:
            break
    return replace(spec, max_len=length, slots=slots)


def cached_tokens(spec: Spec) -> int:
    return spec.num_blocks * spec.block_size if spec.paging else spec.slots * spec.max_len


def require_fit(spec: Spec, footprint: Footprint, budget: int) -> None:
    needed = footprint.total(cached_tokens(spec))
    if needed <= budget:
        return
    room = footprint.tokens_within(budget)
    remedies = []
    if room // spec.slots >= _SHORTEST:
        remedies.append(f"--max-model-len {room // spec.slots // _SHORTEST * _SHORTEST}")
    if room >= spec.max_len:
        remedies.append(f"--max-num-seqs {room // spec.max_len}")
    if not remedies and room >= _SHORTEST:
        remedies.append(f"--max-num-seqs 1 --max-model-len {room // _SHORTEST * _SHORTEST}")
    remedies.append("a smaller model or dtype" if spec.cpu else "a larger --tensor-parallel-size")
    where = "of host memory" if spec.cpu else f"on each of {spec.tp} NeuronCores"
    raise UnsupportedError(
        f"The model needs {gib(needed)} {where} ({gib(footprint.weights)} of weights, the rest "
        f"cache for max_num_seqs={spec.slots} and max_model_len={spec.max_len}), and "
        f"{gib(budget)} is available. Use {', or '.join(remedies)}."
    )


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
