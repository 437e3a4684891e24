"""As much of the SDK's protobuf messages as NxD needs to read and edit a graph's HLO."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

_REPEATED = """
    computations instructions operand_ids parameters parameter_names tuple_shapes dimensions
    entries output_shape_index input_tensors output_tensors
""".split()


class Message(SimpleNamespace):
    """As in a protobuf, a list, a map or an inner message that was never set is empty."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        empty = _Repeated() if name in _REPEATED else {} if name == "map" else Message()
        return vars(self).setdefault(name, empty)

    def ClearField(self, name: str) -> None:
        vars(self).pop(name, None)

    def CopyFrom(self, other: Message) -> None:
        vars(self).update(copy.deepcopy(vars(other)))

    def ParseFromString(self, data: bytes) -> None:
        vars(self).update(vars(pickle.loads(data)))

    def SerializeToString(self) -> bytes:
        pickler = pickle.Pickler(data := io.BytesIO())
        pickler.fast = True  # Equal graphs then give equal bytes, which the cache relies on.
        pickler.dump(self)
        return data.getvalue()


class _Repeated(list[Any]):
    def add(self) -> Message:
        """NxD adds only the tensors of a metaneff in this way."""
        self.append(Message(shape=[]))
        return self[-1]


class _Aliases(Message):
    AliasEntryProto = Message


def graph(weights: Iterable[str], traits: Iterable[str], recording: bytes = b"") -> Any:
    """Returns what the tracer does. Its HLO has no instructions, but some fields of our own."""
    hlo = Message(id=0, entry_computation_id=0, computations=[Message(id=0, name="main")])
    hlo.weights, hlo.traits, hlo.recording = list(weights), list(traits), recording
    hlo.rewrites = {}  # For each weight, how often the graph was rewritten for its new layout.
    indices = {name: index for index, name in enumerate(hlo.weights)}
    return SimpleNamespace(hlo_module=hlo, weight_name_to_idx=indices)


def computation(hlo: Message, id: int) -> Message:
    return next(each for each in hlo.computations if each.id == id)


def entry_computation(hlo: Message) -> Message:
    return computation(hlo, hlo.entry_computation_id)


def root_instruction(computation: Message) -> Message:
    return next(each for each in computation.instructions if each.id == computation.root_id)


MODULES = {
    "torch_neuronx.pyhlo.hlo_pb2": {
        "HloModuleProto": Message,
        "HloComputationProto": Message,
        "HloInputOutputAliasProto": _Aliases,
    },
    "torch_neuronx.proto.metaneff_pb2": {"MetaNeff": Message},
}
HELPERS = {
    "HloArtifacts": SimpleNamespace,
    "get_hlo_computation_by_id": computation,
    "get_hlo_root_instruction": root_instruction,
    "hlo_entry_computation": entry_computation,
}
