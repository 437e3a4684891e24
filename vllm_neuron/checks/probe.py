"""Sends the Rows of the check at start to a device, and compares their results."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from vllm_neuron.device.interface import Device, Outputs, Result, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.model import encoder_states
from vllm_neuron.model.config import load_config
from vllm_neuron.sampling.types import Logits

# How far two computations of one position's logits may differ, relative to the logits' standard
# deviation. Unrelated logits differ by about 1. The tolerance for float32 is large too, because the
# compiler may be told to multiply float32 values as bfloat16.
TOLERANCES = {"float32": 0.1, "float16": 0.15, "bfloat16": 0.25}
QUANTIZED_CACHE_TOLERANCE = 0.5

_FEW_LABELS = 16
_COMMON_TOKENS = 2000  # Tokenizers give low ids to frequent tokens, which every model has learnt.
_TIE = 0.02  # Rounding may swap two tokens whose logits are within this many standard deviations.


@dataclass
class CheckReport:
    """What the check at start found. A fault is described by a phrase for the user."""

    tolerance: float
    # The difference that each comparison measured, by the comparison's name.
    differences: dict[str, float] = field(default_factory=dict)
    logits_fault: str | None = None  # If this is set, the build must not serve.
    # If this is set, the build may serve only if the host samples.
    sampler_fault: str | None = None
    mask_fault: str | None = None  # If this is set, the host must sample whatever needs a mask.
    # If this is set, the build may serve only if the host runs the tower.
    tower_fault: str | None = None
    # If this is set, the whole cache must be cleared whenever a part of it would be.
    clearing_fault: str | None = None
    seconds: float = 0.0


class WrongLogitsError(Exception):
    pass


class Probe:
    def __init__(self, device: Device, spec: Spec) -> None:
        self.device, self.spec, self.capabilities = device, spec, device.capabilities
        has_8_bit_cache = device.capabilities.has_8_bit_cache
        self.report = CheckReport(
            QUANTIZED_CACHE_TOLERANCE if has_8_bit_cache else TOLERANCES[spec.dtype]
        )
        config = load_config(spec.model)
        self.vocabulary: int = config.vocab_size
        self._start_token = getattr(config, "bos_token_id", None)
        self._random = random.Random(0)
        self._outputs = Outputs.TOKEN_AND_LOGITS if self.capabilities.max_top_k else Outputs.LOGITS
        if not self.capabilities.returns_logits:
            self._outputs = Outputs.TOKEN

    def rewind(self, tokens: list[int], position: int, slot: int = 0) -> None:
        """Lets a slot go on from an earlier position. A recurrent state may have to start over."""
        if self.capabilities.is_recurrent and position:
            self.send([self.row(slot, tokens, 0, position)])

    def send(self, rows: list[Row]) -> list[Result]:
        """Runs the rows, and checks that logits are finite and that tokens agree with them."""
        results = [self.copy_of(each) for each in self.device.submit(rows)()]
        for row, result in zip(rows, results, strict=True):
            logits = result.logits
            # Where there are logits to compare with, a token that is marked is the sampler's fault.
            is_marked = not (result.is_finite or self.capabilities.returns_logits)
            if is_marked or (logits is not None and not np.isfinite(logits).all()):
                remedy = "; float16 may overflow, so try --dtype bfloat16"
                raise WrongLogitsError(
                    "its outputs are not finite" + remedy * (self.spec.dtype == "float16")
                )
            for token in result.tokens:
                if not 0 <= token < self.vocabulary:
                    self.report.sampler_fault = f"it gave {token}, which is no token of this model"
                elif (
                    logits is not None and gap(logits[0], token, row.library_sampling.top_k) > _TIE
                ):
                    self.report.sampler_fault = (
                        f"it gave token {token} where its logits favour {int(logits[0].argmax())}"
                    )
        return results

    def compare(self, what: str, ours: list[Result], theirs: list[Result]) -> None:
        """Records how far two lists of results differ, and raises if that exceeds the tolerance.

        It takes the median over the positions, because rounding can send a single position to
        another expert in a mixture-of-experts model.
        """
        pairs = zip(ours, theirs, strict=True)
        self.judge(what, float(np.median([difference_of(*pair) for pair in pairs])))

    def judge(self, what: str, difference: float) -> None:
        self.report.differences[what] = difference
        if not difference <= self.report.tolerance:
            raise WrongLogitsError(
                f"{what} disagree by {difference:.2g}, where {self.report.tolerance:g} is allowed"
            )

    def row(
        self, slot: int, tokens: list[int], start: int, end: int, outputs: Outputs | None = None
    ) -> Row:
        row = Row(slot, start, tokens[start:end], outputs or self._outputs)
        if start == 0:  # Each sequence has its own. Their first tokens may be the same.
            row.encoder_states = encoder_states.made_up(self.spec.model, sum(tokens[:2]))
        if self.spec.paging:
            # Slot 0 takes the highest-numbered blocks, and the other slot takes the lowest.
            order = range(self.spec.num_blocks)[:: 1 if slot else -1]
            groups, count = len(self.spec.cache_groups), -(-end // self.spec.block_size)
            # If there are too few, a short window's first blocks are used again.
            row.blocks, *row.other_blocks = (
                list(islice(cycle(order[group::groups]), count)) for group in range(groups)
            )
        return row

    def blocks_for(self, length: int) -> int:
        return -(-length // self.spec.block_size) * len(self.spec.cache_groups)

    def random_tokens(self, count: int) -> list[int]:
        common_ids = range(min(3, self.vocabulary - 1), min(_COMMON_TOKENS, self.vocabulary))
        tokens = self._random.choices(common_ids, k=count)
        if isinstance(self._start_token, int) and 0 <= self._start_token < self.vocabulary:
            tokens[0] = self._start_token
        return tokens

    @staticmethod
    def copy_of(result: Result) -> Result:
        """Returns a copy that outlives the device's next call.

        An embedding is put in the copy's ``logits``, so that it is compared in the same way.
        """
        values = result.logits if result.pooled is None else result.pooled
        copied = None if values is None else values.copy()
        return Result(result.tokens, copied, is_finite=result.is_finite)


def difference_of(one: Result, other: Result) -> float:
    """Returns how far two results' logits differ, relative to their standard deviation.

    Results without logits differ by 0 if their tokens are the same, and otherwise by 1.
    """
    if one.logits is None or other.logits is None:
        return float(one.tokens != other.tokens)
    if other.logits.size < _FEW_LABELS:  # So few values have no spread to speak of.
        return float(abs(one.logits - other.logits).max() / max(abs(other.logits).max(), 1))
    return float((one.logits - other.logits).std() / max(other.logits.std(), 1e-30))


def gap(logits: Logits, token: int, top_k: int) -> float:
    """How far the token's logit lies below the ``top_k`` largest, in standard deviations."""
    floor = np.partition(logits, -top_k)[-top_k]
    return float((floor - logits[token]) / max(logits.std(), 1e-30))
