"""Which features run together in which engine, and traffic that makes them all occur."""

from dataclasses import dataclass

import pytest
import torch

from tests.support import sdk
from tests.support.models import prompt, tokenizer

OF_A_REQUEST = {"grammar", "adapter", "logprobs", "n"}
OF_AN_ENGINE = {"speculation", "prefix", "chunks", "preemption", "replicas", "child"}
FEATURES = OF_A_REQUEST | OF_AN_ENGINE
# test_pairs.py starts these engines, and test_under_load.py starts the server.
if sdk.IS_V0:
    ENGINES = {
        "speculating": FEATURES - {"replicas", "chunks"},
        "overlapping": FEATURES - {"replicas", "speculation", "child"},
    }
    SERVER = FEATURES - {"replicas", "speculation"}
    REFUSED = [{"speculation", "chunks"}, {"replicas"}]
else:
    ENGINES = {
        "speculating": FEATURES - {"replicas"},
        "overlapping": FEATURES - {"replicas", "speculation", "child"},
    }
    SERVER = FEATURES
    REFUSED = []

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
CHUNK = 32
OUTPUT_TOKENS = 40
TOP_K = 2  # vLLM refuses a greedy request with n > 1.
LOGPROBS = 2


def engine_arguments(features):
    """The cache holds less than two whole requests of the traffic, so some are preempted."""
    arguments = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 4, "block_size": 16}
    arguments |= {"enable_prefix_caching": True, "num_gpu_blocks_override": 13}
    arguments |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    if "chunks" in features:
        arguments |= {"enable_chunked_prefill": True, "max_num_batched_tokens": CHUNK}
    if "speculation" in features:
        arguments["speculative_config"] = dict(NGRAM)
    if "replicas" in features:
        arguments["data_parallel_size"] = 2
    return arguments


@dataclass
class Case:
    """One request. Its grammar takes a digit from each of two sets in turn."""

    index: int
    features: set

    @property
    def prompt(self):
        return prompt(32) + prompt(CHUNK + 1 + self.index % 7, self.index)

    @property
    def adapter(self):
        """An index into the ``adapters`` fixture."""
        return self.index % 2 if "adapter" in self.features else None

    @property
    def regex(self):
        if "grammar" not in self.features:
            return None
        return f"([{self._digits(0)}][{self._digits(1)}]){{{OUTPUT_TOKENS}}}"

    @property
    def options(self):
        """By names that SamplingParams and the HTTP routes share."""
        options = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
        if "n" in self.features:
            options |= {"n": 2, "temperature": 1.0, "top_k": TOP_K, "seed": self.index}
        if "logprobs" in self.features:
            options["logprobs"] = LOGPROBS
        return options

    def check(self, model, tokens, logprobs):
        """Compares one sample's tokens, and their logprobs if given, with Hugging Face's."""
        assert len(tokens) == OUTPUT_TOKENS, self
        logits = model.logits(self.prompt + tokens)[len(self.prompt) - 1 : -1].clone()
        if self.regex:
            for parity, digits in enumerate(map(self._digits, (0, 1))):
                mask = torch.full(logits.shape[1:], -torch.inf)
                mask[[DIGITS[each] for each in digits]] = 0
                logits[parity::2] += mask
        best = logits.topk(TOP_K if "n" in self.features else 1)
        assert all(map(list.__contains__, best.indices.tolist(), tokens)), self
        if logprobs is not None:
            if sdk.IS_V0 and "n" in self.features:  # It reports what it sampled from.
                logits[logits < best.values[:, -1:]] = -torch.inf
            expected = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
            assert logprobs == pytest.approx(expected, abs=1e-3), self

    def _digits(self, parity):
        first = self.index + 5 * parity
        return "".join(str(digit % 10) for digit in range(first, first + 3))


DIGITS = dict(zip("0123456789", tokenizer().convert_tokens_to_ids(list("0123456789")), strict=True))
_MIXES = [OF_A_REQUEST, set(), OF_A_REQUEST, {"grammar"}, OF_A_REQUEST, {"adapter", "logprobs"}]
_MIXES += [{"n"}, OF_A_REQUEST, {"grammar", "logprobs"}, OF_A_REQUEST, {"adapter"}, OF_A_REQUEST]
TRAFFIC = [Case(index, features) for index, features in enumerate(_MIXES)]
