"""Under any traffic and any faults, each request gets the tokens that it would get alone.

These tests need no vLLM and are seeded. `make test-core` runs many more examples, with new seeds.
"""

import itertools
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.core import fake_device
from tests.core.fake_device import (
    CRASH,
    OVERFLOW,
    OVERFLOWING_WEIGHTS,
    PICTURE_AT,
    WEIGHTS_FILE,
    FakeDevice,
)
from tests.core.fake_engine import FakeEngine, Request, grammar
from vllm_neuron.core import snapshots
from vllm_neuron.core.adapter_files import snapshot
from vllm_neuron.core.draft_policy import DraftPolicy, StepTimes
from vllm_neuron.core.logprobs import report
from vllm_neuron.core.options import Options
from vllm_neuron.core.sampler import Sampler
from vllm_neuron.device.interface import Capabilities
from vllm_neuron.device.spec import Lora, Paging, Spec, Speculation
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.locality import Locality

EXAMPLES = int(os.environ.get("TEST_CORE_EXAMPLES", 0))
MAX_LEN, BLOCK, SLOTS = 32, 4, 3

CACHES = {
    "slots": (None, {}),
    "paged": (Paging(BLOCK, 14, 8), {"prefill_chunk": 5, "clears_blocks": True}),
    "paged-at-marks": (
        Paging(BLOCK, 14, 8),
        {"resume_positions": range(0, MAX_LEN, 8), "clears_blocks": True},
    ),
    "recurrent": (Paging(BLOCK, 14, 8), {"prefill_chunk": 5, "is_recurrent": True}),
    "snapshots": (Paging(BLOCK, 14, 8, snapshots=4), {"prefill_chunk": 5, "is_recurrent": True}),
    "windows": (
        Paging(BLOCK, 30, 8, (Locality(), Locality(window=5), Locality(window=5))),
        {"prefill_chunk": 5, "clears_blocks": True},
    ),
    "only-a-window": (Paging(BLOCK, 11, 8, (Locality(window=3),)), {"clears_blocks": True}),
    "chunks": (Paging(BLOCK, 22, 8, (Locality(), Locality(chunk=8))), {}),
}
# How many blocks these caches have in host memory. The windows' cache often has to evict there.
HOST_BLOCKS = {"paged-offload": 40, "windows-offload": 24}
CACHES |= {name: CACHES[name.removesuffix("-offload")] for name in HOST_BLOCKS}
SAMPLERS = {
    "host": {},
    "library": {"max_top_k": 4},
    "chained": {"max_top_k": 4, "feeds_back_tokens": True},
    "exact": {
        "max_top_k": 1,
        "has_exact_sampler": True,
        "feeds_back_tokens": True,
        "keeps_last_tokens": True,
        "applies_masks": True,
    },
}
DRAFTS = {
    "plain": (None, {}),
    "ngram": (Speculation("ngram", 3, lookup_min=1, lookup_max=2), {}),
    "draft": (Speculation("draft_model", 3), {"has_draft_model": True}),
    "head": (Speculation("mtp", 3), {"has_draft_head": True}),
    "fused": (
        Speculation("draft_model", 3, fused=True),
        {"has_draft_model": True, "has_fused_speculation": True},
    ),
}


def has_windows(cache):
    paging = CACHES[cache][0]
    return bool(paging and paging.groups[-1].size)


# A fused graph has a slot cache of its own.
COMBINATIONS = [
    each
    for each in itertools.product(CACHES, SAMPLERS, DRAFTS)
    if (each[2] != "fused" or each[0] == "slots")
    and (each[2] == "plain" or each[1] != "chained")  # Steps with drafts never overlap.
    and (each[1] in ("host", "exact") or not CACHES[each[0]][1].get("is_recurrent"))
    and (each[1] == "exact" or each[2] != "head")
    and (each[1] in ("host", "exact") or not has_windows(each[0]))  # As on static graphs.
    and ((each[1] == "exact" and each[2] != "draft") or each[0] not in HOST_BLOCKS)
]

OPTIONS = {
    "greedy": {},
    "stops": {"ending_tokens": {1}},
    "seeded": {"temperature": 1.0, "seed": 3},
    "penalised": {"repetition_penalty": 3.0, "frequency_penalty": 0.5},
    "logprobs": {"logprobs": 1},
    "grammar": {"has_grammar": True},
    "sampled grammar": {"has_grammar": True, "temperature": 2.0, "seed": 4, "presence_penalty": 1},
    "lists": {"allowed_tokens": [0, 1, 2, 5], "bad_words": [[0, 0], [2], [1, 0, 1]]},
    "goes on": {"ending_tokens": {0}, "stop_tokens": {0}, "min_tokens": 3},
    "scored": {"prompt_logprobs": 0},
    "watched": {},
    "raises": {},
    "says overflow": {},
    "says crash": {},
}
COMMON_PREFIXES = [], [3, 1, 4, 1, 5], [2, 7, 1, 8, 2, 8, 1, 8, 2, 8, 4, 5, 9]
NAMES = st.sampled_from("ab")

