"""Blocks of compiled graphs go to host memory and back, whatever the cache's layout."""

import pytest

from tests.device.test_attention_backends import GEMMA, HEADS, compiled, with_groups
from tests.support.devices import opened
from vllm_neuron.checks import block_copies
from vllm_neuron.device.interface import BlockCopies, Outputs, Row
from vllm_neuron.device.spec import E4M3
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.machine.shared_memory import SharedMemory


def test_a_divided_8_bit_cache_with_windows(models, monkeypatch):
    model = models.get("gemma2", **GEMMA | HEADS | {"sliding_window": 10, "num_key_value_heads": 1})
    spec = compiled(model, max_len=32, slots=1, tp=2, divides_cache=True, cache_dtype=E4M3)
    spec = with_groups(spec, 4).after("few buckets")
    layout = cache_layout(spec.target)
    assert spec.frees_blocks and {each.sharers for each in layout.layers} == {2}
    memory = SharedMemory(8 * layout.bytes_per_block * spec.tp)
    with opened(spec) as device:
        assert block_copies.first_fault(device, spec, memory.path) is None

        first, *others = ([1 + group] for group in range(len(spec.cache_groups)))
        pending = device.submit([Row(0, 0, [5], Outputs.TOKEN, blocks=first, other_blocks=others)])
        with pytest.raises(RuntimeError, match="overtake"):
            device.runtime.clear_blocks(first)
        device.copy_blocks(BlockCopies(memory.path, [(1, 0)], [(9, 0)]))
        assert pending()[0].tokens
        for core in device.runtime.states:
            buffer = core[f"cache.{next(iter(layout.blocks))}"].cpu().float()
            assert buffer[9].equal(buffer[1]) and buffer[1].any()

        monkeypatch.setenv("SDK_ON_CPU_WRONG", "offset")
        assert "other logits" in block_copies.first_fault(device, spec, memory.path)
