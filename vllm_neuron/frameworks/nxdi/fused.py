"""NxDI's graph that drafts and verifies in one call, with a draft model or with EAGLE."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from neuronx_distributed_inference.models import model_base
from neuronx_distributed_inference.models.config import (
    FusedSpecNeuronConfig,
    OnDeviceSamplingConfig,
)

from vllm_neuron.device.interface import Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi.calls import Calls, Output
from vllm_neuron.frameworks.nxdi.config import inference_config
from vllm_neuron.frameworks.nxdi.contiguous import ContiguousGraphs
from vllm_neuron.frameworks.nxdi.support import is_eagle3
from vllm_neuron.frameworks.runtime.rows import Ints


def fused_config(spec: GraphSpec, cls: Any) -> Any:
    """Returns the InferenceConfig of the fused graph, with the draft model's config inside it.

    Without the exact sampler, the graph samples greedily. It also returns logits, which reveal a
    NaN and serve the positions that the host has to sample.
    """

    def shared() -> dict[str, Any]:
        return {
            "on_device_sampling_config": OnDeviceSamplingConfig(),
            "output_logits": True,
            "async_mode": spec.overrides.get("async_mode", True),
        }

    fusing = {"enable_fused_speculation": True, "enable_eagle_speculation": spec.is_eagle}
    eagle3 = {"is_eagle3": True} if is_eagle3(spec) else {}
    config = inference_config(spec, cls, **shared(), **fusing, **eagle3)
    eagle3 = eagle3 and eagle3 | {"enable_eagle_draft_input_norm": True}
    # The draft gets the target's speculation settings, so that its slots have the same length.
    draft = replace(spec.for_draft(), role=spec.role, lookahead=spec.lookahead)
    as_eagle = {"is_eagle_draft": True, "enable_eagle_speculation": True, **eagle3}
    own = as_eagle if spec.is_eagle else {"speculation_length": 0}
    draft_config = inference_config(replace(draft, fused_draft=spec.draft), cls, **shared(), **own)
    if spec.is_eagle:
        # Only some EAGLE checkpoints have this bias. The others get zeros.
        draft_config.fc_bias = not eagle3
        draft_config.tie_word_embeddings = False
    config.fused_spec_config = FusedSpecNeuronConfig(cls._model_cls, draft_config, spec.draft.path)
    return config


def _prefill_with_logits_once(model: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """Runs NxDI's fused prefill, and removes the duplicate logits from its outputs.

    NxDI returns each model's logits a second time in front of that model's cache, at a place in the
    outputs where only the cache may be.
    """
    outputs = _shipped_prefill(model, *args, **kwargs)
    logits = outputs[2:4] if model.neuron_config.output_logits else []
    rest = [each for each in outputs[4:] if not any(each is other for other in logits)]
    return [*outputs[:4], *rest]


_shipped_prefill = model_base.NeuronFusedSpecModel._context_encoding_forward
model_base.NeuronFusedSpecModel._context_encoding_forward = _prefill_with_logits_once


def _layers_with_last_position(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a model's layers, and for an EAGLE 3 target's prefill keeps only the last position.

    Unless sequence parallelism is on, NxDI would do that itself at the width of one hidden state,
    and lose three of the four that this target returns side by side.
    """
    outputs = _shipped_layers(model, *args, **kwargs)
    config = model.neuron_config
    is_target = getattr(config, "is_eagle3", False) and not config.is_eagle_draft
    if is_target and kwargs["is_for_context_encoding"] and not model.sequence_parallel_enabled:
        states, cache = outputs
        last = kwargs["position_ids"].max(1, keepdim=True).indices
        model.sliced_hidden = True
        return states.gather(1, last[:, :, None].expand(-1, -1, states.shape[2])), cache
    return outputs


_shipped_layers = model_base.NeuronBaseModel.get_model_output
model_base.NeuronBaseModel.get_model_output = _layers_with_last_position


class _FusedOutput(Output):
    """The outputs of the fused graph.

    They are the accepted tokens, the next ids, the next mask and the next positions, in that order,
    followed by logits and the exact sampler's summary.
    """

    # Each slot's first position in a decode. It stays None after a prefill.
    starts: Ints | None = None

    def tokens(self, index: int) -> list[int]:
        run = self.wait()[index]
        if self.starts is None:
            return run[:1]
        # The next position tells how many tokens were accepted. The padding cannot tell, because
        # release 0.5 pads with 0, which is also a real token.
        return run[: int(self._tensors[3].cpu()[index]) - self.starts[index]]


class _FusedCalls(Calls):
    output_class = _FusedOutput


class FusedGraphs(ContiguousGraphs):
    calls_class = _FusedCalls

    def __init__(self, model: Any, spec: GraphSpec) -> None:
        super().__init__(model, spec)
        self.positions_per_decode = spec.verify_width
        self.capabilities = replace(
            self.capabilities.without_feedback(),
            has_fused_speculation=True,
            fuses_exact_sampler=self.capabilities.has_exact_sampler,
        )

    def decode(self, rows: Sequence[Row], ids: Ints, starts: Ints) -> Output:
        # Idle rows must fit the bucket too: the graph indexes its mask by every row's position.
        output = self._decode(self._model.fused_spec_model, rows, ids, starts, int(starts.max()))
        assert isinstance(output, _FusedOutput)
        output.starts = starts
        return output
