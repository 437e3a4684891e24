"""What a graph must avoid on a NeuronCore, each with its evidence and a search for it in HLO.

The measurements are those of Kiln (github.com/foxl-ai/kiln), another engine, on Trn1 with compiler
2.27. A source names a section of its docs/neuron-notes.md, at commit fc21e10, or another of its
files. None is a measurement of our graphs. docs/testing.md is made from this table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vllm_neuron.device.interface import SAVES_PER_CALL
from vllm_neuron.frameworks.static.checks.lowering.hlo import Instruction, Lowered
from vllm_neuron.frameworks.static.graph.layers import moe
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs
from vllm_neuron.model.config import load_config

_LACKING = """
    sort triangular-solve cholesky fft while conditional dynamic-slice set-dimension-size
    get-dimension-size complex real imag rng-bit-generator
""".split()
_MOVES = "reshape", "broadcast", "transpose", "convert"
_DECODERS = "decode", "verify", "prefill", "score", "draft"
_LANES = 128
_SMALL_PIECE, _MOST_SMALL_PIECES = 2048, 4096
_LARGE_ROW = 1 << 16
# Below this width a row of logits is short. Making the logits, folding them, and reading and
# writing the sampler's counts take about ten operators of that width.
_WIDE, _MOST_WIDE_OPERATORS = 4096, 16


class Rule(NamedTuple):
    name: str
    reason: str
    instead: str  # How our graphs keep the rule.
    source: str
    # It describes the first instruction that breaks the rule. None if HLO cannot show that.
    find: Callable[[Lowered], str | None] | None


def _first(found: Iterable[object]) -> str | None:
    return next(map(str, found), None)


def _pieces(instruction: Instruction) -> tuple[int, int]:
    """Returns how many pieces a gather or a scatter moves, and how many values each has."""
    if instruction.operator == "gather":
        moved, values = instruction, math.prod(instruction.numbers("slice_sizes"))
    else:
        moved = instruction.operands[2]
        values = math.prod(moved.shape[dim] for dim in instruction.numbers("update_window_dims"))
    return moved.size // max(values, 1), values


def _reads_state(instruction: Instruction) -> bool:
    """Whether it indexes a state by slot. The key/value cache is reshaped before it is indexed."""
    source = instruction.operands[0].source
    return bool(source and source.role == "state")


def _single_values(graph: Lowered) -> str | None:
    for each in graph.each("gather", "scatter"):
        count, values = _pieces(each)
        # A value for each token, or for each snapshot, is a look-up.
        if values == 1 and count > graph.tokens + SAVES_PER_CALL:
            return f"a {each.operator} of {count} single values"
    return None


def _lone_row(graph: Lowered) -> str | None:
    for each in graph.each("scatter"):
        count, values = _pieces(each)
        is_large = values * each.itemsize >= _LARGE_ROW or (values > 1 and _reads_state(each))
        if count == 1 and is_large:
            return f"a scatter of one row of {values} values"
    return None


def _constant_mask(graph: Lowered) -> str | None:
    def varies_along(instruction: Instruction) -> set[int]:
        """A broadcast of one row, or of one number, costs nothing to compare."""
        if instruction.operator == "broadcast":
            dims = instruction.numbers("dimensions")
            return {dims[each] for each in varies_along(instruction.operands[0])}
        if instruction.origin(*_MOVES).size == 1:
            return set()
        return {dim for dim, length in enumerate(instruction.shape) if length > 1}

    return _first(
        each
        for each in graph.each("compare")
        if each.is_fixed and len(set().union(*map(varies_along, each.operands))) > 1
    )


def _gathered_experts(graph: Lowered) -> Iterator[Instruction]:
    for each in graph.each("gather"):
        source = each.operands[0].origin(*_MOVES).source
        if source and ".experts." in source.name and len(each.operands[0].shape) == 3:
            yield each


def _too_many_experts(graph: Lowered) -> str | None:
    for each in _gathered_experts(graph):
        picks, count = _pieces(each)[0], each.operands[0].shape[0]
        if graph.spec.plain_graphs or not moe.gathering_wins(picks, count):
            return f"a gather of {picks} of {count} experts"
    return None


def _small_pieces(graph: Lowered) -> str | None:
    total = 0
    for each in graph.each("gather"):
        count, values = _pieces(each)
        total += count * (values * each.itemsize < _SMALL_PIECE and count > graph.tokens)
    return f"gathers of {total} small pieces" if total > _MOST_SMALL_PIECES else None


def _wide_operators(graph: Lowered) -> str | None:
    if graph.kind not in (*_DECODERS, "sample"):
        return None
    vocabulary = load_config(graph.spec.model).get_text_config().vocab_size
    # The attention scores may happen to be as wide.
    context_len = int(graph.tag.rpartition("_")[2])
    widths = {vocabulary, -(-vocabulary // graph.spec.tp)} - {context_len}
    count = sum(
        each.shape[-1] in widths and each.shape[-1] >= _WIDE
        for each in graph.instructions
        if each.shape and each.operator not in (*_MOVES, "parameter", "tuple") and not each.is_fixed
    )
    return f"{count} operators as wide as the vocabulary" if count > _MOST_WIDE_OPERATORS else None


def _passes_over_state(graph: Lowered) -> str | None:
    for read in graph.each("gather") if graph.kind == "decode" else ():
        if not (_reads_state(read) and len(read.shape) == 4):
            continue
        forms, passes = {read}, 0
        for each in graph.instructions:
            if forms.isdisjoint(each.operands):
                continue
            if each.operator == "dot":
                passes += 1
            elif each.size == read.size:
                forms.add(each)
        if passes > 1:
            return f"{passes} products with a state of {list(read.shape)}"
    return None


def _padding_reads_writes(graph: Lowered) -> str | None:
    if graph.kind not in _DECODERS:
        return None
    padding = DecoderInputs(**graph.inputs)
    is_written = (padding.slot_mapping[..., 1] == padding.positions).any()
    return "padding that reads the position which it writes" if is_written else None


def _partial_tile(graph: Lowered) -> str | None:
    width = graph.inputs["input_ids"].shape[1] if graph.kind in ("prefill", "score") else 0
    return f"rows of {width} tokens" if width > _LANES and width % _LANES else None


def _inexact(graph: Lowered) -> str | None:
    def divides_integers(instruction: Instruction) -> bool:
        """torch-xla may convert the integers to floats, divide those, and round down."""
        dividend, divisor = (each.origin(*_MOVES) for each in instruction.operands)
        number = divisor.source.value if divisor.source else None
        is_exact = number is not None and math.frexp(number)[0] == 0.5
        return dividend.dtype[0] in "su" and not is_exact and not instruction.is_fixed

    quotients = [each for each in graph.each("divide", "remainder") if each.dtype[0] in "su"]
    quotients += [each.operands[0] for each in graph.each("floor")]
    running_sums = graph.each("reduce-window") if graph.kind == "decode" else ()
    return _first(
        [
            *(
                each
                for each in quotients
                if each.operator in ("divide", "remainder") and divides_integers(each)
            ),
            *graph.each("bitcast-convert"),
            *(each for each in graph.each("custom-call") if "TopK" in each.text),
            *running_sums,
        ]
    )


def _wide_sum(graph: Lowered) -> str | None:
    """A few float32 values for each token, such as a norm's, do no harm."""
    if graph.spec.dtype == "float32" or graph.spec.is_tower:
        return None
    width = load_config(graph.spec.model).get_text_config().hidden_size
    sums = graph.each("all-reduce")
    return _first(each for each in sums if each.dtype == "f32" and each.shape[-1] >= width)


