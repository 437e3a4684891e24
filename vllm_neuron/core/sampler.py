"""The host's sampler, which supports every sampling option and applies them in vLLM's order."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from vllm_neuron.core.logprobs import report
from vllm_neuron.core.options import Options
from vllm_neuron.core.thinking import Thinking
from vllm_neuron.sampling import selection
from vllm_neuron.sampling.selection import Indices
from vllm_neuron.sampling.types import (
    CANDIDATES,
    TRIES,
    Bitmask,
    ExactSampling,
    Logits,
    Logprobs,
    PenaltyUpdate,
    TokenMask,
)

_BANNED = np.float32(-np.inf)
# Lower exponents give subnormal floats, which are slow, and are negligible beside the largest
# weight, which is 1.
_LOWEST_EXPONENT = np.float32(-87)
_LARGEST = float(np.finfo(np.float32).max)
# At this temperature all tokens weigh the same already. At a higher one, float32 would lose the
# order of their scores, which top-k and top-p go by.
_HIGHEST_TEMPERATURE = 1e30
# Above this, tokens whose scores differ may get equal weights, so top-p must rank them by score.
_FLATTENING_TEMPERATURE = 100
# The lowest temperature could make a score beyond this overflow.
_LARGEST_SCORE = 1e30


class Sampler:
    """Samples for one sequence."""

    def __init__(self, options: Options, prompt: list[int], seed: int) -> None:
        self._options = options
        self._prompt_len = len(prompt)
        self._seed = seed
        self._penalties = Penalties(options, prompt) if options.has_penalties else None
        self.thinking = Thinking(options.thinking) if options.thinking else None
        self._biased = np.array(list(options.logit_bias), np.intp)
        bias = np.array(list(options.logit_bias.values()), np.float64)
        bias = np.where(np.isinf(bias), bias, bias.clip(-_LARGEST, _LARGEST))
        self._bias = bias.astype(np.float32)
        self._suppressed = np.array(options.suppressed_tokens, np.intp)
        self._allowed = np.array(options.allowed_tokens, np.intp)
        self._may_try_again = options.top_p < 1 or options.top_k > CANDIDATES

    def sample(
        self, tokens: list[int], logits: Logits, grammar: Bitmask | None = None
    ) -> tuple[int, Logprobs | None]:
        """Returns the token that follows ``tokens``, and its logprobs if the request wants them.

        It does not change ``logits``.
        """
        options = self._options
        if grammar is not None:
            logits = _masked(logits, grammar)
        scores = self._edit(tokens, logits.copy())
        token = int(scores.argmax())
        if not math.isfinite(scores[token]):
            raise ValueError(
                "No token can be sampled: the request's constraints exclude them all, "
                "or its logits are not finite."
            )
        kept = None
        if options.temperature:
            if options.temperature != 1:
                _apply_temperature(scores, scores[token], options.temperature)
            for processor in options.late_processors:
                scores = processor(tokens, scores)
            kept, weights = self._truncate(scores)
            token = self._draw(scores, kept, weights, len(tokens) - self._prompt_len)
        if options.logprobs is None:
            return token, None
        if options.logprobs_mode.startswith("processed"):
            logits = scores if kept is None else _only(scores, kept)
        return token, self.report(logits, token)

    def exact_sampling(
        self,
        length: int,
        positions: int = 1,
        penalties: PenaltyUpdate | None = None,
        masks: Sequence[TokenMask] = (),
    ) -> ExactSampling:
        """Returns what the exact sampler needs to sample as this does after ``length`` tokens."""
        options, first = self._options, length - self._prompt_len
        filters = options.top_k, options.top_p, options.min_p, options.min_p_last
        uniforms = [0.0] * (TRIES * positions)
        if options.temperature:
            for position in range(positions):
                for attempt in range(TRIES if self._may_try_again else 1):
                    uniforms[TRIES * position + attempt] = self._uniform(first + position, attempt)
        # A count of -1 stands for logprobs that the device cannot list.
        count = -1 if options.logprob_tokens else options.logprobs
        return ExactSampling(
            uniforms, options.temperature, *filters, count, options.logprobs_mode,
            options.suppressed_tokens, penalties, masks, options.has_grammar,
        )  # fmt: skip

    def masks(
        self, tokens: list[int], drafts: list[int], grammar: Bitmask | None
    ) -> list[TokenMask]:
        """Returns the exact sampler's masks for the position after ``tokens``, and each draft."""
        masks = []
        for count in range(len(drafts) + 1):
            bitmasks = [*self._allowed_bitmask, *([] if grammar is None else [grammar[count]])]
            masks.append(TokenMask(bitmasks, self._banned(tokens, drafts[:count])))
        return masks

    def report(self, logits: Logits, token: int) -> Logprobs:
        """Returns the logprobs that the request wants, given that ``token`` was chosen."""
        options = self._options
        count = options.logprobs or 0
        return report(logits, token, count, options.logprobs_mode, options.logprob_tokens)

    def _edit(self, tokens: list[int], scores: Logits) -> Logits:
        """Applies the options that come before the temperature. It may change ``scores``."""
        options = self._options
        if len(self._allowed):
            scores = _only(scores, self._allowed)
        if len(self._suppressed):
            scores[self._suppressed] = _BANNED
        if banned := self._banned(tokens, []):
            scores[banned] = _BANNED
        if len(self._biased):
            scores[self._biased] += self._bias
        for processor in options.processors:
            scores = processor(tokens, scores)
        if self._penalties:
            self._penalties.apply(tokens, scores)
        if self.thinking and (forced := self.thinking.forced_token(tokens)) is not None:
            scores[:] = _BANNED
            scores[forced] = 0
        return scores

    def _banned(self, tokens: list[int], drafts: list[int]) -> list[int]:
        """Returns the tokens that are ruled out after these, and not at every position."""
        options, generated = self._options, len(tokens) + len(drafts) - self._prompt_len
        banned = list(options.stop_tokens) if generated < options.min_tokens else []
        banned += () if generated else options.suppressed_first
        for *prefix, last in options.bad_words:
            count = len(prefix)
            if count <= generated and (not count or (tokens[-count:] + drafts)[-count:] == prefix):
                banned.append(last)
        return banned

    @functools.cached_property
    def _allowed_bitmask(self) -> list[Bitmask]:
        """A list of that one bitmask, or an empty list if every token is allowed."""
        if not len(self._allowed):
            return []
        bits = np.zeros((self._allowed.max() // 32 + 1) * 32, np.bool_)
        bits[self._allowed] = True
        return [np.packbits(bits, bitorder="little").view(np.int32)]

    def _truncate(self, scores: Logits) -> tuple[Indices | None, Logits]:
        """Returns the tokens that pass top-k, min-p and top-p, and their unnormalised weights.

        The tokens are None if none of those options applies.
        """
        options = self._options
        kept = None
        if 0 < options.top_k < len(scores):
            kept = selection.at_least_kth(scores, options.top_k)
        weights = _weights(scores if kept is None else scores[kept])

        def keep_only(indices: Indices) -> tuple[Indices, Logits]:
            return indices if kept is None else kept[indices], weights[indices]

        if options.min_p and not options.min_p_last:
            kept, weights = keep_only(np.flatnonzero(weights >= options.min_p))
        if options.top_p < 1:
            nucleus = selection.nucleus(weights, options.top_p)
            if options.temperature > _FLATTENING_TEMPERATURE:
                order = np.argsort(scores if kept is None else scores[kept], kind="stable")
                nucleus = np.sort(order[-len(nucleus) :])
            kept, weights = keep_only(nucleus)
        if options.min_p and options.min_p_last:
            kept, weights = keep_only(np.flatnonzero(weights >= options.min_p))
        return kept, weights

    def _draw(self, scores: Logits, kept: Indices | None, weights: Logits, position: int) -> int:
        """Draws one of the ``kept`` tokens, by the rule that CANDIDATES' comment gives."""
        if kept is None:
            return selection.draw(weights, self._uniform(position))
        attempts = 0
        if self._may_try_again and np.count_nonzero(scores >= scores[kept].min()) >= CANDIDATES:
            options, attempts = self._options, TRIES
            if 0 < options.top_k <= CANDIDATES:
                scores = _only(scores, selection.at_least_kth(scores, options.top_k))
            uncut = _weights(scores)
            if options.min_p:
                np.putmask(uncut, uncut < options.min_p, 0)
            for attempt in range(attempts):
                if (token := selection.draw(uncut, self._uniform(position, attempt))) in kept:
                    return token
        return int(kept[selection.draw(weights, self._uniform(position, attempts))])

    def _uniform(self, position: int, attempt: int = 0) -> float:
        """Returns a random number in [0, 1) for one position of the output.

        It depends only on the seed and the arguments, so batching, preemption and drafts do not
        change what is sampled.
        """
        text = f"{self._seed} {position}" + " again" * attempt
        digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 11) / 2**53


def _apply_temperature(scores: Logits, peak: float, temperature: float) -> None:
    with np.errstate(over="ignore"):  # A score that falls out of range has no weight anyway.
        if abs(peak) > _LARGEST_SCORE:
            scores -= peak
        scores *= np.float32(1 / min(temperature, _HIGHEST_TEMPERATURE))


def _weights(scores: Logits) -> Logits:
    """Returns the softmax's numerators, of which the largest is 1."""
    weights: Logits = scores - scores.max()
    if weights.min() < _LOWEST_EXPONENT:
        np.putmask(weights, weights < _LOWEST_EXPONENT, _BANNED)
    return np.exp(weights, out=weights)


def _only(scores: Logits, kept: Indices) -> Logits:
    """Returns a copy of ``scores`` in which every token but the ``kept`` ones is banned."""
    rest = np.full_like(scores, _BANNED)
    rest[kept] = scores[kept]
    return rest


def _masked(logits: Logits, grammar: Bitmask) -> Logits:
    allowed = np.unpackbits(grammar.view(np.uint8), count=len(logits), bitorder="little")
    return np.where(allowed.view(np.bool_), logits, _BANNED)


class Penalties:
    """One sequence's penalties. They touch only the logits of tokens that the sequence has used."""

    def __init__(self, options: Options, prompt: list[int]) -> None:
        self._options = options
        used = dict.fromkeys(prompt) if options.repetition_penalty != 1 else {}
        # For each used token, its index in the two arrays below.
        self._place = {token: place for place, token in enumerate(used)}
        self._tokens = np.array(list(used), np.intp)
        # The sum of each token's frequency and presence penalties.
        self._subtracted: Logits = np.zeros(len(used), np.float32)
        self._generated: set[int] = set()
        self._counted = len(prompt)

    def apply(self, tokens: list[int], logits: Logits) -> None:
        """Penalises ``logits`` in place. Between calls, ``tokens`` may only be appended to."""
        for token in tokens[self._counted :]:
            self._count(token)
        self._counted = len(tokens)
        used = self._tokens[: len(self._place)]
        values = logits[used]
        if (penalty := self._options.repetition_penalty) != 1:
            values = np.where(values > 0, values / penalty, values * penalty)
        logits[used] = values - self._subtracted[: len(used)]

    def _count(self, token: int) -> None:
        place = self._place.setdefault(token, len(self._place))
        if place == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, place + 64))
            self._subtracted = np.pad(self._subtracted, (0, place + 64))
        self._tokens[place] = token
        self._subtracted[place] += self._options.frequency_penalty
        if token not in self._generated:
            self._generated.add(token)
            self._subtracted[place] += self._options.presence_penalty
