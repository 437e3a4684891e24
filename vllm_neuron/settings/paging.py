"""Chooses a paged cache's number of blocks, and whether the cores divide each block.

Nothing here reads this machine's memory, unless the cache is on the host. So the machine that
compiles and the one that serves come to the same sizes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.builds.compiling import HOST_COPIES_OF_CACHE
from vllm_neuron.device.spec import FEW_BUCKETS, Paging, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.memory.loaded_graphs import LOAD_LIMIT
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.machine.instances import INSTANCES
from vllm_neuron.model.architecture import is_recurrent
from vllm_neuron.settings import cache_groups, memory_budget, prebuilt
from vllm_neuron.settings.memory_budget import MemoryBudget

# Sizing starts from these, unless flags say otherwise. growing.py then raises them.
USUAL_LENGTH, USUAL_SLOTS = 4096, 8
DEFAULT_BLOCK = 32
_DEFAULT_CHUNK = 512
HOST_SHARE = 0.8  # The weights may take this share of a host's memory while they load.
# A core reads smaller pieces of a block slowly (foxl-ai/kiln, docs/neuron-notes.md at fc21e10).
_LEAST_PIECE_BYTES = 2048
_SHORT_SEQUENCE = 512
# A conversation keeps two or three snapshots. They get at most this share of the memory.
_SNAPSHOTS_PER_SLOT, _SNAPSHOT_SHARE = 4, 0.1
_FEW_SNAPSHOTS = 4  # One agent needs these, so they may use the margin for errors of the estimate.
_MOST_BLOCKS = 2**18  # vLLM keeps Python objects for each block, and this many take about 100 MB.


def is_divided(spec: Spec) -> bool:
    """Whether the cores divide the cache, which a fallback may have switched off."""
    return spec.divides_cache and frameworks.get(spec.framework).cache_sharers(spec.target) > 1


def blocks_for(sequences: int, spec: Spec, user_args: Mapping[str, Any]) -> int:
    """Returns how many blocks are needed for this many sequences of full length."""
    first, further = _blocks_of_sequences(spec, user_args)
    return with_reserve(first + (sequences - 1) * further)


def wanted_blocks(spec: Spec, user_args: Mapping[str, Any]) -> int:
    """Returns the running sequences' blocks. Sizes that we raised are seldom all used at once."""
    whole = spec.slots if "max_num_seqs" in user_args else min(spec.slots, USUAL_SLOTS)
    return _with_usual_ones(whole if "max_model_len" in user_args else 1, spec, user_args)


def _with_usual_ones(whole: int, spec: Spec, user_args: Mapping[str, Any]) -> int:
    """Returns the blocks for ``whole`` full sequences, and a usual one in each other slot."""
    first, further = _blocks_of_sequences(spec, user_args)
    usual = min(further, cache_groups.resting_blocks(spec, USUAL_LENGTH + spec.lookahead))
    return with_reserve(first + (whole - 1) * further + (spec.slots - whole) * usual)


def is_safe(spec: Spec, user_args: Mapping[str, Any], holds_batch: bool) -> bool:
    """Whether the cache that the sizes call for keeps the margin for the graphs, and can be traced.

    With ``holds_batch`` that is a usual sequence in each slot. Otherwise it is the cache of
    :func:`with_room`, beside as few graphs as a fallback could load.
    """
    if spec.paging:
        if holds_batch:
            least = with_blocks(spec, _with_usual_ones(1, spec, user_args))
        else:
            least = with_room(spec, user_args)
        if least.num_blocks > spec.num_blocks:
            return False
        spec = least
    held = Footprint.of(spec if holds_batch else spec.after(FEW_BUCKETS))
    keeps_margin = held.with_graphs + memory_budget.margin(spec, held) <= LOAD_LIMIT
    return spec.cpu or (keeps_margin and held.cache <= _traceable(spec, held)[1])


def with_reserve(usable: int) -> int:
    """Returns how many blocks vLLM needs in order to hand out ``usable`` of them."""
    # V1 reserves one null block, and V0 keeps a hundredth of its blocks free.
    return usable + 1 + usable // 99


def sequences_held(spec: Spec) -> float:
    """Returns how many sequences of full length the cache holds, whether it is paged or not."""
    if not spec.paging:
        return spec.slots
    first, further = _blocks_of_sequences(spec, {"max_num_batched_tokens": spec.paging.chunk})
    return 1 + (spec.num_blocks - 1 - first) / further


def running_tokens(spec: Spec) -> int:
    """Returns how many of the running sequences' tokens the cache holds at once."""
    return round(min(sequences_held(spec), spec.slots) * spec.max_len)