RULES = (
    Rule(
        "Only operators that the compiler has",
        "AWS lists the others as unsupported, or leaves them out of its table.",
        "Maxima replace sorting, and loops are unrolled.",
        "AWS's table of the compiler's operators",
        lambda graph: _first(graph.each(*_LACKING)),
    ),
    Rule(
        "No gather or scatter of single values",
        "Each value costs 12 to 115 ns, and a scatter of 262,144 took 6.7 ms.",
        "Whole rows are selected, or every place is compared.",
        "Real KV on the trn1 decode box; Long context; MLA and DSA on trn1",
        _single_values,
    ),
    Rule(
        "No write of one large row",
        "A state of 1 MB took 8.7 ms to write as one row, and 0.14 ms as two.",
        "A lone row is written to the spare slot as well.",
        "Linear attention on trn1",
        _lone_row,
    ),
    Rule(
        "No mask built from constants",
        "A delta-net layer took 3.23 ms with its masks built in the graph, and 0.51 ms without.",
        "The host builds such a mask, and the graph holds it as a constant.",
        "Linear-attention serving",
        _constant_mask,
    ),
    Rule(
        "Experts are gathered only for very few tokens",
        "Gathered experts moved at about 60 GB/s, and erratically. Products read at up to 227.",
        "Every expert is computed, unless the picks are under 26% of the experts.",
        "Decode MoE as one NKI kernel; Decode at scale; the results for Qwen3-30B-A3B",
        _too_many_experts,
    ),
    Rule(
        "No gather of 8-bit experts",
        "Six such layers in one graph took 225 ms, where one took 1.5 ms.",
        "Experts stay in 16 bits where they fit. In 8 bits all are computed, with a warning.",
        "MoE expert gathers",
        lambda graph: _first(each for each in _gathered_experts(graph) if each.itemsize == 1),
    ),
    Rule(
        "No gather of many pieces under 2 KiB",
        "Pieces of 256 bytes moved at 20 GB/s.",
        "The cache is read by blocks, and the sampler selects by products.",
        "Decode at scale; Hyper-connection hybrids on trn1",
        _small_pieces,
    ),
    Rule(
        "Few operators as wide as the vocabulary",
        "A batch fills few of the 128 lanes. Folding the logits cut a step from 12.0 to 9.0 ms.",
        "The sampler folds the logits once, into rows of 128.",
        "The results for Qwen3-0.6B",
        _wide_operators,
    ),
    Rule(
        "One product with a recurrent state in a decode",
        "A layer of 8 rows took 1.05 ms with three passes over its state, and 0.59 ms with one.",
        "The query and the key read the old state together.",
        "Linear attention on trn1",
        _passes_over_state,
    ),
    Rule(
        "No float64",
        "The compiler refuses it, with NCC_ESPP004.",
        "A Python float in a comparison or a masked fill is made a tensor first.",
        "Float-literal comparisons",
        lambda graph: _first(each for each in graph.instructions if each.dtype == "f64"),
    ),
    Rule(
        "Padding reads no position that it writes",
        "The value that it read varied, and moved the real rows' logprobs by up to 0.13.",
        "Padding reads the scratch block's first position, and writes its last.",
        "Padded rows wrote the slot they read",
        _padding_reads_writes,
    ),
    Rule(
        "A long prefill has a multiple of 128 tokens",
        "1,032 tokens took 6.9% longer than 1,024.",
        "A width above 128 is rounded up.",
        "Mixed batches",
        _partial_tile,
    ),
    Rule(
        "No concatenation of int64 or booleans",
        "Small ones crashed the compiler, with NCC_IFML902.",
        "Indices are floats, and a router's scatter becomes a comparison.",
        "Long context",
        lambda graph: _first(
            each
            for each in graph.each("concatenate")
            if each.dtype in ("s64", "pred") and len(each.operands) > 1
        ),
    ),
    Rule(
        "No all-gather in the plain graphs",
        "A saved graph with one hung in the next process, on 32 cores. AWS's own graphs use them.",
        "The default graphs have them. The fallback sums shares that are padded with zeros.",
        "A cached all-gather NEFF",
        lambda graph: _first(graph.each("all-gather")) if graph.spec.plain_graphs else None,
    ),
    Rule(
        "No inexact division, bitcast, top-k instruction, or running sum in a decode",
        "A quotient can be 1 too low, bitcasts are refused, some top-ks were wrong, and a running "
        "sum took 0.4 ms a layer.",
        "A half is added before a division. Maxima and products replace the others.",
        "Integer division by a constant; DSA top-k without torch.topk; Decode at scale",
        _inexact,
    ),
    Rule(
        "No reliance on rounding to bfloat16 and back",
        "The compiler may drop such a pair of conversions.",
        "The check compares results in float32, where there is no such rounding to rely on.",
        "Where a GLM-5.3-Flash prefill step goes on trn1",
        None,
    ),
    Rule(
        "No conversion to FP8 without a clamp",
        "Values above 240 come back as infinity or NaN.",
        "An 8-bit cache saturates at the format's largest value.",
        "Prefill MoE as a grouped GEMM",
        lambda graph: _first(
            each
            for each in graph.each("convert")
            if each.dtype.startswith("f8") and each.origin(*_MOVES).operator != "clamp"
        ),
    ),
    Rule(
        "Sums between cores have the model's type",
        "On 32 cores a sum takes 0.044 ms for each MiB, and no other work overlaps it.",
        "Each core's part is summed as it is, without a conversion to float32.",
        "Expert parallelism; Accelerator utilization of the serving graphs",
        _wide_sum,
    ),
)
