"""What the rest of the package may ask of a framework."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate
from vllm_neuron.model.checkpoint import Checkpoint


class QuantizedCheckpoint(NamedTuple):
    """The checkpoint that we write and cache for a library that reads 8-bit weights from disk."""

    override: str  # The key of override_neuron_config that holds that checkpoint's path.
    key_fields: dict[str, Any]  # What determines its contents, apart from the float weights.


@dataclass(frozen=True)
class Description:
    """What a framework can do for one Spec, and what identifies the resulting build."""

    returns_logits: bool = True
    takes_adapters: bool = True
    why_no_paging: str | None = None
    why_not_fused: str | None = None  # Why its draft model cannot be fused with the target.
    fewest_slots: int = 1  # The smallest batch that AWS supports for this model.
    # The longest prefill bucket, unless the Spec has buckets of its own. A longer prompt takes
    # several calls. It is 0 if one call must take the whole prompt.
    longest_prefill: int = 512
    shortest_prefill: int = 128  # The fallback chain shortens that bucket down to this.
    plain_graphs_may_grow: bool = False  # Whether they may be larger or more than the default ones.
    # The steps of the fallback chain that would change the graphs, apart from those for sizes.
    fallbacks: Collection[str] = ()
    quantized_checkpoint: QuantizedCheckpoint | None = None

    # The fields below are read for each part separately, to make its build's key.
    # These are added to the key fields that all frameworks share.
    key_fields: Mapping[str, Any] = field(default_factory=dict)
    build_holds_weights: bool = False
    # The model's source files, if the user supplies them.
    own_code: list[Path] = field(default_factory=list)


class Framework(Protocol):
    """The adapter for one Neuron library.

    Only ``build``, ``quantize`` and ``load`` import the library. The other methods run in vLLM's
    process, whose interpreter may not have it. A framework inherits from this class for the methods
    that have a default.
    """

    def why_unsupported(self, spec: GraphSpec) -> str | None:
        """Says why the framework cannot run this model with these settings, or returns None."""

    def with_own_settings(self, spec: GraphSpec) -> GraphSpec:
        """Returns the Spec with vLLM's flags translated into the library's own override keys."""
        return spec

    def describe(self, spec: GraphSpec) -> Description: ...

    def memory_estimate(self, checkpoint: Checkpoint, part: GraphSpec) -> MemoryEstimate:
        """Returns an estimate of the memory that a model takes on each core in this part."""

    def check_weights(self, part: GraphSpec, must_exist: bool, eagle_method: str | None) -> None:
        """Raises UnsupportedError if the framework would misread the part's checkpoint.

        A folder with no weights passes, unless ``must_exist`` is set. ``eagle_method`` is the
        speculative method, if the checkpoint is an EAGLE draft.
        """

    def foreign_settings(self, folder: Path) -> Mapping[str, Any] | None:
        """Returns the settings of a build that one of AWS's backends made with this library.

        Returns None if ``folder`` holds no such build.
        """
        return None

    def adopt(self, spec: GraphSpec, folder: Path) -> GraphSpec:
        """Returns the Spec adjusted to serve the build that one of AWS's backends left there."""
        return spec

    def build(self, part: GraphSpec, folder: Path, work: Path) -> None:
        """Compiles into ``folder``, and leaves a log for each graph below ``work``."""

    def quantize(self, part: GraphSpec, folder: Path) -> None:
        """Writes the Description's ``quantized_checkpoint``, and is called only if there is one."""
        raise UnsupportedError(f"{part.framework} reads no quantized checkpoint.")

    def load(self, part: GraphSpec) -> Device: ...
