"""Refuses a prompt whose media are unreadable, too many or too large, before it costs much."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.engine.media import audio, images, videos
from vllm_neuron.engine.media.measured import Measured, Undecoded
from vllm_neuron.towers.base import Settings, Tower
from vllm_neuron.towers.registry import tower_for

# Each takes the tower, vLLM's ProcessingInfo, the processor's settings and what the prompt has.
_MEASURES: dict[str, Callable[[Tower, Any, Settings, Any], Measured]] = {
    "image": images.measured,
    "video": videos.measured,
    "audio": audio.measured,
}


def admitted(processor: Any, data: Mapping[str, Any], options: Settings) -> dict[str, Any]:
    """Returns a prompt's ``multi_modal_data``, decoded, or refuses it.

    ``processor`` is vLLM's, and ``options`` are the request's ``mm_processor_kwargs``.
    """
    config = processor.info.ctx.model_config
    tower, found = tower_for(config.hf_config), {}
    for kind in (each for each in _MEASURES if data.get(each) is not None):
        try:
            settings = config.multimodal_config.merge_mm_processor_kwargs(options)
            found[kind] = _MEASURES[kind](tower, processor.info, settings, data[kind])
        except BadRequest:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise BadRequest(
                f"The processor cannot take this prompt's {kind}: {error!r}. Check its size, and "
                "any mm_processor_kwargs."
            ) from error
    if (tokens := sum(each.tokens for each in found.values())) >= config.max_model_len:
        raise BadRequest(
            f"The prompt's {' and '.join(each.name for each in found.values())} take {tokens} "
            f"tokens, and the length is limited to {config.max_model_len} (max_model_len). "
            + " ".join(each.remedy for each in found.values())
        )
    if excess := next(filter(None, (each.excess for each in found.values())), None):
        raise BadRequest(excess)
    return {kind: _decoded(given) for kind, given in data.items()}


def _decoded(given: Any) -> Any:
    if isinstance(given, list) and any(isinstance(each, Undecoded) for each in given):
        return [each.decoded() if isinstance(each, Undecoded) else each for each in given]
    return given
