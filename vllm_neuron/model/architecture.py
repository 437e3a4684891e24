"""What can be known of a model without its weights."""

from __future__ import annotations

import functools
import inspect
import json
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from vllm_neuron.errors import UnsupportedError, first_line
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import DTYPE_KEYWORD, load_config

_RANDOM_FILLS = torch.Tensor.normal_, torch.Tensor.uniform_, torch.nn.init.kaiming_uniform_


class _NoFillsOnMeta(TorchFunctionMode):
    """Skips the random filling of tensors that hold no values, which torch is slow to imitate.

    transformers' own ``no_init_weights`` would leave tied weights untied.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RANDOM_FILLS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return func(*args, **kwargs or {})


def meta_model(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> Any:
    """Returns the Hugging Face model on the meta device, where it has shapes but no weights."""
    try:
        with torch.device("meta"):
            return instantiate(checkpoint, dtype)
    except UnsupportedError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        raise UnsupportedError(
            f"transformers {transformers.__version__} cannot make a text model of "
            f"{checkpoint.path} ({first_line(error)})."
        ) from error


def shared_meta_model(checkpoint: Checkpoint) -> Any:
    """Like ``meta_model``, for callers that only read it.

    Making one takes a second for a large model, and sizing asks for it many times.
    """
    return _cached_meta_model(checkpoint.as_json())


@functools.lru_cache(maxsize=4)  # A target, its draft, and a small copy of each.
def _cached_meta_model(fields: str) -> Any:
    return meta_model(Checkpoint(**json.loads(fields)))


def shared_config(checkpoint: Checkpoint) -> Any:
    """Like ``load_config``, for callers that only read it. transformers is slow to check one."""
    return _cached_config(checkpoint.as_json())


@functools.lru_cache(maxsize=4)
def _cached_config(fields: str) -> Any:
    return load_config(Checkpoint(**json.loads(fields)))


def auto_class(checkpoint: Checkpoint) -> Any:
    if checkpoint.classifier == "sequence":
        return transformers.AutoModelForSequenceClassification
    if checkpoint.classifier == "token":
        return transformers.AutoModelForTokenClassification
    generates = checkpoint.task.generates
    return transformers.AutoModelForCausalLM if generates else transformers.AutoModel


def instantiate(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> Any:
    """Creates the Hugging Face model from its configuration, without reading its weights."""
    options = {"trust_remote_code": checkpoint.trust_remote_code, "attn_implementation": "eager"}
    options[DTYPE_KEYWORD] = dtype
    if not transformers.__version__.startswith("4."):
        options["experts_implementation"] = "eager"  # The default fails on some widths on a CPU.
    config = load_config(checkpoint)
    if config.model_type == "modernbert":  # transformers 4 would run parts under torch.compile.
        config.reference_compile = False
    with _NoFillsOnMeta():
        model = auto_class(checkpoint).from_config(config, **options).eval()
    if not (checkpoint.task.generates or checkpoint.classifier) and hasattr(model, "pooler"):
        # BERT's pooler serves only classification, and many checkpoints leave it out.
        model.pooler = None
    return model


def from_pretrained(checkpoint: Checkpoint, dtype: torch.dtype, **options: Any) -> Any:
    """Has transformers itself load the model with all of its weights."""
    options |= {"trust_remote_code": checkpoint.trust_remote_code, "attn_implementation": "eager"}
    load = auto_class(checkpoint).from_pretrained
    return load(checkpoint.path, config=load_config(checkpoint), **options | {DTYPE_KEYWORD: dtype})


def has_attention_registry(model: Any) -> bool:
    """Whether the model looks its attention function up in transformers' registry.

    Only then can we supply our own. An older model has a class for each attention implementation,
    and no other can be added.
    """
    sources = map(inspect.getmodule, set(map(type, model.modules())))
    return any(hasattr(each, "ALL_ATTENTION_FUNCTIONS") for each in sources)


def has_recurrent_layers(model: Any) -> bool:
    """Whether a decoder keeps a state for each sequence. Every such layer has a convolution."""
    return any(isinstance(module, torch.nn.Conv1d) for module in model.modules())


def name_of(module: Any, model: Any) -> str:
    return next(str(name) for name, each in model.named_modules() if each is module)


def is_recurrent(checkpoint: Checkpoint) -> bool:
    return checkpoint.task.generates and _is_recurrent(shared_meta_model(checkpoint))


_is_recurrent = functools.lru_cache(maxsize=2)(has_recurrent_layers)  # Sizing asks often.


def attends_itself(model: Any) -> bool:
    """Whether a decoder has attention layers that we cannot give a function of ours."""
    return not (has_attention_registry(model) or has_recurrent_layers(model))


def experts_per_token(config: Any) -> int:
    """Returns how many experts a model's router picks, or 0 if its config does not say."""
    names = "num_experts_per_tok", "top_k_experts"
    return next(filter(None, (getattr(config, name, 0) for name in names)), 0)


def projections(model: Any) -> dict[str, tuple[int, int]]:
    """Returns each linear layer's input and output width by name.

    The output head is left out. So is a router that only inherits from a linear layer, since it
    returns its choice of experts.
    """
    widths = {}
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            widths[name] = module.weight.shape[0], module.weight.shape[1]
        elif isinstance(module, torch.nn.Linear) and not (
            module is model.get_output_embeddings() or type(module).__name__.endswith("Router")
        ):
            widths[name] = module.in_features, module.out_features
    return widths


@dataclass(frozen=True)
class ModelDims:
    """The sizes that decide how much memory a model takes. Heads are those of its first layer."""

    checkpoint: Checkpoint
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    cached_width: int  # The width of one head's cached key and value together.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> ModelDims:
        config = shared_config(checkpoint).get_text_config()
        layers = config.num_hidden_layers
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[0]
        heads = getattr(config, "num_attention_heads", 0)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
        cached_width = 2 * head_dim
        # Latent attention's keys and values are cached at their full size, not compressed.
        if hasattr(config, "qk_nope_head_dim"):
            cached_width = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return cls(checkpoint, layers, heads, kv_heads, head_dim, cached_width)

    @functools.cached_property
    def parameters(self) -> int:
        return sum(each.numel() for each in shared_meta_model(self.checkpoint).parameters())

    def kv_heads_per_core(self, tp: int) -> int:
        """Returns how many key/value heads each core holds, as AWS's libraries divide them.

        They split the heads if the cores divide them evenly, and replicate them if the number of
        cores is a multiple of the number of heads. Otherwise each query head gets its own copy.
        """
        if self.kv_heads % tp == 0:
            return self.kv_heads // tp
        return 1 if tp % self.kv_heads == 0 else -(-self.heads // tp)

    def cache_bytes(self, dtype: str, tp: int, tokens: int) -> int:
        """Returns the size of the keys and values of that many tokens, summed over all cores."""
        return self.cache_bytes_per_token(dtype, tp) * tp * tokens

    def cache_bytes_per_token(self, dtype: str, tp: int) -> int:
        """Returns the size of one token's keys and values on one core."""
        return self.layers * self.kv_heads_per_core(tp) * self.cached_width * itemsize(dtype)


def itemsize(dtype: str) -> int:
    size: int = getattr(torch, dtype).itemsize
    return size
