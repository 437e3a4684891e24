"""The closed parts of NxD's weight layout optimisation. NxD's own code drives them.

The priority graph's compile chooses a new layout for the weights that NxD has marked. NxD then
rewrites each other graph for that layout, and builds a program that changes the weights as they
load. Here the new layout moves every element one place on. So that right graphs cost no copy, a
weight is only tagged, and its elements move when a graph reads it in another layout than it has.
"""

from __future__ import annotations

import pickle
from pathlib import Path

import torch
from torch import Tensor

from nxdi_on_cpu.protos import Message, entry_computation, root_instruction

Ranked = list[dict[str, Tensor]]
_MARKED, _TO_REWRITE = "transposable_weight_idx", "require_transpose_weight_idx"


class RelaidWeight(Tensor):
    """A weight that the compiler laid out anew, so that a write in the old layout would be lost."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __setitem__(self, *_: object) -> None:
        raise RuntimeError("This weight was not exempted from the layout optimisation")

    copy_ = __setitem__


def choose(hlo: Message) -> Message | None:
    """Rewrites the priority graph, and returns the stub that describes the new layout, if any."""
    if not (marked := _rewrite(hlo, _MARKED)):
        return None
    count = len(hlo.weights)
    entry = Message(id=0, root_id=2 * count)
    stub = Message(entry_computation_id=0, computations=[entry], changes_layout=True)
    for index, name in enumerate(hlo.weights):
        entry.instructions.append(Message(id=index, opcode="parameter", parameter_number=index))
        entry.program_shape.parameter_names.append(name)
        entry.program_shape.parameters.append(Message(element_type=0))
    for index in marked:
        stub.computations.append(Message(id=index + 1, root_id=0, name=f"layout_{index}"))
        call = Message(id=count + index, opcode="call", called_computation_ids=[index + 1])
        call.frontend_attributes.map[_MARKED] = str(index)
        entry.instructions.append(call)
    entry.instructions.append(Message(id=entry.root_id, opcode="custom-call"))
    return stub


def convert_inputs_to_optimal_shape(source: str, target: str) -> None:
    """Takes the place of the program hlo-opt. It keeps shapes, so it cannot tell a second run."""
    hlo = pickle.loads(Path(source).read_bytes())
    _rewrite(hlo, _TO_REWRITE)
    Path(target).write_bytes(hlo.SerializeToString())


def _rewrite(hlo: Message, attribute: str) -> list[int]:
    listed = hlo.frontend_attributes.map.get(attribute, "")
    indices = [int(each) for each in listed.split(",") if each]
    for name in map(hlo.weights.__getitem__, indices):
        hlo.rewrites[name] = hlo.rewrites.get(name, 0) + 1
    return indices


class LayoutTransformation:
    """The program that gives the weights their new layout as they load.

    NxD describes only the priority graph's weights to it, so here it returns no others.
    """

    def __init__(self, neff: bytes, metaneff: bytes, local_ranks: int) -> None:
        entry = entry_computation(pickle.loads(neff))
        self._known = {
            each.checkpoint_key.decode() for each in pickle.loads(metaneff).input_tensors
        }
        calls = {each.id for each in entry.instructions if each.opcode == "call"}
        outputs = zip(
            pickle.loads(metaneff).output_tensors, root_instruction(entry).operand_ids, strict=True
        )
        self._changed = {each.checkpoint_key.decode() for each, id in outputs if id in calls}

    def forward(self, checkpoints: Ranked, to_cpu: bool) -> Ranked:
        return [
            {
                name: each.as_subclass(RelaidWeight) if name in self._changed else each
                for name, each in checkpoint.items()
                if name in self._known
            }
            for checkpoint in checkpoints
        ]


def as_read(weight: Tensor, rewrites: int) -> Tensor:
    """Returns what a graph that was rewritten so many times finds in a weight."""
    if not (places := isinstance(weight, RelaidWeight) - rewrites):
        return weight
    flat = weight.flatten()
    return torch.cat([flat[-places:], flat[:-places]]).view(weight.shape)
