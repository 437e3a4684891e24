"""What the rest of the package may ask of a framework."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.holdings import Holding
from vllm_neuron.model.checkpoint import Checkpoint


class QuantizedCheckpoint(NamedTuple):
    """A library that reads 8-bit weights from a checkpoint of their own, which we cache for it."""

    override: str  # The key of override_neuron_config that holds that checkpoint's path.
    key_fields: dict[str, Any]  # What shapes it, beside the float weights.


@dataclass(frozen=True)
class Description:
    """What a framework would make of one Spec."""

    returns_logits: bool = True
    takes_adapters: bool = True
    why_no_paging: str | None = None
    why_not_fused: str | None = None  # Why its draft model cannot be fused with the target.
    fewest_slots: int = 1  # The smallest batch that AWS supports for this model.
    fallbacks: Collection[str] = ()  # The steps of the ladder that would change its graphs.
    quantized_checkpoint: QuantizedCheckpoint | None = None

    # The rest is asked of each part, for its build's key.
    key_fields: Mapping[str, Any] = field(default_factory=dict)  # Beside the common ones.
    build_holds_weights: bool = False
    own_code: list[Path] = field(default_factory=list)  # The model's source, if the user brings it.
    # Raise this whenever our own code changes the graphs. Builds of earlier versions still serve,
    # so ``load`` must go on calling them as they were compiled.
    graph_version: int = 1
    wrong_versions: Mapping[int, str] = field(default_factory=dict)  # Each with its fault.


class Framework(Protocol):
    """Only ``build``, ``quantize`` and ``load`` import the library.

    The other methods run in vLLM's process, whose interpreter may not have it. A framework
    inherits from this class for the methods that have a default.
    """

    def why_unsupported(self, spec: Spec) -> str | None:
        """Why it cannot run this model with these settings, or None if it can."""

    def with_own_settings(self, spec: Spec) -> Spec:
        """The Spec with vLLM's flags translated into the library's own override keys."""
        return spec

    def describe(self, spec: Spec) -> Description: ...

    def holding(self, checkpoint: Checkpoint, part: Spec) -> Holding:
        """What each core holds of a model in this part's graphs."""

    def check_weights(self, part: Spec, must_exist: bool, is_eagle: bool) -> None:
        """Raises UnsupportedError if it would misread the part's checkpoint."""

    def foreign_settings(self, folder: Path) -> Mapping[str, Any] | None:
        """If one of AWS's backends built in ``folder`` with this library, the settings it saved."""
        return None

    def adopt(self, spec: Spec, folder: Path, wants_exact: bool) -> Spec:
        """The Spec that serves such a build. ``wants_exact`` if the user chose exact sampling."""
        return spec

    def build(self, part: Spec, folder: Path, work: Path) -> None:
        """Compiles into ``folder``, and leaves a log for each graph below ``work``."""

    def quantize(self, part: Spec, folder: Path) -> None:
        """Writes the Description's ``quantized_checkpoint``. It is called only if there is one."""
        raise UnsupportedError(f"{part.framework} reads no quantized checkpoint.")

    def load(self, part: Spec) -> Device: ...
