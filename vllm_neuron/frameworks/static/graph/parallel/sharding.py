"""Decides how to split a Hugging Face model over the cores.

A block of a kind that we know is split from end to end, so that the cores exchange only its result.
The model's own ``tp_plan`` decides about the rest, in parallel/tp_plan.py.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.attention import choice, mla
from vllm_neuron.frameworks.static.graph.layers import moe, recurrent
from vllm_neuron.frameworks.static.graph.parallel import stage, tp_plan
from vllm_neuron.frameworks.static.graph.parallel.shards import Heads, Shard, evenly
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.model.architecture import ModelDims, has_attention_registry

# The layers of an MLP. The last one takes the elementwise product of the others.
_MLPS = ("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj"), ("w1", "w3", "w2")


class ShardedDim(NamedTuple):
    dim: int
    shard: Shard


@dataclass
class Plan:
    """How a model is split. A tensor that is not listed is whole on every core."""

    tp: int
    sharded_dims: dict[str, ShardedDim] = field(default_factory=dict)  # By the tensor's name.
    # The modules whose output the cores then join, each with its whole width.
    joined: dict[str, int] = field(default_factory=dict)
    summed: set[str] = field(default_factory=set)  # The modules whose outputs the cores add up.

    def by_outputs(self, layer: str, share: Shard) -> None:
        self.sharded_dims |= {
            f"{layer}.{leaf}": ShardedDim(0, share) for leaf in ("weight", "bias")
        }

    def by_inputs(self, layer: str, share: Shard) -> None:
        self.sharded_dims[f"{layer}.weight"] = ShardedDim(1, share)
        self.summed.add(layer)

    def only(self, is_owned: Callable[[str], bool]) -> Plan:
        """Returns the part of this Plan that concerns a pipeline's stage."""
        sharded_dims = {name: cut for name, cut in self.sharded_dims.items() if is_owned(name)}
        joined = {name: width for name, width in self.joined.items() if is_owned(name)}
        return Plan(self.tp, sharded_dims, joined, set(filter(is_owned, self.summed)))

    def shape(self, name: str, tensor: Tensor) -> list[int]:
        """Returns the shape that the tensor has on each core."""
        shape = list(tensor.shape)
        if cut := self.sharded_dims.get(name):
            shape[cut.dim] = cut.shard.width
        return shape

    def shards(self, name: str, tensor: Tensor) -> list[Tensor]:
        """Returns each core's tensor. If it is not split, all share one tensor on the host."""
        if not (cut := self.sharded_dims.get(name)):
            return [tensor] * self.tp
        return [cut.shard.take(tensor, cut.dim, rank) for rank in range(self.tp)]

    @functools.cached_property
    def summed_blocks(self) -> set[str]:
        """The modules that each core runs its own share of, from end to end."""
        return {name.rpartition(".")[0] for name in self.summed if not name.endswith(".experts")}

    def splits_head(self, model: Any) -> bool:
        return any(
            model.get_submodule(each) is model.get_output_embeddings() for each in self.joined
        )


def plan_of(spec: GraphSpec) -> Plan:
    """Returns the Plan of the spec's model. Sizing asks for it often, so callers only read it."""
    model = prepared_meta_model(spec)
    key = model, spec.tp, choice.divides_cache(spec)
    if key not in _whole_plans:
        for old in [each for each in _whole_plans if each[0] is not model]:
            del _whole_plans[old]
        _whole_plans[key] = plan(model, replace(spec, stage=None))
    return _whole_plans[key] if spec.stage is None else _whole_plans[key].only(stage.owns(spec))


_whole_plans: dict[tuple[Any, int, bool], Plan] = {}


def plan(model: Any, spec: GraphSpec) -> Plan:
    """Returns the Plan for a model that prepare.py has changed."""
    made, shape = Plan(spec.tp), ModelDims.of(spec.model)
    if spec.tp == 1:
        return made
    if spec.stage is not None:
        return plan_of(spec)
    known = _known_blocks(made, model, spec)
    declared = tp_plan.plan(model, shape, spec.tp, skipped=known)
    splits = _other_large_layers(model, known, spec.tp) | declared
    for name, split in splits.items():
        whole = model.get_submodule(name).weight.shape[split.dim]
        share = evenly(whole, spec.tp, split.pieces)
        if split.kind == "row":
            made.by_inputs(name, share)
        elif split.kind == "embedding":
            made.sharded_dims[f"{name}.weight"] = ShardedDim(1, share)
        else:
            made.by_outputs(name, share)
        if split.kind in ("embedding", "gathered"):
            made.joined[name] = whole
    return made


def can_split(model: Any, spec: GraphSpec) -> bool:
    return tp_plan.has_plan(model) or bool(_known_blocks(Plan(spec.tp), model, spec))


