"""What the rest of the package may ask of a framework."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.locality import Locality

NOTHING_TO_FUSE = "that needs a draft model on NxDI or transformers-neuronx"
# Why a build by one of AWS's backends is refused if it has an 8-bit cache.
NOT_SATURATED = "its 8-bit cache is not known to limit keys and values to the format's range"


class QuantizedCheckpoint(NamedTuple):
    """The checkpoint that we write and cache for a library that reads 8-bit weights from disk."""

    override: str  # The key of override_neuron_config that holds that checkpoint's path.
    key_fields: dict[str, Any]  # What determines its contents, apart from the float weights.


class OwnFallback(NamedTuple):
    """A step of the fallback chain that one framework declares for itself.

    Once the chain has taken it, its name is in the ``fallbacks`` of every part but a tower, and so
    in their keys. The cache shrinks if ``memory_estimate`` then says that it no longer fits.
    """

    step: str  # The name that the compile cache and the reports store.
    cost: str  # A sentence that tells the user what is given up.
    applies: Callable[[GraphSpec], bool]  # Whether it would change this part's graphs.
    # It is tried first if a failure names one of these codes or graphs.
    cures: tuple[str, ...] = ()
    # It is also tried, before the usual steps, after a failure at one of these stages that no step
    # is known to cure.
    stages: tuple[str, ...] = "compile", "load", "check"
    changes: str = "graphs"  # The line of the start-up summary that it changes, such as "cache".


@dataclass(frozen=True)
class Description:
    """What a framework can do for one part, and what identifies the resulting build."""

    returns_logits: bool = True
    takes_adapters: bool = True
    why_no_paging: str | None = None
    fewest_slots: int = 1  # The smallest batch that AWS supports for this model.
    # The longest prefill bucket, unless the part has buckets of its own. A longer prompt takes
    # several calls. It is 0 if one call must take the whole prompt.
    longest_prefill: int = 512
    shortest_prefill: int = 128  # The fallback chain shortens that bucket down to this.
    plain_graphs_may_grow: bool = False  # Whether they may be larger or more than the default ones.
    # The usual steps of the fallback chain that would change the graphs.
    fallbacks: Collection[str] = ()
    quantized_checkpoint: QuantizedCheckpoint | None = None

    # These replace fields of the key that builds/key.py makes from the GraphSpec, where this
    # framework compiles the same graphs for several values. None leaves a field out.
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

    own_fallbacks: Sequence[OwnFallback] = ()  # In the order to try them.

    def why_unsupported(self, spec: GraphSpec) -> str | None:
        """Says why the framework cannot run this model with these settings, or returns None."""

    def why_not_fused(self, part: GraphSpec) -> str | None:
        """Says why the framework cannot build this fused part, or returns None."""
        return NOTHING_TO_FUSE

    def with_own_settings(self, spec: GraphSpec) -> GraphSpec:
        """Returns the part with vLLM's flags translated into the library's own override keys."""
        return spec

    def describe(self, spec: GraphSpec) -> Description: ...

    def cache_groups(self, part: GraphSpec) -> tuple[Locality, ...]:
        """Returns the groups in which a paged cache of this part can keep only each window."""
        return (Locality(),)

    def cache_sharers(self, part: GraphSpec) -> int:
        """Returns among how many cores ``divides_cache`` would divide a block, or 1.

        With a block size that is no multiple of this, fewer cores divide it.
        """
        return 1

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
        """Returns the part adjusted to serve the build that one of AWS's backends left there."""
        return spec

    def build(self, part: GraphSpec, folder: Path, work: Path) -> None:
        """Compiles into ``folder``, and leaves a log for each graph below ``work``."""

    def quantize(self, part: GraphSpec, folder: Path) -> None:
        """Writes the Description's ``quantized_checkpoint``, and is called only if there is one."""
        raise UnsupportedError(f"{part.framework} reads no quantized checkpoint.")

    def load(self, part: GraphSpec, folder: str | None) -> Device:
        """Loads the build in ``folder``, which is None for a part that runs on the host."""
