"""Makes NxD's and NxDI's compiles and loads fail by their size, in this process.

The errors are worded as in public reports. The limits are the test's own.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import compile_hooks
import faults

_STATIC_TAG = re.compile(r"(prefill|decode|verify)_(\d+)x(\d+)_\d+")
_HIGH_LIMIT = "--internal-max-instruction-limit=15000000"


@contextmanager
def compiler(
    code: str, prefill_tokens: int = 1 << 30, decode_rows: int = 1 << 30
) -> Iterator[None]:
    """Fails a graph with more tokens of one prompt, or more rows in a decode, than the limit.

    NCC_EBVF030 allows NxDI's graphs three times as much if they have the flags for that.
    """
    from neuronx_distributed.trace.model_builder import ModelBuilder

    added: dict[str, Any] = {}
    add = ModelBuilder.add

    def watch(builder: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        result = add(builder, key, *args, **kwargs)
        added[key] = builder.model_collection[key]
        return result

    def error(folder: Path) -> str | None:
        factor = 1
        if tag := _STATIC_TAG.search(str(folder)):
            is_prefill, rows, width = tag[1] == "prefill", int(tag[2]), int(tag[3])
        elif entry := added.get(folder.parent.name):
            is_prefill = folder.parent.name == "context_encoding_model"
            rows, width = entry.example_inputs[int(folder.name.rpartition("bk")[2])][0].shape
            levels = re.findall(r"-O\d", entry.compiler_args)
            if code == "NCC_EBVF030" and _HIGH_LIMIT in entry.compiler_args and levels == ["-O2"]:
                factor = 3
        else:
            return None
        size, limit = (width, prefill_tokens) if is_prefill else (rows, decode_rows)
        return f"[{code}] The graph exceeds the limit" if size > limit * factor else None

    with (
        mock.patch.object(ModelBuilder, "add", watch),
        mock.patch.object(compile_hooks, "size_error", error),
    ):
        yield


@contextmanager
def core(state_bytes: int = 1 << 60, graphs: int = 1 << 30) -> Iterator[None]:
    """Fails the load of a build with a larger cache on a core, or more graphs, than the limit."""
    from nxdi_on_cpu.runtime import Runtime
    from nxdi_on_cpu.spmd import SPMDModel

    load_program, load_graph = Runtime.initialize, SPMDModel.initialize
    weights_of_graphs: list[Any] = []  # The graphs of one build share their weights.

    def require(state: dict[str, Any], count: int) -> None:
        if count > graphs or sum(each.nbytes for each in state.values()) > state_bytes:
            raise faults.load_error(4)

    def program(self: Any, *args: Any, **kwargs: Any) -> None:
        load_program(self, *args, **kwargs)
        require(self.state[0], len(self._program.routes))

    def graph(self: Any, states: Any, weights: Any, *args: Any) -> None:
        load_graph(self, states, weights, *args)
        weights_of_graphs.append(weights)
        require(states[0], sum(each is weights for each in weights_of_graphs))

    with (
        mock.patch.object(Runtime, "initialize", program),
        mock.patch.object(SPMDModel, "initialize", graph),
    ):
        yield
