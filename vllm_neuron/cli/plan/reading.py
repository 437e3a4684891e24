"""Makes the Spec that the engine would start from, with the engine's own code.

That code reads a VllmConfig, which takes vLLM longer to make than all the rest of `plan` takes. So
it gets an imitation, with only what it reads.
"""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from vllm.transformers_utils.config import get_sentence_transformer_tokenizer_config

from vllm_neuron.cli.plan.line import FIELDS, Line
from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import Refusals
from vllm_neuron.machine.interpreter import temporary_variables
from vllm_neuron.model import rope, text_config
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.patches import defaults, spellings
from vllm_neuron.patches.wrapping import set_to
from vllm_neuron.settings import (
    environment,
    framework,
    ignored_flags,
    media,
    offload,
    pipeline,
    pooling,
    resolve,
    speculation,
)
from vllm_neuron.settings.checkpoint import describe_target, has_file
from vllm_neuron.settings.flags import unsupported

_DTYPES = {"half": "float16", "float": "float32"}  # vLLM's other spellings.
# With these kinds of RoPE scaling, max_position_embeddings is the stretched length already.
_ALREADY_STRETCHED = "default", "llama3", "longrope", "su", "yarn"
_UNKNOWN_LENGTH = 2048  # What vLLM takes for a model whose config names none.


@dataclass(frozen=True)
class Wanted:
    """What the user asks to serve, before it is sized."""

    line: Line
    spec: Spec
    flags: dict[str, Any]  # The user's arguments as the engine has them.
    frameworks: list[str]
    longest: int  # The length to which the engine may raise the Spec's.
    why_no_media: str | None  # For a multimodal model that is served without its tower.

    def with_8_bit_weights(self) -> Wanted:
        spec = replace(self.spec, quantization=environment.QUANT_DTYPE.get() or "s8")
        return self._with(spec, quantization="neuron_quant")

    def with_batch(self, sequences: int) -> Wanted:
        return self._with(replace(self.spec, slots=sequences), max_num_seqs=sequences)

    def with_sizes(self, length: int, sequences: int) -> Wanted:
        spec = replace(self.spec, max_len=length, slots=sequences)
        sized = self._with(spec, max_model_len=length, max_num_seqs=sequences)
        return replace(sized, longest=length)

    def with_buckets(self, buckets: list[int]) -> Wanted:
        variable = {environment.PREFILL_BUCKETS.name: ",".join(map(str, buckets))}
        line = replace(self.line, variables=self.line.variables | variable)
        return replace(self, line=line, spec=replace(self.spec, prefill_buckets=buckets))

    def _with(self, spec: Spec, **flags: Any) -> Wanted:
        line = replace(self.line, flags=self.line.flags | flags)
        return replace(self, line=line, spec=spec, flags=self.flags | flags)


def read(line: Line) -> Wanted:
    """Raises UnsupportedError for whatever the engine would refuse on any number of cores."""
    on_a_device = temporary_variables({environment.CPU_MODE.name: "0"})
    with on_a_device, set_to(framework.is_planning, True), Refusals() as refusals:
        chosen = _chosen(line)
        refusals.add(*unsupported(chosen).values())
        idle = ignored_flags.among(chosen)
        flags = resolve.prepare({name: chosen[name] for name in chosen if name not in idle})
        args = SimpleNamespace(**{name: _default(name) for name in FIELDS} | flags)
        checkpoint = describe_target(args)
        saved = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        dtype = flags.get("dtype", "float16" if saved == "float16" else "bfloat16")
        flags["dtype"] = args.dtype = _DTYPES.get(dtype, dtype)
        modalities, why_not = media.served(checkpoint, args, flags)
        config = _vllm_config(args, checkpoint, modalities)
        spec, longest = resolve.as_asked(config, flags, refusals)
        spec = offload.read(pipeline.with_stages(spec, pipeline.count(flags)), config)
        spec = speculation.read(spec, config, flags)
        names = framework.candidates(flags.get("model_impl"))
    line = replace(line, flags=line.flags | {"dtype": args.dtype})
    return Wanted(line, spec, flags, names, longest, why_not if checkpoint.whole_config else None)


def _default(name: str) -> Any:
    field = FIELDS[name]
    if field.default is not dataclasses.MISSING:
        return getattr(field.default, "default", field.default)  # It may be a field of pydantic.
    return None  # We need none of the groups of settings, some of which are slow to make.


