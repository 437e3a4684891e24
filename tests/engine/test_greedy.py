"""Greedy tokens equal Hugging Face's, however the requests arrive."""

from tests.support import sdk
from tests.support.engines import Request, params
from tests.support.models import prompt


def test_staggered_arrivals_and_reused_slots(shared):
    requests = [
        Request(prompt(1 + 7 * i % 40, i), params(3 + 5 * i % 11), arrives=i // 2 * 3)
        for i in range(12)
    ]
    shared.assert_greedy(*shared.run(*requests))


def test_prompts_at_each_edge(shared):
    lengths = [1, 2, 15, 16, 17, 127, 128, 129, 254, 255]
    shared.assert_greedy(*shared.run(*(Request(prompt(n), params(4)) for n in lengths)))


def test_decoding_crosses_a_bucket_and_stops_at_the_limit(shared):
    crossing, last = shared.run(Request(prompt(124), params(9)), Request(prompt(249), params(50)))
    shared.assert_greedy(crossing, last)
    assert (len(last.tokens), last.completion.finish_reason) == (7, "length")


def test_aborts_free_their_slots(shared):
    doomed = [Request(prompt(9 + i), params(99), aborts=2 * i + 1) for i in range(4)]
    others = [Request(prompt(20 + i), params(6 + i), arrives=i) for i in range(5)]
    shared.run(*doomed, *others)
    shared.assert_greedy(*others)
    assert all(request.finished_at is None for request in doomed)


def test_a_request_id_is_used_again(shared):
    for length in 5, 30:
        shared.assert_greedy(*shared.run(Request(prompt(length), id="again")))


def test_the_same_prompt_four_times(shared):
    shared.assert_greedy(*shared.run(*(Request(prompt(29), params(24)) for _ in range(4))))


def test_greedy_rows_beside_sampled_ones(shared):
    sampled = [
        Request(prompt(3), params(12, temperature=1.5, top_k=3)),
        Request(prompt(6), params(12, temperature=2.0, top_k=9), arrives=1),
    ]
    greedy = [Request(prompt(4), params(12)), Request(prompt(8), params(12), arrives=2)]
    shared.run(sampled[0], greedy[0], sampled[1], greedy[1])
    shared.assert_greedy(*greedy)
    for request in sampled:
        logits = shared.model.logits(request.prompt + request.tokens)[len(request.prompt) - 1 : -1]
        ranks = [
            int((row >= row[token]).sum())
            for row, token in zip(logits, request.tokens, strict=True)
        ]
        assert 1 < max(ranks) <= request.params.top_k


def test_a_full_queue_is_never_preempted(shared):
    """Each request is prefilled once, and decodes fill the batch."""
    requests = shared.run(*(Request(prompt(10 + i, "full"), params(20)) for i in range(12)))
    shared.assert_greedy(*requests)
    assert sum(row.start == 0 for row in shared.rows) == 12
    assert sum(len(call) == 4 for call in shared.calls) >= 54


def test_the_worker_sizes_its_cache(shared):
    spec, cache = shared.spec, shared.worker.cache_config
    running, blocks = 4 * 256 // 16 + 1 if spec.paging else 5, cache.num_gpu_blocks
    keeps_prefixes = spec.paging and not spec.cpu
    assert blocks == spec.num_blocks and (blocks > running if keeps_prefixes else blocks == running)
    if sdk.IS_V0:
        assert shared.worker.determine_num_available_blocks() == (blocks, 0)
    # Two layers, keys and values, two heads of 16 floats.
    assert shared.worker.get_cache_block_size_bytes() == 2 * 2 * 2 * 16 * 4 * cache.block_size
