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
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.fixed_batch import Ints
from vllm_neuron.frameworks.nxdi.calls import Calls, Output
from vllm_neuron.frameworks.nxdi.config import inference_config
from vllm_neuron.frameworks.nxdi.contiguous import ContiguousGraphs
from vllm_neuron.frameworks.nxdi.support import is_eagle


def fused_config(spec: Spec, cls: Any) -> Any:
    """The graph is greedy. Its logits show a NaN, and let EAGLE's graph serve every request."""
    has_logits = is_eagle(spec) or spec.graph_version != 1

    def shared() -> dict[str, Any]:
        return {
            "on_device_sampling_config": OnDeviceSamplingConfig(),
            "output_logits": has_logits,
            "async_mode": has_logits and spec.overrides.get("async_mode", True),
        }

    fusing = {"enable_fused_speculation": True, "enable_eagle_speculation": is_eagle(spec)}
    config = inference_config(spec, cls, **shared(), **fusing)
    # With the target's speculation, so that its cache lines are as long.
    draft = replace(spec.for_draft(), speculation=spec.speculation)
    draft_config = inference_config(
        draft,
        cls,
        **shared(),
        **(
            {"is_eagle_draft": True, "enable_eagle_speculation": True}
            if is_eagle(spec)
            else {"speculation_length": 0}
        ),
    )
    if is_eagle(spec):
        draft_config.fc_bias = True  # EAGLE's checkpoints differ; a missing one is zeros.
        draft_config.tie_word_embeddings = False
    config.fused_spec_config = FusedSpecNeuronConfig(cls._model_cls, draft_config, spec.draft.path)
    return config


def _prefill_with_logits_once(model: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """NxDI returns each model's logits again before its cache, where the cache alone must be."""
    outputs = _shipped_prefill(model, *args, **kwargs)
    logits = outputs[2:4] if model.neuron_config.output_logits else []
    rest = [each for each in outputs[4:] if not any(each is other for other in logits)]
    return [*outputs[:4], *rest]


_shipped_prefill = model_base.NeuronFusedSpecModel._context_encoding_forward
model_base.NeuronFusedSpecModel._context_encoding_forward = _prefill_with_logits_once


class _Runs(Output):
    """Of [accepted tokens, next ids, next mask, next positions], and logits."""

    starts: Ints | None = None

    def tokens(self, index: int) -> list[int]:
        run = self.wait()[index]
        if self.starts is None:
            return run[:1]
        # By position, since release 0.5 pads with 0, which is a token too.
        return run[: int(self._tensors[3].cpu()[index]) - self.starts[index]]


class _FusedCalls(Calls):
    output_class = _Runs


class FusedGraphs(ContiguousGraphs):
    calls_class = _FusedCalls

    def __init__(self, model: Any, spec: Spec) -> None:
        super().__init__(model, spec)
        self.positions_per_decode = spec.verify_width
        self.capabilities = replace(
            self.capabilities, feeds_back_tokens=False, has_fused_speculation=True
        )

    def decode(self, rows: Sequence[Row], ids: Ints, starts: Ints) -> Output:
        # Idle rows must fit the bucket too: the graph indexes its mask by every row's position.
        output = self._calls.decode(
            self._model.fused_spec_model, rows, ids, starts, int(starts.max())
        )
        assert isinstance(output, _Runs)
        output.starts = starts
        return output