def _chosen(line: Line) -> dict[str, Any]:
    """Returns the flags that the engine would take for the user's own choices."""
    args = SimpleNamespace(**dict.fromkeys(FIELDS) | line.flags)
    spellings.apply_old(
        args, {name: line.flags[name] for name in line.flags.keys() - FIELDS.keys()}
    )
    chosen: dict[str, Any] = {"model": line.model}
    for name in FIELDS:
        if getattr(args, name) not in (None, None if name in defaults.NAMES else _default(name)):
            chosen[name] = getattr(args, name)
    if listed := line.server_flags.get("lora_modules"):  # Their layers get tables.
        chosen["lora_modules"] = dict(
            map(_adapter, listed if isinstance(listed, list) else [listed])
        )
    return chosen


def _adapter(text: str) -> tuple[str, str]:
    try:
        if text.startswith("{"):
            return json.loads(text)["name"], json.loads(text)["path"]
        name, path = text.split("=")
    except (AttributeError, KeyError, ValueError) as error:
        raise ValueError("--lora-modules takes NAME=PATH, or JSON with those two keys.") from error
    return name, path


def _vllm_config(args: Any, checkpoint: Checkpoint, modalities: list[str]) -> Any:
    task = getattr(args, "convert", None) or args.task
    runner = getattr(args, "runner", task)
    # An embedding model may name a decoder's class. Only modules.json then tells it apart.
    pools = has_file(checkpoint, "modules.json", args.hf_token)
    pools = pools or not pooling.expected(checkpoint).task.generates
    pools = runner != "generate" and (pools or runner != "auto" or task not in ("auto", "none"))
    saved = get_sentence_transformer_tokenizer_config(args.model, args.revision) if pools else None
    limit = (saved or {}).get("max_seq_length") or _limit(args, checkpoint)
    model = vars(args) | {
        "runner_type": "pooling" if pools else "generate",
        "convert_type": "none" if task == "auto" else task,
        "max_model_len": _length(args, limit),
        "is_multimodal_model": bool(modalities),
        "multimodal_config": SimpleNamespace(get_limit_per_prompt=modalities.count),
        "encoder_config": saved,
        "tokenizer": args.tokenizer or args.model,
        # These change no size.
        "pooler_config": SimpleNamespace(pooling_type="LAST"),
        "generation_config": "vllm",
        "override_generation_config": None,
        "is_encoder_decoder": False,
        "get_vocab_size": int,
    }
    drafts = args.speculative_config
    if drafts and not drafts.get("num_speculative_tokens"):
        raise ValueError("--speculative-config needs num_speculative_tokens.")
    unset = dict.fromkeys(("model", "prompt_lookup_min", "prompt_lookup_max"))
    return SimpleNamespace(
        model_config=SimpleNamespace(**model),
        cache_config=args,
        parallel_config=args,
        lora_config=args if args.enable_lora else None,
        speculative_config=drafts and SimpleNamespace(**unset | {"method": "ngram"} | drafts),
    )


def _length(args: Any, limit: int | None) -> int:
    may_exceed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    if limit and (args.max_model_len or 0) > limit and not may_exceed:
        raise ValueError(f"{args.model} takes {limit} tokens at most. Lower --max-model-len.")
    return int(args.max_model_len or limit or _UNKNOWN_LENGTH)


def _limit(args: Any, checkpoint: Checkpoint) -> int | None:
    """Returns the largest --max-model-len that vLLM accepts, or None if it accepts any."""
    config = load_config(checkpoint)
    if checkpoint.encoder_positions:
        return int(config.max_target_positions)
    if not (limit := getattr(config, "max_position_embeddings", None)):
        return None
    if "roberta" in config.model_type:  # Its positions start after the padding token's id.
        return int(limit - checkpoint.config.get("pad_token_id", 1) - 1)
    if args.disable_sliding_window:
        limit = min(limit, getattr(config, "sliding_window", None) or limit)
    scaling = getattr(config, "rope_scaling", None) or {}
    scaling = scaling.get("full_attention", scaling)
    kind, factor = rope.kind_of(scaling), scaling.get("factor") or 1
    is_overridden = text_config.flattened(args.hf_overrides or {}).keys() & set(rope.KEYS)
    if kind == "yarn" and (is_overridden or versions.RELEASE < (0, 35)):
        return int(scaling.get("original_max_position_embeddings", limit) * factor)
    is_stretched = kind in _ALREADY_STRETCHED or "gemma3" in config.model_type
    return int(limit if is_stretched else limit * factor)
