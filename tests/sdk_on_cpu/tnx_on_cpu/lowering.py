"""Turns each recorded instruction into its `jax.lax` twin."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tnx_on_cpu.recording import DTYPES, Attrs, Graph

RANKS = "ranks"  # Name of the vmap axis.

_PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": lax.abs, "Add": lax.add, "And": lax.bitwise_and, "Clamp": lax.clamp,
    "Cos": lax.cos, "Divide": lax.div, "Exp": lax.exp, "Floor": lax.floor, "Log": lax.log,
    "Logistic": lax.logistic, "Maximum": lax.max, "Minimum": lax.min, "Multiply": lax.mul,
    "Not": lax.bitwise_not, "Or": lax.bitwise_or, "Remainder": lax.rem, "Rsqrt": lax.rsqrt,
    "Select": lax.select, "Sin": lax.sin, "Sqrt": lax.sqrt, "Subtract": lax.sub,
    "Tanh": lax.tanh, "Convert": lambda x: x, "Copy": lambda x: x, "Tuple": lambda *xs: xs,
}  # fmt: skip


def evaluate(graph: Graph, parameters: Sequence[Any], key: Any = None) -> Any:
    """Trace `graph` into JAX, holding each instruction to the shape TNX declared."""
    values: list[Any] = []
    for index, inst in enumerate(graph):
        op, attrs, type_ = inst["op"], inst["attrs"], inst["type"]
        if op == "Parameter":
            value = parameters[attrs["parameter_number"]]
        elif op == "Rng":
            low, high = (values[i] for i in inst["args"])
            draw = jax.random.uniform(jax.random.fold_in(key, index), type_["dimensions"])
            value = low + (high - low) * draw
        else:
            value = _lower(op, [values[i] for i in inst["args"]], attrs, type_)
        values.append(_conform(value, type_, op))
    return values[-1]


def _conform(value: Any, type_: Attrs, op: str) -> Any:
    if type_["element_type"] == "TUPLE":
        pairs = zip(value, type_["tuple_shapes"], strict=True)
        return tuple(_conform(item, item_type, op) for item, item_type in pairs)
    if list(value.shape) != type_["dimensions"]:
        raise ValueError(f"{op} has shape {value.shape}, declared {type_['dimensions']}")
    return jnp.asarray(value).astype(DTYPES[type_["element_type"]])


def _lower(op: str, args: list[Any], attrs: Attrs, type_: Attrs) -> Any:
    if op in ("Convert", "Dot"):
        args = list(map(_as_the_chip_reads, args))
    if op in _PLAIN:
        return _PLAIN[op](*args)
    shape, dtype = type_["dimensions"], DTYPES.get(type_["element_type"])
    dims = attrs.get("dimensions", [])
    x = args[0] if args else None

    def fields(group: str, *names: str) -> list[tuple[int, ...]]:
        return [tuple(attrs[group].get(name, ())) for name in names]

    def combine(a: Any, b: Any) -> Any:
        return evaluate(attrs["to_apply"], (a, b))

    match op:
        case "Constant":
            return np.asarray(attrs["constant_value"]).astype(jnp.dtype(dtype)).reshape(shape)
        case "Iota":
            return lax.broadcasted_iota("int32", shape, dims[0])
        case "Broadcast":
            order = np.argsort(dims).tolist()
            return lax.broadcast_in_dim(lax.transpose(x, order), shape, sorted(dims))
        case "Reshape":
            return lax.reshape(x, shape)
        case "Transpose":
            return lax.transpose(x, dims)
        case "Reverse":
            return lax.rev(x, dims)
        case "Concatenate":
            return lax.concatenate(args, dims[0])
        case "GetTupleElement":
            return args[0][attrs["tuple_index"]]
        case "Compare":
            return getattr(lax, attrs["comparison_direction"].lower())(*args)
        case "Slice":
            spans = attrs["slice_dimensions"]
            return args[0][tuple(slice(s["start"], s["limit"], s["stride"]) for s in spans)]
        case "DynamicSlice":
            return lax.dynamic_slice(x, args[1:], shape)
        case "DynamicUpdateSlice":
            return lax.dynamic_update_slice(x, args[1], args[2:])
        case "Pad":
            keys = "edge_padding_low", "edge_padding_high", "interior_padding"
            edges = [[d[k] for k in keys] for d in attrs["padding_config"]["dimensions"]]
            return lax.pad(x, args[1], edges)
        case "Dot":
            names = [
                f"{s}_{k}_dimensions" for k in ("contracting", "batch") for s in ("lhs", "rhs")
            ]
            lc, rc, lb, rb = fields("dot_dimension_numbers", *names)
            lhs, rhs = (a.astype(jnp.promote_types(dtype, "float32")) for a in args)
            return lax.dot_general(lhs, rhs, ((lc, rc), (lb, rb)))
        case "Reduce":
            return lax.reduce(x, args[1], combine, dims)
        case "Gather":
            group = "gather_dimension_numbers"
            numbers = lax.GatherDimensionNumbers(
                *fields(group, "offset_dims", "collapsed_slice_dims", "start_index_map")
            )
            index = _index_vector_last(args[1], attrs[group])
            return lax.gather(x, index, numbers, attrs["gather_slice_sizes"], mode="clip")
        case "Scatter":
            group = "scatter_dimension_numbers"
            names = ["update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"]
            numbers = lax.ScatterDimensionNumbers(*fields(group, *names))
            reducer = attrs["to_apply"][-2]["op"]
            scatter = {"Parameter": lax.scatter, "Add": lax.scatter_add}[reducer]
            index = _index_vector_last(args[1], attrs[group])
            return scatter(x, index, args[2], numbers, mode="drop")
        case "Sort":  # TNX compares the first operand only, with < or >.
            descending = attrs["to_apply"][-2]["attrs"]["comparison_direction"] == "GT"
            order = jnp.argsort(x, axis=dims[0], descending=descending)
            results = [jnp.take_along_axis(arg, order, dims[0]) for arg in args]
            return results if len(args) > 1 else results[0]
        case "BatchNormTraining":
            axes = tuple(d for d in range(args[0].ndim) if d != attrs["feature_index"])
            mean, var = jnp.mean(x, axes), jnp.var(x, axes)
            m, v, scale, offset = (jnp.expand_dims(a, axes) for a in (mean, var, *args[1:]))
            return (x - m) * lax.rsqrt(v + attrs["epsilon"]) * scale + offset, mean, var
        case "AllGather" | "AllReduce" | "ReduceScatter":
            peers, place = _peers(x, attrs["replica_groups"])
            if op == "AllGather":
                return lax.concatenate(peers, dims[0])
            total = functools.reduce(jnp.vectorize(combine), peers)
            if op == "AllReduce":
                return total
            return jnp.stack(jnp.split(total, len(peers), dims[0]))[place]
        case "CustomCall":
            return _custom_call(attrs["custom_call_target"], attrs.get("backend_config"), *args)
    raise NotImplementedError(f"HLO instruction {op}")


def _as_the_chip_reads(x: Any) -> Any:
    """The chip's E4M3 ends at 240, where XLA's goes on to 448."""
    if x.dtype != jnp.float8_e4m3fn:
        return x
    wide = x.astype("float32")
    return jnp.where(jnp.abs(wide) > 240, jnp.nan, wide)


def _index_vector_last(index: Any, numbers: Attrs) -> Any:
    dim = numbers.get("index_vector_dim", 0)
    return index[..., None] if dim == index.ndim else jnp.moveaxis(index, dim, -1)


def _peers(x: Any, groups: list[list[int]]) -> tuple[list[Any], Any]:
    """`x` on each rank of this rank's replica group, and this rank's place in the group."""
    everyone, rank = lax.all_gather(x, RANKS), lax.axis_index(RANKS)
    table = np.array(groups or [list(range(len(everyone)))])
    row, place = divmod(jnp.argmax(jnp.asarray(table.ravel()) == rank), table.shape[1])
    return list(everyone[jnp.asarray(table)[row]]), place


def _custom_call(target: str, config: Any, x: Any, *rest: Any) -> Any:
    match target.removeprefix("AwsNeuron"):
        case "TransferWithStaticRing":
            return x
        case "RmsNorm":
            (weight, eps), axis = rest, int(config)
            weight = weight.reshape([-1 if d == axis else 1 for d in range(x.ndim)])
            return x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + eps) * weight
        case "Softmax":
            return jax.nn.softmax(x, int(config))
        case "ArgMax":
            return jnp.argmax(x, int(config))
        case "TopK":
            return lax.top_k(x, int(config))
        case "GeluApprxTanh":
            return jax.nn.gelu(x, approximate=True)
        case "Gelu":
            return jax.nn.gelu(x, approximate=False)
        case "CustomNativeKernel" if config == "_cumsum":
            return jnp.cumsum(x, axis=1)
    raise NotImplementedError(f"custom call {target} ({config})")
