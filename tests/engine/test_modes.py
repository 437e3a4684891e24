"""Settings that need an engine of their own."""

import pytest

from tests.support import sdk
from tests.support.engines import PAGED, SLOT_CACHE, Request, engine, metric, params
from tests.support.models import prompt
from vllm_neuron.device.interface import LAST_SAMPLED, Outputs
from vllm_neuron.frameworks.registry import NXDI


def mixed():
    return [
        Request(prompt(3), params(20)),
        Request(prompt(17), params(9, temperature=1.0, seed=1), arrives=2),
        Request(prompt(120), params(25, logprobs=1)),
        Request(prompt(6), params(7, presence_penalty=1.0), arrives=5),
        Request(prompt(7), params(30, stop_token_ids=list(range(2, 50))), arrives=6),
    ]


@pytest.mark.parametrize("cache", [SLOT_CACHE, PAGED], ids=["slots", "paged"])
def test_overlap_changes_no_output(llama, cache):
    off = {"disable_async_output_proc": True} if sdk.IS_V0 else {"async_scheduling": False}
    outputs, fed_back = [], []
    for arguments in {}, off:
        with engine(llama, "neuron", **cache, **arguments) as running:
            outputs.append([request.tokens for request in running.run(*mixed())])
            fed_back.append(any(row.tokens == [LAST_SAMPLED] for row in running.rows))
    assert outputs[0] == outputs[1]
    assert fed_back == [not sdk.IS_V0 and sdk.FRAMEWORK == NXDI, False]


def test_host_mode(llama, where):
    with engine(llama, where, {"NEURON_ON_DEVICE_SAMPLING_DISABLED": "1"}) as running:
        running.assert_greedy(*running.run(Request(prompt(3)), Request(prompt(9), arrives=1)))
        assert {row.outputs for row in running.rows} == {Outputs.LOGITS}


def test_device_mode_keeps_top_p_on_the_device(llama):
    with engine(llama, "neuron", {"VLLM_NEURON_SAMPLING": "device"}) as running:
        greedy, nucleus, _ = running.run(
            Request(prompt(3)),
            Request(prompt(4), params(temperature=1.0, top_p=1e-4)),
            Request(prompt(5), params(temperature=1.0), arrives=1),
        )
        running.assert_greedy(greedy, nucleus)
        assert {row.outputs for row in running.rows} == {Outputs.TOKEN}
        if running.is_tnx:
            with pytest.raises(Exception, match=r"seed.*VLLM_NEURON_SAMPLING=exact"):
                running.run(Request(prompt(3), params(temperature=1.0, seed=1)))


def test_the_scoring_graph_takes_32_tokens_a_call(llama):
    with engine(llama, "neuron", {"VLLM_NEURON_SCORING_WIDTH": "32"}) as running:
        given, before = prompt(194), metric("neuron:graph_calls_total")
        (request,) = running.run(Request(given, params(1, prompt_logprobs=0)))
        # V0 sees that a request has ended one step late.
        assert metric("neuron:graph_calls_total") - before == 1 + 192 // 32 + 1 + sdk.IS_V0
        expected = llama.logits(given).log_softmax(-1)[range(193), given[1:]].tolist()
        reported = zip(request.output.prompt_logprobs[1:], given[1:], strict=True)
        assert [each[token].logprob for each, token in reported] == pytest.approx(
            expected, abs=1e-4
        )


@pytest.mark.skipif(sdk.IS_V0, reason="V0 takes processors with each request")
def test_custom_logits_processors(llama, where):
    from tests.support.processors import Counting

    with engine(llama, where, logits_processors=[Counting]) as running:
        plain, first, broken, second = running.run(
            Request(prompt(3), params(12)),
            Request(prompt(4), params(4, extra_args={"target": 10})),
            Request(prompt(5), params(4, extra_args={"target": -1}), arrives=1),
            Request(prompt(6), params(3, extra_args={"target": 70}, temperature=1.0), arrives=6),
        )
        running.assert_greedy(plain)
        assert (first.tokens, second.tokens) == ([10, 11, 12, 13], [70, 71, 72])
        assert broken.completion.finish_reason == "error"
        assert "no such target" in broken.completion.stop_reason
        assert running.is_tnx or running.rows[0].outputs is Outputs.TOKEN


@pytest.mark.skipif(sdk.IS_V0, reason="V0 takes processors with each request")
def test_a_processor_sees_nothing_of_the_request_before(llama):
    """That one still has a step in flight when its instance of the processor is handed on."""
    from tests.support.processors import Counting

    with engine(llama, logits_processors=[Counting], max_num_seqs=1) as running:
        stopping = params(20, extra_args={"target": 100}, stop_token_ids=[105])
        for request in running.run(*(Request(prompt(3 + i), stopping) for i in range(3))):
            assert request.tokens == list(range(100, 106))


@pytest.mark.skipif(not sdk.IS_V0, reason="V1 takes processors with the engine")
def test_per_request_logits_processors(shared):
    from vllm.worker.model_runner_base import InputProcessingError

    def counting(given, output, logits):
        logits[given[0] + len(output)] += 1000
        return logits

    def broken(output, logits):
        return logits if len(output) < 2 else None.missing

    core, tokens, errors = shared.llm.llm_engine, {}, []
    for name, processors in ("plain", None), ("broken", [broken]), ("counting", [counting]):
        given = {"prompt_token_ids": [10, len(name)]}
        core.add_request(name, given, params(5, logits_processors=processors))
    while core.has_unfinished_requests():
        try:
            tokens |= {each.request_id: list(each.outputs[0].token_ids) for each in core.step()}
        except InputProcessingError as error:  # vLLM's server sends this to one client.
            errors.append(error.request_id)
    assert errors == ["broken"]
    assert tokens["counting"] == [10, 11, 12, 13, 14]
    assert tokens["plain"] == shared.model.greedy([10, 5], 5)


@pytest.mark.skipif(not sdk.IS_V0, reason="V0's worker")
def test_the_v0_workers_interface(shared):
    import torch
    from vllm.worker.worker_base import LocalOrDistributedWorkerBase

    from vllm_neuron.v0.worker import NeuronWorker

    config = shared.llm.llm_engine.vllm_config
    worker = NeuronWorker(config, 0, 0, shared.worker.distributed_init_method)
    assert isinstance(worker, LocalOrDistributedWorkerBase) and not worker.is_driver_worker
    assert (worker.do_metadata_broadcast, worker.kv_cache) == (False, None)
    assert (torch.distributed.get_backend(), torch.distributed.get_world_size()) == ("gloo", 1)
    with pytest.raises(ValueError, match="built for"):
        worker.initialize_cache(3, 0)
