"""The least work that a step needs, and the traffic of agents, for benchmarks/device_cost.py."""

from __future__ import annotations

import functools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.cost.rates import Work
from vllm_neuron.frameworks.static.graph.layer_caches import layer_caches
from vllm_neuron.frameworks.static.graph.layers import moe
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.model.architecture import ModelDims, experts_per_token
from vllm_neuron.model.layers import LayerCache

_BYTES = 2  # Of a value in bfloat16.


class Step(NamedTuple):
    lengths: Sequence[int] = ()  # Of the sequences that decode.
    chunks: Sequence[tuple[int, int]] = ()  # The start and the end of each piece of a prompt.


class Limit:
    """A step as one call with no padding, divided evenly among the cores.

    It reads the live tokens inside each window, and the experts that uniform routing would hit. It
    is worked out from the model's sizes, and owes nothing to the graphs.
    """

    def __init__(self, part: GraphSpec) -> None:
        model, caches = prepared_meta_model(part), layer_caches(part)
        self._config, self._dims, self._cores = model.config, ModelDims.of(part.model), part.tp
        blocks = list(filter(moe.is_stacked, model.modules()))
        self._picked = experts_per_token(model.config) / blocks[0].num_experts if blocks else 0
        self._experts = sum(each.numel() for block in blocks for each in block.parameters())
        self._head = model.get_output_embeddings().weight.numel()
        self.weight_bytes = _BYTES * sum(each.numel() for each in model.parameters())
        every = sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False))
        self._body = every - self._experts - 2 * self._head  # The embeddings are only looked up.
        self._state_bytes = sum(each.bytes_per_sequence for each in caches)
        self._layers = Counter(each._replace(module="") for each in caches if each.bytes_per_token)

    @property
    def has_experts(self) -> bool:
        return bool(self._experts)

    def conversation_bytes(self, length: int) -> int:
        return self._state_bytes + sum(
            count * each.bytes_per_token * min(each.locality.size or length, length)
            for each, count in self._layers.items()
        )

    def work(self, step: Step) -> Work:
        rows = [*((each - 1, each) for each in step.lengths), *step.chunks]
        tokens = sum(end - start for start, end in rows)
        hit = self._experts * (1 - (1 - self._picked) ** tokens)
        products = tokens * (self._body + self._experts * self._picked) + len(rows) * self._head
        cache, attention = 2 * len(rows) * self._state_bytes, 0
        for layer, count in self._layers.items():
            window = layer.locality.size or math.inf
            for start, end in rows:
                positions = end - layer.locality.first_seen(start)
                pairs = _pairs(end, window) - _pairs(start, window)
                cache += count * layer.bytes_per_token * positions
                attention += count * self._attention(layer, end - start, pairs, positions)
        cores, sums = self._cores, 2 * self._dims.layers
        return Work(
            streamed_bytes=_BYTES * (self._body + self._head + hit) / cores,
            gathered_cache_bytes=cache / cores,
            weight_flops=2 * products / cores,
            attention_flops=2 * attention / cores,
            layers=self._dims.layers,
            collectives=sums,
            sent_bytes=sums * tokens * self._config.hidden_size * _BYTES * 2 * (cores - 1) / cores,
            cores=cores,
        )

    def _attention(self, layer: LayerCache, tokens: int, pairs: int, positions: int) -> int:
        """Returns the multiplications for ``pairs`` of a query and a key."""
        (_, key), (_, value) = layer.shapes
        if layer.kind != "latent":
            return self._dims.heads * pairs * (key + value)
        # The latent is either used as it is, or expanded at the positions that are not new too.
        whole = self._config.qk_nope_head_dim + self._config.v_head_dim
        expanded = (positions - tokens) * key * whole + pairs * (whole + value)
        return self._dims.heads * min(pairs * (2 * key + value), int(expanded))


def _pairs(end: int, window: float) -> int:
    full = int(min(end, window))
    return full * (full + 1) // 2 + (end - full) * full


@dataclass
class _Agent:
    turns: list[tuple[int, int]]  # The tokens of each tool's output, and of the answer to it.
    end: int
    scheduled: int = 0
    computed: int = 0
    answer_left: int = 0

    def begin_turn(self, interval: int) -> _Agent:
        added, self.answer_left = self.turns.pop()
        self.scheduled = self.computed = self.end // interval * interval
        self.end += added
        return self


@functools.cache
def agent_steps(budget: int, whole_chunks: bool, interval: int = 1) -> list[Step]:
    """24 agents share a prefix of 4,096 tokens, and each takes 10 turns with a tool.

    As in vLLM, a step's ``budget`` of tokens goes to decodes first. Nothing is preempted. With
    ``whole_chunks``, a prompt's tokens wait until they fill a call, as they do in our engine. A
    turn resumes at a multiple of ``interval``, as it does from a recurrent model's snapshots.
    """
    pick = random.Random(1)

    def turn() -> tuple[int, int]:
        return min(int(pick.lognormvariate(6.4, 0.9)), 6000), int(pick.lognormvariate(5, 0.6))

    waiting = [_Agent([turn() for _ in range(10)], 4096).begin_turn(interval) for _ in range(24)]
    decoding: list[_Agent] = []
    steps = []
    while waiting or decoding:
        left, chunks = budget - len(decoding), []
        for agent in waiting:
            taken = min(left, agent.end - agent.scheduled)
            left, agent.scheduled = left - taken, (end := agent.scheduled + taken)
            if whole_chunks and end < agent.end:
                end -= (end - agent.computed) % budget
            if end > agent.computed:
                chunks.append((agent.computed, end))
                agent.computed = end
        if decoding or chunks:
            steps.append(Step([agent.end for agent in decoding], chunks))
        ready = [agent for agent in waiting if agent.computed == agent.end]
        stepped, decoding, waiting = decoding + ready, [], waiting[len(ready) :]
        for agent in stepped:
            agent.end, agent.answer_left = agent.end + 1, agent.answer_left - 1
            if agent.answer_left > 0:
                decoding.append(agent)
            elif agent.turns:
                waiting.append(agent.begin_turn(interval))
    return steps