ARRIVALS = st.tuples(
    st.just("arrive"),
    st.sampled_from(COMMON_PREFIXES),
    st.lists(st.integers(0, OVERFLOW - 1), min_size=1, max_size=8),
    st.sampled_from([None] * 12 + [OVERFLOW, OVERFLOW, CRASH]),
    st.sampled_from(["greedy"] * 3 + ["penalised"] * 2 + ["watched"] + list(OPTIONS)),
    st.integers(1, 9),
    st.none() | NAMES,
    st.sampled_from([0, 0, 100, 200]),
)
EVENTS = st.one_of(
    ARRIVALS,
    ARRIVALS.map(tuple),  # Twice, so that arrivals are twice as likely as each other event.
    st.tuples(
        st.just("go_on"),
        st.integers(0, 4),
        st.integers(0, 3),
        st.lists(st.integers(0, OVERFLOW - 1), min_size=1, max_size=4),
        st.sampled_from(["greedy", "grammar", "penalised"]),
    ),
    st.tuples(st.just("steps"), st.integers(1, 3), st.sampled_from([3, 7, 32])),
    st.tuples(st.sampled_from(["abort", "preempt", "kill"]), st.integers(0, 4)),
    st.tuples(st.just("save"), NAMES, st.sampled_from(["1", "2", "3", OVERFLOWING_WEIGHTS, None])),
)


def processor_of(kind, prompt, request=None):
    def process(tokens, logits):
        # vLLM hands a processor's instance on to another request when this one ends.
        assert request is None or not request().is_finished or pytest.fail("It has ended.")
        if len(tokens) == len(prompt) + 2:
            if kind == "raises":
                raise ValueError("The processor raised.")
            logits[{"says overflow": OVERFLOW, "says crash": CRASH}.get(kind, 2)] = 1e6
        return logits

    return [process] if kind in ("watched", "raises", "says overflow", "says crash") else []


def alone(request, kind, weights):
    """The request's tokens, their logprobs, and the words of the error that ends it, if any."""
    options = replace(request.options, processors=processor_of(kind, request.prompt))
    tokens, reported = list(request.prompt), []
    sampler = Sampler(options, request.prompt, options.seed)
    while len(reported) < options.max_tokens:
        cells = fake_device.cells_of(tokens, weights, request.picture, request.groups)
        logits = fake_device.logits_of(cells[-1])
        overflows = bool(np.isnan(logits).any())
        if CRASH in tokens or overflows:
            error = "crashes the device" * (CRASH in tokens), "not finite" * overflows
            return tokens[len(request.prompt) :], reported, [each for each in error if each]
        try:
            token, logprobs = sampler.sample(
                tokens, logits, grammar(tokens) if options.has_grammar else None
            )
        except ValueError as error:
            return tokens[len(request.prompt) :], reported, [str(error)]
        tokens.append(token)
        reported.append(logprobs)
        if token in options.ending_tokens:
            break
    return tokens[len(request.prompt) :], reported, []


class Traffic:
    def __init__(self, spec, capabilities, overlaps, folder):
        self.device = FakeDevice(spec, capabilities)
        self.engine = FakeEngine(self.device, spec, overlaps)
        self.requests = {}  # With each one's kind, and the weights that it was admitted with.
        self._folder, self._weights, self._versions = folder, {}, itertools.count(1)
        self._groups = spec.cache_groups
        self._has_adapters, self._kills = not capabilities.has_fused_speculation, 1
        # Only static graphs take images. They have no fused graph, and resume anywhere.
        self._takes_pictures = self._has_adapters and not capabilities.resume_positions
        self.save("a", "1")
        self.save("b", "2")

    def arrive(self, prefix, rest, poison, kind, max_tokens, name, picture=0):
        prompt = [*prefix, *rest[:1], *([poison] if poison else []), *rest[1:]]
        name = name if self._has_adapters and self._weights.get(name) else None
        processors = processor_of(kind, prompt, lambda: request)
        options = Options(max_tokens=max_tokens, processors=processors, **OPTIONS[kind])
        request = Request(prompt, options, name, name and snapshot(str(self._folder / name)))
        request.picture = picture if prefix and self._takes_pictures else 0
        request.groups = self._groups
        self.requests[request] = kind, self._weights.get(name)
        self.engine.waiting.append(request)

    def go_on(self, index, dropped, rest, kind):
        """The next turn of a conversation, whose history may have lost its last tokens."""
        for last in list(self.requests)[-1 - index :][:1]:
            history = [each for each in last.tokens[: -dropped or None] if each < OVERFLOW]
            if PICTURE_AT < len(history) <= 18:
                self.arrive(history, rest, None, kind, 9, last.adapter_name, last.picture)

    def steps(self, count, budget):
        for _ in range(count):
            self.engine.step(budget)

    def abort(self, index):
        for request in list(self.requests)[-1 - index :][:1]:
            self.engine.abort(request)

    def preempt(self, index):
        for request in self.engine.running[index % SLOTS :][:1]:
            self.engine.preempt(request)

    def kill(self, calls):
        """Once, and never beside a request that crashes the device: a kill at the very moment at
        which an innocent request runs alone would rightly be blamed on it."""
        if self._kills:
            self.device.dies_in, self._kills = calls, 0

    def save(self, name, weights):
        """Replaces the adapter's files, or deletes them."""
        shutil.rmtree(self._folder / name, ignore_errors=True)
        self._weights[name] = weights
        if weights:
            (self._folder / name).mkdir()
            (file := self._folder / name / WEIGHTS_FILE).write_text(weights)
            os.utime(file, ns=(0, next(self._versions)))  # A clock tick outlasts several saves.


