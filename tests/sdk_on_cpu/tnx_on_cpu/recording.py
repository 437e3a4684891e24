"""Stands in for `torch_neuronx.pyhlo`: records a graph as JSON-able instructions."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np

Attrs = dict[str, Any]
Instruction = dict[str, Any]  # op, type, args (positions in the graph), attrs
Graph = list[Instruction]  # In dependency order; the last one is the result.

# 64-bit types are computed in 32 bits, which spares us JAX's process-wide x64 switch.
DTYPES = {
    "PRED": "bool", "S8": "int8", "S16": "int16", "S32": "int32", "S64": "int32",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint32",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float32",
    "F8E4M3FN": "float8_e4m3fn",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class _Type:
    element_type: str
    dimensions: tuple[int, ...] = ()
    tuple_shapes: tuple[_Type, ...] = ()


class Value:
    """A type (`f32[2, 3]`) or, once an instruction is called on it, that instruction."""

    def __init__(self, scribe: Scribe, type_: _Type, index: int = -1) -> None:
        self.scribe, self.shape_proto, self.index = scribe, type_, index

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.shape_proto.dimensions

    @property
    def dtype(self) -> Value:
        return self.scribe.scalars[self.shape_proto.element_type]

    def __getitem__(self, sizes: Any) -> Value:
        dims = tuple(int(size) for size in np.atleast_1d(sizes))
        return Value(self.scribe, _Type(self.shape_proto.element_type, dims))

    __iter__ = None  # Without this, __getitem__ would make iteration endless.

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.scribe.record, op, self.shape_proto)

    def get_tuple_element(self, index: int) -> Value:
        return Value(self.scribe, self.shape_proto.tuple_shapes[index])

    def set_alias_to(self, parameter: Value, must: bool = False) -> None:
        self.scribe.aliases[self.index] = parameter.index


@dataclasses.dataclass
class _Module:
    """The parts of an HloModuleProto that TNX reads."""

    name: str
    graph: Graph
    host_program_shape: SimpleNamespace
    input_output_alias: SimpleNamespace

    def SerializeToString(self) -> bytes:
        return json.dumps(self.graph).encode()


class Scribe:
    def __init__(self, serializer: object = None) -> None:
        self.scalars = {name: Value(self, _Type(name)) for name in DTYPES}
        vars(self).update({name.lower(): value for name, value in self.scalars.items()})
        self.graph: Graph = []
        self.aliases: dict[int, int] = {}

    def tuple(self, *items: Value) -> Value:
        return Value(self, _Type("TUPLE", (), (*(item.shape_proto for item in items),)))

    def record(self, op: str, type_: _Type, *args: Value, **attrs: Any) -> Value:
        if "to_apply" in attrs:  # Reducers close over this scribe's types.
            attrs["to_apply"] = self._trace(attrs["to_apply"])[0]
        if "literal" in attrs:
            (data,) = (v for k, v in attrs.pop("literal").items() if k != "shape")
            if isinstance(data, bytes):
                data = np.frombuffer(data, jnp.dtype(DTYPES[type_.element_type]))
            attrs["constant_value"] = data
        indices = [arg.index for arg in args]
        self.graph.append({"op": op, "type": type_, "args": indices, "attrs": attrs})
        self.graph[-1] = json.loads(json.dumps(self.graph[-1], default=_to_json))
        return Value(self, type_, len(self.graph) - 1)

    def _trace(self, build: Callable[[Scribe], Value]) -> Any:
        outer, self.graph = self.graph, []
        root = build(self)
        self.record("Copy", root.shape_proto, root)
        graph, self.graph = self.graph, outer
        return graph, root

    def __call__(self, build: Callable[[Scribe], Value]) -> SimpleNamespace:
        graph, root = self._trace(build)
        numbers = {
            index: inst["attrs"]["parameter_number"]
            for index, inst in enumerate(graph)
            if inst["op"] == "Parameter"
        }
        types = [graph[index]["type"] for index in sorted(numbers, key=numbers.__getitem__)]
        parameters = [_Type(t["element_type"], (*t["dimensions"],)) for t in types]
        outputs = graph[root.index]["args"] if root.shape_proto.tuple_shapes else [root.index]
        aliases = [
            SimpleNamespace(output_shape_index=[i], parameter_number=numbers[self.aliases[out]])
            for i, out in enumerate(outputs)
            if out in self.aliases
        ]
        shape = SimpleNamespace(parameters=parameters, result=root.shape_proto)
        module = _Module(build.__name__, graph, shape, SimpleNamespace(entries=aliases))
        return SimpleNamespace(module_proto=module)


def _to_json(value: Any) -> Any:
    if isinstance(value, _Type):
        return vars(value)
    if isinstance(value, bytes):
        return value.decode()
    return value.tolist() if hasattr(value, "tolist") else list(value)


class NkiKernel:
    """Names the kernel in the graph, for `_custom_call` to recognize."""

    def __init__(self, func_name: str, **_: object) -> None:
        self.name = func_name

    def dump_config(self, *_: object) -> tuple[str, None, None]:
        return self.name, None, None
