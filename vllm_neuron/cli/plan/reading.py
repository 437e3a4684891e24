"""Makes the Spec that the engine would start from, without loading vLLM's configuration.

vLLM takes longer to import that and to inspect a model than all the rest of `plan` takes.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec, Speculation
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.model import rope
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights import formats
from vllm_neuron.settings import environment, features, media, paging, pooling, speculation
from vllm_neuron.settings.checkpoint import has_file, read_checkpoint
from vllm_neuron.towers.registry import why_no_tower

_DTYPES = "bfloat16", "float16", "float32"
# With these kinds of RoPE scaling, max_position_embeddings is the stretched length already.
_ALREADY_STRETCHED = "default", "llama3", "longrope", "su", "yarn"


@dataclass(frozen=True)
class Wanted:
    """What the user asks to serve, before any size is cut to fit."""

    spec: Spec
    flags: dict[str, Any]  # The user's flags of `vllm serve`, under EngineArgs' names.
    longest: int | None  # The most tokens that vLLM allows this model, if it has a limit.
    lacks_processor: bool  # Whether only missing files keep the model from taking media.

    def with_8_bit_weights(self) -> Wanted:
        flags = self.flags | {"quantization": "neuron_quant"}
        return replace(self, spec=replace(self.spec, quantization=_eight_bits()), flags=flags)

    def with_sizes(self, length: int, sequences: int) -> Wanted:
        flags = self.flags | {"max_model_len": length, "max_num_seqs": sequences}
        return replace(self, spec=replace(self.spec, max_len=length, slots=sequences), flags=flags)


def read(model: str, user_args: dict[str, Any]) -> Wanted:
    flags = dict(user_args)
    checkpoint = _with_task(
        read_checkpoint(model, flags.get("revision"), "trust_remote_code" in flags)
    )
    saved = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    dtype = flags.setdefault("dtype", "float16" if saved == "float16" else "bfloat16")
    if dtype not in _DTYPES:
        raise ValueError(f"--dtype {dtype} is unknown. Choose among {', '.join(_DTYPES)}.")
    if flags.get("quantization", "neuron_quant") != "neuron_quant":
        formats.require_named(checkpoint, flags.pop("quantization"))
    longest, default = _longest(checkpoint), paging.USUAL_LENGTH
    length = flags.get("max_model_len", min(longest or default, default))
    may_exceed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    if longest and length > longest and not may_exceed:
        raise ValueError(f"{model} takes {longest} tokens at most. Lower --max-model-len.")
    could_see = (
        not versions.IS_V0
        and environment.FRAMEWORK.get() in (None, STATIC)
        and not why_no_tower(checkpoint)
    )
    sees = could_see and (
        bool(checkpoint.encoder_positions) or media.has_processor(checkpoint, None)
    )
    spec = Spec(
        framework="",
        model=checkpoint,
        dtype=dtype,
        max_len=length,
        slots=flags.get("max_num_seqs", paging.USUAL_SLOTS),
        sampling=features.sampling_mode({}),
        prefill_buckets=environment.PREFILL_BUCKETS.get(),
        decode_buckets=environment.DECODE_BUCKETS.get(),
        scoring_width=environment.SCORING_WIDTH.get() or 0,
        quantization=flags.get("quantization") and _eight_bits(),
        takes_media=sees,
        speculation=_speculation(checkpoint, flags.get("speculative_config")),
    )
    return Wanted(spec, flags, longest, lacks_processor=could_see and not sees)


def _speculation(target: Checkpoint, text: str | None) -> Speculation | None:
    if not text:
        return None
    try:
        asked = speculation.with_method({"speculative_config": json.loads(text)})
        method, tokens = asked.get("method") or asked["model"], asked["num_speculative_tokens"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            "--speculative-config takes a JSON object with a method and num_speculative_tokens."
        ) from error
    if method in ("ngram", "[ngram]"):
        return Speculation("ngram", tokens)
    return speculation.with_weights(target, asked, {})


def _eight_bits() -> str:
    return environment.QUANT_DTYPE.get() or "s8"


def _with_task(checkpoint: Checkpoint) -> Checkpoint:
    """An embedding model may name a decoder's class. Only modules.json then tells it apart."""
    checkpoint = pooling.expected(checkpoint)
    if checkpoint.task.generates and has_file(checkpoint, "modules.json", None):
        return replace(checkpoint, pooling="last")
    return checkpoint


def _longest(checkpoint: Checkpoint) -> int | None:
    """Returns the largest --max-model-len that vLLM accepts, or None if it accepts any."""
    if not checkpoint.task.generates:
        from vllm.transformers_utils.config import get_sentence_transformer_tokenizer_config

        own = get_sentence_transformer_tokenizer_config(checkpoint.path, checkpoint.revision)
        if own and own.get("max_seq_length"):
            return int(own["max_seq_length"])
    config = load_config(checkpoint)
    if checkpoint.encoder_positions:
        return int(config.max_target_positions)
    if not (limit := getattr(config, "max_position_embeddings", None)):
        return None
    if "roberta" in config.model_type:  # Its positions start after the padding token's id.
        return int(limit - checkpoint.config.get("pad_token_id", 1) - 1)
    scaling = getattr(config, "rope_scaling", None) or {}
    scaling = scaling.get("full_attention", scaling)
    kind, factor = rope.kind_of(scaling), scaling.get("factor") or 1
    if kind == "yarn" and versions.RELEASE < (0, 35):
        return int(scaling.get("original_max_position_embeddings", limit) * factor)
    is_stretched = kind in _ALREADY_STRETCHED or "gemma3" in config.model_type
    return int(limit if is_stretched else limit * factor)