@pytest.fixture(autouse=True)
def snapshots_of_short_sequences(monkeypatch):
    for name, tokens in ("FEW_TOKENS", 2), ("TEMPLATE_TOKENS", 1), ("ANSWER_INTERVAL", BLOCK):
        monkeypatch.setattr(snapshots, name, tokens)


def may_crash(events):
    return any(
        each[3] == CRASH or each[4] == "says crash" for each in events if each[0] == "arrive"
    )


@pytest.mark.parametrize(("cache", "sampler", "drafts"), COMBINATIONS)
@settings(
    max_examples=EXAMPLES or 20,
    derandomize=not EXAMPLES,
    phases=list(Phase) if EXAMPLES else [Phase.generate],  # Shrinking a failure takes minutes.
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(events=st.lists(EVENTS, min_size=12, max_size=30), overlaps=st.booleans())
def test_each_request_gets_its_own_answer(cache, sampler, drafts, events, overlaps):
    (paging, of_cache), (speculation, of_drafts) = CACHES[cache], DRAFTS[drafts]
    capabilities = Capabilities(cache_bytes=0, **of_cache, **SAMPLERS[sampler], **of_drafts)
    fuses = capabilities.has_fused_speculation and capabilities.has_exact_sampler
    capabilities = replace(capabilities, fuses_exact_sampler=fuses)
    spec = Spec("fake", Checkpoint("m", {}), "float32", MAX_LEN, SLOTS)
    spec = replace(spec, paging=paging, speculation=speculation, lora=Lora(2, 8))
    spec = replace(spec, offload_bytes=HOST_BLOCKS.get(cache, 0))
    with tempfile.TemporaryDirectory() as folder:
        traffic = Traffic(
            spec, capabilities, overlaps and drafts in ("plain", "head"), Path(folder)
        )
        # A head drafts for a lone row, and so starts and stops all the time.
        times = [StepTimes(1, MAX_LEN, 1, 1), StepTimes(SLOTS, MAX_LEN, 1, 9)]
        traffic.engine.stepper.drafter.policy = DraftPolicy(times, 3, is_timed=False)
        for name, *arguments in events:
            if not (name == "kill" and may_crash(events)):
                getattr(traffic, name)(*arguments)
        for _ in range(1000):
            if not traffic.engine.is_idle:
                traffic.steps(1, 7)
    assert traffic.engine.is_idle
    # The core recovers from any exception, so a broken assertion of the fake device shows here.
    assert traffic.engine.stepper.timed_device.stats.restarts == traffic.device.losses
    # The test of a prefix takes the first token from 3 up that the request lacks.
    tests_with_poison = any({*range(3, OVERFLOW)} <= {*each.tokens} for each in traffic.requests)
    if capabilities.clears_blocks and not (traffic.device.losses or tests_with_poison):
        assert not traffic.device.full_clears
    for request, (kind, weights) in traffic.requests.items():
        tokens, logprobs, errors = alone(request, kind, weights)
        if request.is_aborted or errors:  # A failure takes the rest of its step's tokens with it.
            assert request.output == tokens[: len(request.output)]
            assert request.is_aborted or any(each in str(request.error) for each in errors)
            continue
        assert (request.output, request.error) == (tokens, None)
        if kind == "logprobs":
            assert request.logprobs == logprobs
        if kind == "scored" and tokens:
            cells = fake_device.cells_of(request.prompt, weights, request.picture, request.groups)
            assert request.prompt_logprobs == [
                report(fake_device.logits_of(cell), token, 0, "raw_logprobs")
                for cell, token in zip(cells, request.prompt[1:], strict=False)
            ]
