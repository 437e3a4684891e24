"""Puts the exact sampler at the end of a static graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.runtime import kept_logits
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives
from vllm_neuron.frameworks.static.graph.signature import SamplerInputs
from vllm_neuron.sampling import in_graph
from vllm_neuron.sampling.graph_format import Sizes


class Sampler(torch.nn.Module):
    """Holds the sampler's state as buffers, which each call assigns anew, as TracedCache does."""

    counts: Tensor
    last_tokens: Tensor
    logits: Tensor  # The table of kept_logits.py.

    def __init__(self, sizes: Sizes, cores: Collectives | None) -> None:
        """``cores`` is None if each core gets all of the logits."""
        super().__init__()
        self.sizes, self._cores = sizes, cores or Collectives(1)
        state = in_graph.State.zeros(sizes, -(-sizes.vocabulary // self._cores.count))
        for name, tensor in state._asdict().items():
            self.register_buffer(name, tensor)
        width = state.counts.shape[1]
        self.register_buffer("logits", kept_logits.zeros(sizes, sizes.positions, width))

    def fed_back(self, ids: Tensor, settings: Tensor) -> Tensor:
        return in_graph.fed_back(ids, settings, in_graph.State(self.counts, self.last_tokens))

    def forward(self, logits: Tensor, ids: Tensor, settings: Tensor, rank: Tensor) -> Tensor:
        """Returns the summary. A graph for scoring has more positions than it samples."""
        logits = logits[:, : self.sizes.positions, : self.counts.shape[1]]
        self._keep(logits, settings)
        return self._summary(logits, ids, settings, rank)

    def sample_kept(self, inputs: SamplerInputs, rank: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the kept logits and their summary under the masks, as the decoder's graphs do."""
        ids, settings, masks = inputs
        logits = kept_logits.read(self.logits, settings, self.sizes, ids.shape[1])
        self._keep(logits, settings)  # NxD would take a buffer that is only read for a weight.
        return logits, self._summary(logits, ids, settings, rank, masks)

    def _keep(self, logits: Tensor, settings: Tensor) -> None:
        self.logits = kept_logits.written(self.logits, logits, settings, self.sizes)

    def _summary(
        self,
        logits: Tensor,
        ids: Tensor,
        settings: Tensor,
        rank: Tensor,
        masks: Tensor | None = None,
    ) -> Tensor:
        # The product keeps the rank in every graph, so that all builds take the same weights.
        shard = in_graph.Shard(rank * int(self._cores.count > 1), self._cores.join)
        state = in_graph.State(self.counts, self.last_tokens)
        _, summary, state = in_graph.sample(logits, ids, settings, state, shard, self.sizes, masks)
        self.counts, self.last_tokens = state
        return summary


def treats_logits_alike(model: Any) -> bool:
    """Whether the model can be given a share of its head's output, in place of the whole.

    Scaling and capping the logits work on any share. Masking certain tokens would not.
    """
    ids = torch.ones(1, 1, dtype=torch.long)
    head = model.get_output_embeddings()
    share = slice(1, head.weight.shape[0] // 2)
    with torch.no_grad():
        whole = model(input_ids=ids, use_cache=False).logits
        try:
            with head.register_forward_hook(lambda _, inputs, output: output[..., share]):
                part = model(input_ids=ids, use_cache=False).logits
        except (IndexError, RuntimeError):
            return False
    return bool(part.shape == whole[..., share].shape and torch.allclose(part, whole[..., share]))
