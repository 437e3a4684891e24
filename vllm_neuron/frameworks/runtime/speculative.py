"""One Device that combines a target, its draft model and, if there is one, their fused graph."""

from __future__ import annotations

from dataclasses import replace

from vllm_neuron.device.interface import Device, GraphCounts, Mode, Outputs, Pending, Result, Row
from vllm_neuron.device.spec import GraphSpec, Part
from vllm_neuron.device.wrapper import DeviceWrapper

_PARTS = {Mode.DRAFT_AND_VERIFY: Part.FUSED, Mode.PLAIN: Part.TARGET, Mode.SAMPLE: Part.TARGET}


def why_not_fused(spec: GraphSpec, is_quantized: bool) -> str | None:
    """Says why the draft model cannot be fused with its target, or returns None if it can.

    These limits hold for the fused graphs of both NxDI and TNX.
    """
    if spec.sampling == "host":
        return "a fused graph samples on the device"
    if spec.lora:
        return "a fused graph applies no LoRA adapters"
    if is_quantized:
        return "the draft is not quantized, and the target is"
    if spec.model.config["model_type"] != spec.draft.config["model_type"]:
        return "the two have different architectures"
    return None


class SpeculativeDevice(DeviceWrapper):
    """Sends each Row to the part that its Mode names.

    The fused graph serves the requests that it can sample. For other requests, the draft model
    proposes tokens and the target verifies them in separate calls.
    """

    def __init__(self, spec: GraphSpec, parts: dict[Part, Device]) -> None:
        self._spec, self._parts = spec, parts
        super().__init__(parts[Part.TARGET])
        self._draft = parts[Part.DRAFT]
        self.graph_counts = GraphCounts()
        self.capabilities = replace(
            self.device.capabilities.without_feedback(),
            cache_bytes=sum(each.capabilities.cache_bytes for each in parts.values()),
            has_draft_model=True,
            clears_blocks=self.device.capabilities.clears_blocks and Part.FUSED not in parts,
            has_fused_speculation=Part.FUSED in parts,
            fuses_exact_sampler=any(p.capabilities.fuses_exact_sampler for p in parts.values()),
        )

    def submit(self, rows: list[Row]) -> Pending:
        results = self._guess([row for row in rows if row.mode is Mode.PROPOSE_DRAFTS])
        # One part runs at a time, since they share the cores.
        for mode, name in _PARTS.items():
            if part_rows := [row for row in rows if row.mode is mode]:
                taken = self._parts[name].submit(part_rows)()
                results.update(zip((row.slot for row in part_rows), taken, strict=True))
        for name, part in self._parts.items():
            prefix = "" if name is Part.TARGET else f"{name.value}-"
            counts = part.graph_counts.take()
            self.graph_counts.add({prefix + graph: each for graph, each in counts.items()})
        return lambda: [results[row.slot] for row in rows]

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        """Only the target has a paged cache."""
        for part in self._parts.values():
            part.clear_cache(blocks if part is self.device else None)

    def close(self) -> None:
        for part in self._parts.values():
            part.close()

    def _guess(self, rows: list[Row]) -> dict[int, Result]:
        """Returns, for each slot, the tokens that the draft model proposes greedily.

        Afterwards the draft model's cache holds all of these tokens except the last.
        """
        guesses = {row.slot: Result() for row in rows}
        # If the target accepted every draft, the draft model has not seen the last one yet. It
        # catches up on that token first, so that all Rows can then decode together.
        behind = [row for row in rows if row.start and len(row.tokens) == 2]
        if behind:
            catching_up = [Row(r.slot, r.start, r.tokens[:1], Outputs.NOTHING) for r in behind]
            self._draft.submit(catching_up)()
        rows = [
            Row(row.slot, row.start + (row in behind), row.tokens[row in behind :], Outputs.TOKEN)
            for row in rows
        ]
        for _ in range(self._spec.lookahead):
            if not (rows := [row for row in rows if row.end < self._spec.max_len]):
                break
            pairs = zip(rows, self._draft.submit(rows)(), strict=True)
            results = [(row, result) for row, result in pairs if result.is_finite]
            for row, result in results:
                guesses[row.slot].tokens += result.tokens
            rows = [Row(row.slot, row.end, result.tokens, Outputs.TOKEN) for row, result in results]
        return guesses
