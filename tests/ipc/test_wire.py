"""Whatever crosses to the child arrives whole. A new field fails a test until it is set here."""

import dataclasses
import json
import os
import pickle
import socket
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from vllm_neuron.device.interface import Embedded, Mode, Outputs, Result, Row, text_positions
from vllm_neuron.device.spec import Adopted, Lora, Paging, Spec, Speculation
from vllm_neuron.ipc import wire
from vllm_neuron.model.checkpoint import Checkpoint, DraftHead
from vllm_neuron.model.locality import Locality
from vllm_neuron.sampling.types import ExactSampling, LibrarySampling, Logprobs


def assert_no_default(value):
    for each in dataclasses.fields(value):
        default = each.default_factory() if callable(each.default_factory) else each.default
        assert repr(getattr(value, each.name)) != repr(default), each.name


def through_json(value):
    return json.loads(json.dumps(value))


def sent(value):
    with ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(closing(wire.Channel(end))) for end in socket.socketpair()
        )
        ours.send(value)
        assert b"numpy" not in theirs.socket.recv(1 << 16, socket.MSG_PEEK)  # Its release differs.
        return theirs.receive()[0]


def test_numpys_values():
    frozen = np.arange(3)
    frozen.flags.writeable = False
    values = [frozen, np.array(2.5), np.zeros((0, 3), np.float32)]
    arrived = sent(values)
    assert repr(arrived) == repr(values) and all(each.flags.writeable for each in arrived)
    assert repr(sent([np.float64(0.5), np.int32(3), np.bool_(True)])) == "[0.5, 3, True]"


def test_half_a_message_is_the_end():
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(pickle.dumps(list(range(100)))[:50])
    with closing(wire.Channel(theirs)) as channel, pytest.raises(EOFError):
        channel.receive()


def test_a_spec():
    model = Checkpoint("m", {"model_type": "llama"}, "main", True, "mean", {}, {}, "token", [1])
    model = replace(model, is_random=True)
    paging = Paging(16, 9, 64, (Locality(), Locality(chunk=32)), 2)
    shared = (
        "framework", model, "float32", 256, 4, 2, True, "host", paging, True, [32], [64], 8,
        Lora(2, 8, ["q_proj"], 4), "s8", "fp8", {"fused_qkv": True}, ["model.layers.0"], True,
        True, Adopted(True, False), frozenset({"plain graphs"}), True, [3, 4], 1,
    )  # fmt: skip
    spec = Spec(
        *shared, Speculation("eagle", 3, model, True, 1, 2, True, True), [3], {"a": "/a"}, 9
    )
    part = replace(spec.target, draft_head=DraftHead(model, True), states_per_slot=3)
    for each in spec, part, part.draft_head, model, spec.speculation, spec.lora, paging:
        assert_no_default(each)
    for each in spec, part:
        assert type(each).from_dict(through_json(each.to_dict())) == each


@pytest.mark.parametrize(
    "sampling",
    [LibrarySampling(5, 0.9, 0.7), ExactSampling(0.3, 0.7, 5, 0.9, 0.1, True, 2, "raw", [7])],
)
def test_a_row(sampling):
    outputs = Outputs(True, True, True, True, True)
    row = Row(1, 2, [3, 4], outputs, sampling, 5, [6, 7], prefix=[8, 9], mode=Mode.DRAFT_AND_VERIFY)
    row.other_blocks, row.other_blocks_from = [[10]], 1
    row.restores, row.saves = 1, [(3, 0)]
    row.second_text, row.in_largest_graph = [1, 2], True
    vectors = np.arange(6, dtype=np.float32).reshape(2, 3)
    row.embedded = Embedded(-3, text_positions(2, 4), vectors.T)
    row.hidden, row.encoder_states = vectors + 1, vectors + 2
    row.encoder_inputs = {"pixel_values": vectors, "mask": vectors > 2}
    for each in row, outputs:
        assert_no_default(each)
    arrived = sent(row)
    assert repr(arrived) == repr(row)
    assert arrived.mode is row.mode


def test_a_result():
    logits, tapped, pooled = (np.full((1, 2 + index), index, np.float32) for index in range(3))
    result = Result([1], logits, [Logprobs([1, 2], [-0.5, -1.5], 1)], [tapped], False, pooled, 0)
    result.hidden = np.full((2, 3), 7, np.float32)
    result.encoded = result.hidden + 1
    assert_no_default(result)
    with open(os.memfd_create("test"), "r+b") as memory:
        written = sent(wire.Arena(memory.fileno()).write([result]))
        (arrived,) = wire.Arena(memory.fileno()).read(written)
    assert repr(arrived) == repr(result) and not arrived.logits.flags.writeable
