"""The soak's requests, and what each must give."""

from __future__ import annotations

import random
import re
import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from vllm import sampling_params
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, SamplingParams

from tests.support import sdk
from tests.support.models import EOS, VOCABULARY, Model, prompt, tokenizer

MAX_LEN = 128
_LONGEST_ANSWER = 8
_TOP_K = 5
_TOKENIZER = tokenizer()
_PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.5}
_PATTERNS = "[0-9]{4}", "(yes|no)!", "[a-f]{2}-[0-9]"
# Of every hundred requests.
SHARES = {
    "greedy": 38,
    "greedy with penalties": 12,
    "greedy with logprobs": 10,
    "sampled": 18,
    "sampled with n > 1": 8,
    "grammar": 7,
    "refused at admission": 4,
    "fails in the sampler": 2,
    "overflowing adapter": 1,
}


@dataclass
class Request:
    kind: str
    prompt: list[int]
    model: Model
    params: Any = None
    lora: Any = None
    expected: list[int] | None = None  # If it is greedy.
    pattern: str | None = None
    expected_cause: str | None = None  # A pattern, if it must fail.
    patience: int | None = None  # After this many steps its client aborts it.
    # What came back. The dictionaries are by the completion's index.
    tokens: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    reasons: dict[int, str] = field(default_factory=dict)
    logprobs: list[Any] = field(default_factory=list)
    cause: str | None = None
    is_aborted: bool = False

    def take(self, output: Any) -> None:
        for each in output.outputs:
            if self.params.output_kind != RequestOutputKind.DELTA:
                self.tokens[each.index], self.logprobs = [], []
            self.tokens[each.index] += each.token_ids
            # With a delta of no tokens, vLLM 0.9.2 gives its own list, to which it then appends.
            self.logprobs += (each.logprobs or [])[: len(each.token_ids)]
            if each.finish_reason:
                self.reasons[each.index] = each.finish_reason
            if each.finish_reason == "error":
                self.cause = str(each.stop_reason)

    def fault(self) -> str | None:
        """What is wrong with the way that it ended."""
        if self.expected_cause:
            if self.is_aborted or re.search(self.expected_cause, self.cause or ""):
                return None
            return f"it should fail with {self.expected_cause!r}, and gave {self.cause!r}"
        if self.cause is not None:
            return f"it failed: {self.cause}"
        if not self.is_aborted:
            wanted = dict.fromkeys(range(self.params.n), "stop" if self.pattern else "length")
            if self.reasons != wanted:
                return f"it ended with {self.reasons}"
        faults = (self._fault_of(index) for index in list(self.tokens))
        return next(filter(None, faults), None)

    def _fault_of(self, index: int) -> str | None:
        tokens = self.tokens[index]
        if self.pattern:
            # vLLM's own text may start with half a character from the end of a random prompt.
            text = _TOKENIZER.decode(tokens, skip_special_tokens=True)
            is_right = self.is_aborted or re.fullmatch(self.pattern, text)
            return None if is_right else f"{text!r} does not match {self.pattern}"
        if len(tokens) != self.params.max_tokens and not self.is_aborted:
            return f"it gave {len(tokens)} tokens of {self.params.max_tokens}"
        if self.expected is not None and tokens != self.expected[: len(tokens)]:
            return f"it gave {tokens}, and Hugging Face {self.expected}"
        if not tokens or (self.expected is not None and self.params.logprobs is None):
            return None
        logits = self.model.logits(self.prompt + tokens[:-1])[-len(tokens) :]
        places = range(len(tokens))
        if self.params.logprobs is not None:
            pairs = zip(self.logprobs, tokens, strict=False)
            given = [each[token].logprob for each, token in pairs if token in each]
            if len(given) != len(tokens):
                return f"the logprobs {self.logprobs} are not those of {tokens}"
            error = (torch.tensor(given) - logits.log_softmax(-1)[places, tokens]).abs().max()
            return None if error < 1e-3 else f"a logprob is off by {error:.3g}"
        if (logits[places, tokens] < logits.topk(_TOP_K).values[:, -1] - 1e-3).any():
            return f"{tokens} are not all among Hugging Face's top {_TOP_K}"
        return None


class Folder:
    """An adapter's folder, whose contents change while requests use it."""

    def __init__(self, path: Path, number: int, adapter: Model) -> None:
        self.path = path
        self.lora = LoRARequest(path.name, number, str(path))
        self.adapter: Model | None = None
        self.write(adapter)

    def write(self, adapter: Model) -> None:
        shutil.copytree(adapter.path, self.path, dirs_exist_ok=True)
        self.adapter = adapter

    def delete(self) -> None:
        shutil.rmtree(self.path)
        self.adapter = None


