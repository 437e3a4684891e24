"""Every pair of features through the real engine, with each answer checked against Hugging Face."""

import re
import shutil
import sys
from collections import defaultdict
from itertools import combinations

import pytest
from vllm.lora.request import LoRARequest

from tests.engine.test_options import grammar
from tests.support.engines import Request, configure, engine, metric, params
from tests.support.features import ENGINES, FEATURES, REFUSED, SERVER, TRAFFIC, engine_arguments
from tests.support.models import prompt
from vllm_neuron.ipc.remote import RemoteDevice


def pairs(features):
    return set(combinations(sorted(features), 2))


def test_every_pair_is_covered_or_refused():
    covered = set().union(*map(pairs, (*ENGINES.values(), SERVER)))
    refused = {pair for pair in pairs(FEATURES) if any(each <= set(pair) for each in REFUSED)}
    assert pairs(FEATURES) - covered == refused


@pytest.mark.skipif(not REFUSED, reason="this release takes every pair")
def test_the_others_are_refused_at_start(llama):
    for features in REFUSED:
        with pytest.raises(ValueError, match=r"[Uu]pgrade vLLM"):
            configure(llama, **engine_arguments(features))


@pytest.fixture(scope="module", params=ENGINES)
def running(request, llama):
    features = ENGINES[request.param]
    env = {"VLLM_NEURON_PYTHON": sys.executable} if "child" in features else {}
    with engine(llama, "cpu", env, **engine_arguments(features)) as started:
        started.features = features
        yield started


def observe(stepper, monkeypatch):
    """By prompt, the engine's features that the request is seen to meet."""
    met, known, finish = defaultdict(set), set(), stepper.finish

    def observing(step):
        outcomes = finish(step)
        for index, row in step.rows.items():
            work, tokens = step.works[index], outcomes[index].tokens
            sequence, is_new = work.sequence, work.sequence not in known
            known.add(sequence)
            seen = {
                "speculation": len(tokens) > 1,
                "prefix": is_new and row.start > 0,
                "chunks": row.end < sequence.prompt_len,
                "preemption": is_new and len(sequence.tokens) - len(tokens) > sequence.prompt_len,
                "child": isinstance(stepper.device, RemoteDevice),
            }
            met[tuple(sequence.tokens[: sequence.prompt_len])].update(filter(seen.get, seen))
        return outcomes

    monkeypatch.setattr(stepper, "finish", observing)
    return met


def test_each_pair_meets_in_one_request_and_every_answer_is_right(running, adapters, monkeypatch):
    met = observe(running.worker.model_runner.stepper, monkeypatch)
    preemptions = metric("vllm:num_preemptions_total")
    loras = {None: None} | {i: LoRARequest(f"a{i}", i + 1, adapters[i].path) for i in (0, 1)}
    outputs = running.llm.generate(
        [{"prompt_token_ids": case.prompt} for case in TRAFFIC],
        [
            params(**case.options, **(grammar(regex=case.regex) if case.regex else {}))
            for case in TRAFFIC
        ],
        lora_request=[loras[case.adapter] for case in TRAFFIC],
        use_tqdm=False,
    )
    for case, output in zip(TRAFFIC, outputs, strict=True):
        model = running.model if case.adapter is None else adapters[case.adapter]
        samples = {tuple(each.token_ids) for each in output.outputs}
        assert len(samples) == case.options.get("n", 1), case
        for sample in output.outputs:
            tokens, logprobs = list(sample.token_ids), None
            if "logprobs" in case.features:
                reported = zip(sample.logprobs, tokens, strict=True)
                logprobs = [each[token].logprob for each, token in reported]
            case.check(model, tokens, logprobs)
    occurred = set().union(*(pairs(case.features | met[tuple(case.prompt)]) for case in TRAFFIC))
    assert occurred == pairs(running.features)
    assert metric("vllm:num_preemptions_total") > preemptions


def test_a_prompt_with_one_token_left_to_compute(running):
    """With speculation, 0.35 gives it drafts of -1: after a prefix hit, or beside a decode."""
    first, second = (running.run(Request(prompt(33)))[0] for _ in range(2))
    assert running.rows[0].start == 32
    beside = running.run(Request(prompt(9), params(20)), Request(prompt(1), arrives=2))
    running.assert_greedy(first, second, *beside)


def test_grammars_with_different_numbers_of_drafts(running):
    """The bitmask has a row for each draft, and the releases lay these rows out differently."""
    patterns = ["[0-9]{12}", "(yes|no)( yes| no){8}", "[A-C]{5}-[x-z]{5}"]
    requests = [
        Request(prompt(4 + index), params(50, ignore_eos=False, **grammar(regex=pattern)))
        for index, pattern in enumerate(patterns)
    ]
    for pattern, request in zip(patterns, running.run(*requests), strict=True):
        text = running.llm.get_tokenizer().decode(request.tokens, skip_special_tokens=True)
        assert re.fullmatch(pattern, text)
        assert request.completion.finish_reason == "stop"


def test_the_prefix_cache_tells_versions_of_an_adapter_apart(running, adapters, tmp_path):
    lora = {"lora_request": LoRARequest("changing", 7, str(tmp_path))}
    for adapter in adapters[:2]:
        shutil.copytree(adapter.path, tmp_path, dirs_exist_ok=True)
        for cached in 0, 32:
            (request,) = running.run(Request(prompt(40), extra=lora))
            running.assert_greedy(request, model=adapter)
            assert (request.output.num_cached_tokens or 0) == cached


def test_a_queued_request_keeps_its_adapter(running, adapters, tmp_path):
    core, lora = running.llm.llm_engine, LoRARequest("replaced", 8, str(tmp_path / "adapter"))
    for index, adapter in enumerate(adapters[:2]):
        shutil.copytree(adapter.path, lora.lora_path)
        core.add_request(str(index), {"prompt_token_ids": prompt(41)}, params(), lora_request=lora)
        shutil.rmtree(lora.lora_path)
    answers = {}
    while core.has_unfinished_requests():
        answers |= {int(each.request_id): list(each.outputs[0].token_ids) for each in core.step()}
    assert answers == {index: adapters[index].greedy(prompt(41), 8) for index in (0, 1)}