def with_blocks(spec: Spec, blocks: int) -> Spec:
    assert spec.paging
    return replace(spec, paging=replace(spec.paging, num_blocks=blocks))


def without_spare_blocks(spec: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with no more blocks than its running sequences can use."""
    if not spec.paging:
        return spec
    return with_blocks(spec, min(spec.num_blocks, blocks_for(spec.slots, spec, user_args)))


def forms(spec: Spec, user_args: Mapping[str, Any]) -> list[Spec]:
    """Returns the Spec with each kind of paged cache that it can have, the copied one first.

    A stored build allows only its own kind.
    """
    block = user_args.get("block_size", DEFAULT_BLOCK)
    copied = laid_out(replace(spec, divides_cache=False), block, user_args)
    if built := _built(user_args):
        return [replace(copied, divides_cache=built.divides_cache).after(*built.fallbacks)]
    sharers = frameworks.get(spec.framework).cache_sharers(copied.target)
    if sharers == 1:
        return [copied]
    divided = replace(copied, divides_cache=True)
    # A count of blocks is one of blocks of the default size.
    if not {"block_size", "num_gpu_blocks_override"} & user_args.keys():
        block = 2 * sharers
        piece = _piece_bytes(laid_out(divided, block, user_args))
        while block < DEFAULT_BLOCK or 0 < piece < _LEAST_PIECE_BYTES:
            block, piece = 2 * block, 2 * piece
        divided = laid_out(divided, block, user_args)
    is_sound = block < spec.max_len and _piece_bytes(divided) >= _LEAST_PIECE_BYTES
    return [copied, divided] if is_sound else [copied]


def laid_out(spec: Spec, block: int, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with blocks of this size, and with just enough of them for one sequence."""
    chunk = user_args.get("max_num_batched_tokens", max(_DEFAULT_CHUNK, 2 * spec.slots))
    single = replace(spec, paging=Paging(block, 0, min(chunk, spec.max_len)))
    built = _built(user_args)
    chosen = built.applied(single) if built else cache_groups.with_groups(single, user_args)
    # In one group, a sequence usually takes fewer blocks, which are larger.
    if user_args.get("num_gpu_blocks_override", math.inf) < blocks_for(1, chosen, user_args):
        chosen = min(single, chosen, key=lambda each: blocks_for(1, each, user_args))
    return with_blocks(chosen, blocks_for(1, chosen, user_args))


def with_room(spec: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with the smallest cache for which its sizes make sense as defaults.

    That holds one sequence of full length, and beside it a short one in each other slot, or else a
    second one of full length.
    """
    first, further = _blocks_of_sequences(spec, user_args)
    short = cache_groups.resting_blocks(spec, min(spec.max_len, _SHORT_SEQUENCE))
    return with_blocks(spec, with_reserve(first + min(further, (spec.slots - 1) * short)))


def filled(spec: Spec, user_args: Mapping[str, Any], memory: MemoryBudget) -> Spec:
    """Returns the Spec with the user's number of blocks, or else with as many as fit and help.

    A recurrent model gets its snapshots first.
    """
    spec = _with_snapshots(spec, user_args, memory)
    fewest, running = blocks_for(1, spec, user_args), wanted_blocks(spec, user_args)
    if "num_gpu_blocks_override" not in user_args:
        if (most := memory.most_blocks(spec)) <= running:
            return with_blocks(spec, max(fewest, most))
        return with_blocks(spec, max(running, _with_prefixes(spec, user_args, memory)[0]))
    if (blocks := user_args["num_gpu_blocks_override"]) < fewest:
        raise UnsupportedError(
            f"{blocks} blocks of {spec.block_size} tokens cannot hold one sequence of "
            f"max_model_len ({spec.max_len}). Raise --num-gpu-blocks-override to {fewest}, or "
            "remove it."
        )
    return with_blocks(spec, blocks)


def why_this_size(spec: Spec, user_args: Mapping[str, Any]) -> str:
    """Says what decided the number of blocks that :func:`filled` chose."""
    running = wanted_blocks(spec, user_args)
    if spec.num_blocks < running:
        return "all that fit, so long sequences may be preempted"
    blocks, bound = _with_prefixes(spec, user_args, memory_budget.for_flags(spec, user_args))
    is_whole = running == blocks_for(spec.slots, spec, user_args)
    enough = "enough for every sequence at " + ("full" if is_whole else "a usual") + " length"
    return f"{enough}, and for prefixes {bound}" if blocks > running else enough


def _with_snapshots(spec: Spec, user_args: Mapping[str, Any], memory: MemoryBudget) -> Spec:
    """Gives a recurrent model room for the states that its prefix hits need.

    They get at most half of what its smallest cache leaves, so it fits as it would without them.
    """
    is_built = (built := _built(user_args)) and built.snapshots is not None
    if is_built or user_args.get("enable_prefix_caching") is False or not is_recurrent(spec.model):
        return spec
    blocks = user_args.get("num_gpu_blocks_override") or with_room(spec, user_args).num_blocks

    def having(count: int) -> Spec:
        assert spec.paging
        return replace(spec, paging=replace(spec.paging, snapshots=count))

    def fit_twice(count: int) -> bool:
        keeps_margin = count > _FEW_SNAPSHOTS and not spec.cpu
        return memory.most_blocks(having(2 * count), keeps_margin=keeps_margin) >= blocks

    size = max(cache_layout(each).bytes_per_slot for each in spec.target.by_stage())
    share = int(_SNAPSHOT_SHARE * memory_budget.budget(spec, user_args) // size)
    return having(memory_budget.largest(min(_SNAPSHOTS_PER_SLOT * spec.slots, share), fit_twice))


def _with_prefixes(
    spec: Spec, user_args: Mapping[str, Any], memory: MemoryBudget
) -> tuple[int, str]:
    """Returns how many blocks to have if the spare ones keep prefixes, and what limits that."""
    if user_args.get("enable_prefix_caching") is False:
        return 0, ""
    running = wanted_blocks(spec, user_args)
    bounds = {f"up to {_MOST_BLOCKS} blocks": _MOST_BLOCKS}
    if "kv_cache_memory_bytes" in user_args:
        bounds["up to --kv-cache-memory-bytes, if that fits"] = memory.most_blocks(spec)
    elif spec.cpu:  # The host's memory is not ours alone.
        return 0, ""
    else:
        held = memory.footprint(with_blocks(spec, running))
        # If the graphs are larger than estimated, prefixes must not be what costs a second compile.
        bounds["all the rest that safely fits"] = memory.most_blocks(spec, keeps_margin=True)
        # A small model computes a prefix again quickly, and could otherwise have gigabytes of them.
        bounds["as many bytes again as the model's weights take"] = memory.most_blocks(
            spec, cache_bytes=held.cache + held.weights * spec.tp
        )
        name, most = _traceable(spec, held)
        bounds[f"as many as the host of {name} can trace"] = memory.most_blocks(spec, most)
        # AWS's recipes have no spare blocks, so nobody has shown that many cost its graphs nothing.
        if spec.framework != STATIC:
            bounds["as many again"] = 2 * running
    bound = min(bounds, key=bounds.__getitem__)
    return bounds[bound], bound


def _blocks_of_sequences(spec: Spec, user_args: Mapping[str, Any]) -> tuple[int, int]:
    """Returns the blocks of one sequence of full length, and those of each further one.

    A layer with a window needs more blocks while a prompt is computed, and prompts can take turns.
    """
    length = spec.max_len + spec.lookahead
    peak = cache_groups.peak_blocks(spec, user_args, length)
    return peak, cache_groups.resting_blocks(spec, length)


def _traceable(spec: Spec, held: Footprint) -> tuple[str, int]:
    """Returns the smallest instance that could run the model, and the cache that it can trace.

    Tracing gets half of a host. The rest is for vLLM's processes and the compiler.
    """
    cores, weights = spec.tp, held.weights * spec.tp
    hosts = sorted((each.host_gib << 30, each.cores, name) for name, each in INSTANCES.items())
    able = (each for each in hosts if each[1] >= cores and HOST_SHARE * each[0] >= weights)
    size, _, name = next(able, hosts[-1])
    return name, (size // 2 - held.weights) // HOST_COPIES_OF_CACHE


def _built(user_args: Mapping[str, Any]) -> prebuilt.BuiltCache | None:
    """A build's number of blocks means nothing without its groups and their division."""
    return user_args.get(prebuilt.CACHE) if "num_gpu_blocks_override" in user_args else None


def _piece_bytes(spec: Spec) -> int:
    """Returns the least that a core holds of a block's keys or values, or 0 if none is divided."""
    layers = [each for each in cache_layout(spec.target).attending if each.sharers > 1]
    sizes = (
        positions * heads * size * layer.cache.dtype.itemsize
        for layer in layers
        for positions, heads, size in (each.shape for each in layer.placements)
    )
    return min(sizes, default=0)