class Traffic:
    def __init__(self, model: Model, scratch: Path, seed: int) -> None:
        self._chance = random.Random(seed)
        self._model = model
        self._adapters = [
            model.with_adapter("a", 1, r=2, lora_alpha=4, target_modules=["q_proj", "v_proj"]),
            model.with_adapter("b", 2, r=8, lora_alpha=2, target_modules="all-linear"),
            model.with_adapter("c", 3, r=4, target_modules=["k_proj", "down_proj"]),
        ]
        self.folders = [
            Folder(scratch / f"adapter-{number}", number, adapter)
            for number, adapter in enumerate(self._adapters, start=1)
        ]
        self._overflowing = Folder(scratch / "overflowing", 8, self._adapters[1])
        file = self._overflowing.path / "adapter_model.safetensors"
        save_file({name: each * 1e20 for name, each in load_file(file).items()}, file)
        self._missing = LoRARequest("missing", 9, str(scratch))
        # Four prefixes, whose endings lie on both sides of a block's edge.
        self._prompts = [
            prompt(shared) + prompt(own, shared)
            for shared in (0, 16, 32, 64)
            for own in (1, 9, 12, 14, 16, 17)
        ]
        # All are computed now, so that they do not count as growth of the engine's memory.
        self._answers = {
            (each, tuple(tokens), is_penalised): _greedy(each, tokens, is_penalised)
            for each in (model, *self._adapters)
            for tokens in self._prompts
            for is_penalised in (False, True)
        }

    def other_adapter(self, folder: Folder) -> Model:
        return self._chance.choice([each for each in self._adapters if each is not folder.adapter])

    def next(self) -> Request:
        chance = self._chance
        (kind,) = chance.choices(list(SHARES), list(SHARES.values()))
        request = Request(kind, chance.choice(self._prompts), self._model)
        folder = chance.choice(self.folders)
        if chance.random() < 0.35 and folder.adapter:
            request.lora, request.model = folder.lora, folder.adapter
        if chance.random() < 0.1:
            request.patience = chance.randrange(16)
        options = {
            "max_tokens": chance.randint(1, _LONGEST_ANSWER),
            "temperature": 0,
            "ignore_eos": True,
            "output_kind": chance.choice([RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY]),
        }
        request.params = SamplingParams(**options | self._specialise(request))
        return request

    def _specialise(self, request: Request) -> dict[str, Any]:
        """Makes the request one of its kind. Returns that kind's sampling options."""
        kind, chance = request.kind, self._chance
        if kind.startswith("greedy"):
            is_penalised = kind == "greedy with penalties"
            request.expected = self._answers[request.model, tuple(request.prompt), is_penalised]
            return _PENALTIES if is_penalised else {"logprobs": 2} if "logprobs" in kind else {}
        if kind.startswith("sampled"):
            n = 1 if kind == "sampled" else chance.randint(2, 3)
            return {"temperature": 0.9, "top_k": _TOP_K, "n": n, "seed": chance.choice([None, 7])}
        if kind == "grammar":
            request.pattern = chance.choice(_PATTERNS)
            options = {"temperature": 1, "max_tokens": _LONGEST_ANSWER, "ignore_eos": False}
            return options | _grammar(request.pattern)
        if kind == "fails in the sampler":
            request.expected_cause = "(?i)no token|every token"
            only_the_end = {"allowed_token_ids": [EOS], "ignore_eos": False}
            return only_the_end | {"min_tokens": 2, "max_tokens": 4}
        if kind == "overflowing adapter":
            request.lora, request.expected_cause = self._overflowing.lora, "not finite"
            return {}
        request.prompt, request.lora, request.expected_cause = chance.choice(
            [
                ([5, VOCABULARY + 7], None, "out of vocabulary"),
                (prompt(MAX_LEN + 1), None, "maximum"),
                (request.prompt, self._missing, "missing"),
            ]
        )
        return {}


def _grammar(pattern: str) -> dict[str, Any]:
    if sdk.IS_V0:
        return {"guided_decoding": sampling_params.GuidedDecodingParams(regex=pattern)}
    return {"structured_outputs": sampling_params.StructuredOutputsParams(regex=pattern)}


def _greedy(model: Model, tokens: list[int], is_penalised: bool) -> list[int]:
    def penalise(output: list[int], logits: torch.Tensor) -> torch.Tensor:
        seen, factor = list({*tokens, *output}), _PENALTIES["repetition_penalty"]
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
        for token in output:
            logits[token] -= _PENALTIES["frequency_penalty"]
        return logits

    if is_penalised:
        return model.greedy(tokens, _LONGEST_ANSWER, penalise)
    return model.greedy(tokens, _LONGEST_ANSWER)
