"""Times a typical request on the cost model, and says how far that can be trusted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm.engine.arg_utils import human_readable_int

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.cost.rates import NOMINAL
from vllm_neuron.model.architecture import experts_per_token, is_recurrent, shared_meta_model
from vllm_neuron.settings import paging

_BASIS = (
    "Speeds are estimates, not measurements. They count what a core reads, multiplies and sends, "
    "at rates that others measured on Trn1. Published steps of dense models mostly lie within a "
    "factor of 1.5. Queues, drafts, adapters, towers and the network between hosts are not counted."
)
_WITH_EXPERTS = (
    " This model has experts, for which the estimate is poor: three published steps took 0.7 to "
    "1.6 times as long, and gathers of 8-bit experts have taken many times as long."
)
_PROMPT, _ANSWER = 2048, 256


@dataclass(frozen=True)
class Request:
    """The tokens of a typical request. Those that the user left open are 0."""

    input_tokens: int = 0
    cached_tokens: int = 0  # How many of the input's are a prefix hit.
    output_tokens: int = 0

    @classmethod
    def parse(cls, *texts: str | None) -> Request:
        try:
            counts = [human_readable_int(each or "0") for each in texts]
        except Exception:  # vLLM raises argparse's error for some.
            counts = [-1]
        if min(counts) < 0:
            raise ValueError(
                "--input-tokens, --cached-tokens and --output-tokens take a number, such as 30k."
            )
        return cls(*counts)

    @property
    def length(self) -> int:
        return self.input_tokens + self.output_tokens

    def completed(self, longest: int, is_chosen: bool, prompt: int | None = None) -> Request:
        """``longest`` is the model's length or the user's, and ``prompt`` the mean of a sample."""
        answer = self.output_tokens or min(_ANSWER, longest // 2)
        usual = prompt or (longest // 4 if is_chosen else _PROMPT)
        prompt = self.input_tokens or max(min(usual, longest - answer), 1)
        if prompt + answer > longest:
            raise ValueError(
                f"A request of {prompt} input and {answer} output tokens is longer than "
                f"{longest}, the most that can be served. Lower --input-tokens or --output-tokens."
            )
        if self.cached_tokens >= prompt:
            raise ValueError(f"--cached-tokens must be below the {prompt} of --input-tokens.")
        return Request(prompt, self.cached_tokens, answer)

    def within(self, length: int) -> Request:
        """Returns it with as much of its input as a server of that length takes."""
        answer = min(self.output_tokens, length - 1)
        prompt = min(self.input_tokens, length - answer)
        return Request(prompt, min(self.cached_tokens, prompt - 1), answer)


class Speed(NamedTuple):
    """Of one replica, while it runs as many typical requests as it can."""

    first_token_ms: float
    token_ms: float
    tokens_per_second: float  # Of output, with the time that the prefills take from decoding.


def basis(spec: Spec) -> str:
    has_experts = experts_per_token(shared_meta_model(spec.model).config)
    return _BASIS + (_WITH_EXPERTS if has_experts else "")


def floor_ms(size: float) -> float:
    """Returns the time that a core needs to read this many bytes."""
    return size / NOMINAL.streaming * 1e3


def conversations(spec: Spec, length: int) -> int:
    """Returns how many conversations of this length one replica's cache holds."""
    held = int(paging.sequences_held(replace(spec, max_len=length)))
    # A recurrent model can continue one only from its states.
    return min(held, spec.slots + spec.snapshots) if is_recurrent(spec.model) else held


def of(spec: Spec, request: Request, running: int, hits_prefixes: bool) -> Speed | None:
    """Returns None if the model's code cannot be counted.

    A token passes through all stages in turn, in a step with a share of the sequences. A prefill
    keeps only one stage busy at a time.
    """
    stages, cached = len(spec.stages) or 1, request.cached_tokens * hits_prefixes
    try:
        cost = CostModel(spec)
        token = cost.decode_ms([request.length] * -(-running // stages))
        first = cost.prefill_ms(cached - cached % spec.block_size, request.input_tokens)
    except UnsupportedError:
        return None
    request_ms = first / stages + (request.output_tokens - 1) * token / running
    return Speed(first, token, 1e3 * request.output_tokens / request_ms)
