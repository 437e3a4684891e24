"""A request's sampling options, in a form that does not depend on the vLLM release."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from vllm_neuron.core.thinking import ThinkingBudget
from vllm_neuron.sampling.types import CANDIDATES, GREEDY, MOST_SUPPRESSED, LibrarySampling, Logits

# A logits processor takes the sequence's tokens so far and its logits. It returns the new logits,
# and may change the old ones in place.
Processor = Callable[[list[int], Logits], Logits]

# NxDI masks logits with -3000 and then divides by the temperature. At temperatures far above this
# one, it can draw a masked token.
HIGHEST_LIBRARY_TEMPERATURE = 20.0


@dataclass(frozen=True, slots=True)
class Options:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is no limit.
    top_p: float = 1.0
    min_p: float = 0.0
    min_p_last: bool = False  # V0 applies min_p after top-p, V1 before.
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_tokens: Sequence[int] = ()
    bad_words: Sequence[Sequence[int]] = ()
    suppressed_tokens: Sequence[int] = ()  # The model's own settings rule these out.
    suppressed_first: Sequence[int] = ()  # They rule these out as an answer's first token.
    min_tokens: int = 0
    max_tokens: int | None = None
    stop_tokens: Collection[int] = ()  # These are banned until min_tokens is reached.
    # The stop tokens that end the request. With ignore_eos, the end-of-sequence token does not.
    ending_tokens: Collection[int] = ()
    has_grammar: bool = False
    thinking: ThinkingBudget | None = None
    processors: Sequence[Processor] = ()
    # These processors do not change the argmax, and run after the temperature is applied.
    late_processors: Sequence[Processor] = ()
    logprobs: int | None = None
    logprob_tokens: Sequence[int] = ()  # These tokens are reported instead of the likeliest.
    prompt_logprobs: int | None = None
    logprobs_mode: str = "raw_logprobs"

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def is_plain_greedy(self) -> bool:
        """Whether the argmax of the raw logits is all that the request needs."""
        is_edited = self._edits_logits() or self.masked_at_first or self.thinking
        wants_logprobs = self.logprobs is not None or self.prompt_logprobs is not None
        return self.is_greedy and not (is_edited or wants_logprobs)

    @property
    def suits_exact_sampler(self) -> bool:
        """Whether the exact sampler can do all that the request needs, if it is given the masks."""
        has_lists = self.allowed_tokens or self.bad_words or self.masked_at_first
        is_raw = self.logprobs is not None and self.logprobs_mode.startswith("raw")
        return not (
            self.logit_bias
            or self.processors
            # Raw logprobs come after a grammar and before the lists, which would take two masks.
            or (is_raw and self.has_grammar and has_lists)
            or self.late_processors
            or len(self.suppressed_tokens) > MOST_SUPPRESSED
            # Top-p would need the total weight of more tokens than the sampler sorts.
            or (self.temperature and self.top_k > CANDIDATES and self.top_p < 1)
            # Beyond these limits, the finite value that masks a logit would overflow or gain
            # weight.
            or self.temperature > 1e6
            or not 0.01 <= self.repetition_penalty <= 100
        )

    @property
    def has_masks(self) -> bool:
        """Whether some tokens are ruled out at every position, even once min_tokens is met."""
        return bool(self.has_grammar or self.allowed_tokens or self.bad_words)

    @property
    def masked_at_first(self) -> int:
        """For how many of an answer's first tokens some further ones are ruled out."""
        return max(self.min_tokens, bool(self.suppressed_first))

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    def library_sampling(self, top_k_limit: int, approximate: bool) -> LibrarySampling | None:
        """Returns the settings for a library's sampler, or None if it cannot serve the request.

        The settings apply once min_tokens is met. A library's sampler is exact for greedy sampling
        and for plain top-k. It cuts top-p one token early, and considers only the ``top_k_limit``
        likeliest tokens, so it serves other requests only if ``approximate`` allows that.
        """
        if not top_k_limit or self._edits_logits():
            return None
        if self.logprobs is not None and self.logprobs_mode.startswith("processed"):
            return None
        if self.is_greedy:
            return GREEDY
        if self.seed is not None or self.min_p or self.late_processors:
            return None
        if self.temperature > HIGHEST_LIBRARY_TEMPERATURE or top_k_limit == 1:
            return None
        if 0 < self.top_k <= top_k_limit and self.top_p == 1:
            return LibrarySampling(self.top_k, 1.0, self.temperature)
        if approximate:
            top_k = min(self.top_k or top_k_limit, top_k_limit)
            return LibrarySampling(top_k, max(self.top_p, 1e-30), self.temperature)
        return None

    def _edits_logits(self) -> bool:
        edits = self.suppressed_tokens, self.logit_bias, self.processors
        return self.has_penalties or self.has_masks or any(edits)