def _known_blocks(made: Plan, model: Any, spec: GraphSpec) -> set[str]:
    """Adds the blocks of known kinds to the Plan, and returns their names."""
    # Only our own attention function allows for any number of heads.
    attends = spec.task.generates and has_attention_registry(model)
    divides = attends and choice.divides_cache(spec)
    styles, known = tp_plan.styles(model), set()
    for name, block in model.named_modules():
        declared = set(styles.get(name, {}).values())
        if moe.is_stacked(block):
            _split_experts(made, name, block)
        elif kind := recurrent.kind_of(block):
            shares, output = kind.shares(block, made.tp)
            made.sharded_dims |= {
                f"{name}.{leaf}": ShardedDim(0, share) for leaf, share in shares.items()
            }
            made.by_inputs(f"{name}.out_proj", output)
        elif attends and mla.is_latent(block):
            _split_latent(made, name, block)
        # Any other style says that the block's code needs its layers' whole outputs.
        elif declared - {"colwise", "rowwise"} or not (
            _split_mlp(made, name, block)
            or (attends and _split_attention(made, name, block, bool(declared), divides))
        ):
            continue
        known.add(name)
    return known


def _split_experts(made: Plan, name: str, block: Any) -> None:
    """Each core gets a slice of every expert, so the work is even whatever the router picks."""
    inputs, outputs = (1, 2) if block.is_transposed else (2, 1)
    first = second = evenly(block.down_proj.shape[inputs], made.tp)
    if block.has_gate:
        first = second + second if block.is_concatenated else evenly(second.whole, made.tp, unit=2)
    leaf = moe.first_projection(block)
    made.sharded_dims[f"{name}.{leaf}"] = ShardedDim(outputs, first)
    made.sharded_dims[f"{name}.{leaf}_bias"] = ShardedDim(1, first)
    made.sharded_dims[f"{name}.down_proj"] = ShardedDim(inputs, second)
    made.summed.add(name)


def _split_latent(made: Plan, name: str, block: Any) -> None:
    """Every head reads the same latent, so every core computes and caches all of it."""
    count = block.o_proj.in_features // block.v_head_dim
    for leaf, layer in _linear_layers(block).items():
        if leaf in ("q_proj", "q_b_proj", "kv_b_proj"):
            share = evenly(count, made.tp, unit=layer.out_features // count)
            made.by_outputs(f"{name}.{leaf}", share)
    made.by_inputs(f"{name}.o_proj", evenly(count, made.tp, unit=block.v_head_dim))


def _split_mlp(made: Plan, name: str, block: Any) -> bool:
    layers = _linear_layers(block)
    leaves = next((each for each in _MLPS if set(each) == set(layers)), None)
    if not leaves or _other_parameters(block):
        return False
    *firsts, last = leaves
    share = evenly(layers[last].in_features, made.tp)
    if any(layers[leaf].out_features != share.whole for leaf in firsts):
        return False
    for leaf in firsts:
        made.by_outputs(f"{name}.{leaf}", share)
    made.by_inputs(f"{name}.{last}", share)
    return True


def _split_attention(made: Plan, name: str, block: Any, is_declared: bool, divides: bool) -> bool:
    layers = _linear_layers(block)
    output = "o_proj" if "o_proj" in layers else "out_proj"
    size, group = getattr(block, "head_dim", 0), getattr(block, "num_key_value_groups", 0)
    if not (size and group and {"q_proj", output} == set(layers) - {"k_proj", "v_proj"}):
        return False
    # Code that keeps its number of heads probably reshapes by it.
    if not is_declared and hasattr(block, "num_heads"):
        return False
    others = _other_parameters(block)
    if not all(tp_plan.is_head_norm(*each, size) for each in others.items() if each[0] != "sinks"):
        return False
    count = layers[output].in_features // size
    heads = Heads(count // group, group, made.tp)
    # If 24 cores took one each of 16 key heads, 8 would cache nothing. So three cores divide the
    # positions of two heads. More heads than that would copy too many weights.
    teams = math.gcd(made.tp, heads.groups)
    if divides and made.tp > heads.groups == 2 * teams:
        heads = replace(heads, sharers=made.tp // teams)
    if layers["q_proj"].out_features % (count * size) or any(
        layers[leaf].out_features != heads.groups * size
        for leaf in {"k_proj", "v_proj"} & {*layers}
    ):
        return False
    # Qwen3.5 puts a gate beside each head's query.
    made.by_outputs(f"{name}.q_proj", heads.by_head(layers["q_proj"].out_features // count))
    for leaf in "k_proj", "v_proj":
        made.by_outputs(f"{name}.{leaf}", heads.by_group(size))
    made.sharded_dims[f"{name}.sinks"] = ShardedDim(0, heads.by_head(1))
    made.by_inputs(f"{name}.{output}", heads.by_head(size))
    return True


def _other_large_layers(model: Any, known: set[str], tp: int) -> dict[str, tp_plan.Split]:
    """Splits the weights of large layers that no plan names. Each core still gets their output."""
    vocabulary, width = model.get_input_embeddings().weight.shape
    splits = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Embedding) and 2 * layer.num_embeddings > vocabulary:
            splits[name] = tp_plan.Split("embedding", tp)
        elif type(layer) is torch.nn.Linear and layer.out_features >= width:
            is_router = "router" in name or name.endswith(".gate")  # Its weight may be read.
            if not is_router and name.rpartition(".")[0] not in known:
                splits[name] = tp_plan.Split("gathered", tp)
    return splits


def _linear_layers(block: Any) -> dict[str, Any]:
    return {name: each for name, each in block.named_children() if type(each) is torch.nn.Linear}


def _other_parameters(block: Any) -> dict[str, Tensor]:
    layers = _linear_layers(block)
    return {
        name: each for name, each in block.named_parameters() if name.split(".")[0] not in layers
    }
