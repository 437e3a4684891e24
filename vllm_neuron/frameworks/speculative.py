"""One Device over a target, its draft model and, if there is one, the graph that fuses them."""

from __future__ import annotations

from dataclasses import replace

from vllm_neuron.device.interface import Device, GraphCounts, Mode, Outputs, Pending, Result, Row
from vllm_neuron.device.spec import Part, Spec

NOTHING_TO_FUSE = "that needs a draft model on NxDI or transformers-neuronx"


def why_not_fused(spec: Spec, is_quantized: bool) -> str | None:
    """The fused graphs of both of AWS's libraries have these limits."""
    if not (spec.speculation and spec.speculation.draft):
        return NOTHING_TO_FUSE
    if spec.sampling == "host":
        return "a fused graph samples on the device"
    if spec.lora:
        return "a fused graph applies no LoRA adapters"
    if is_quantized:
        return "the draft is not quantized, and the target is"
    if spec.model.config["model_type"] != spec.draft.config["model_type"]:
        return "the two have different architectures"
    return None


class SpeculativeDevice:
    """Fused graphs are greedy and return no logits, so other requests draft and verify."""

    def __init__(self, spec: Spec, parts: dict[Part, Device]) -> None:
        self._spec, self._parts = spec, parts
        self._target, self._draft = parts[Part.TARGET], parts[Part.DRAFT]
        self.graph_counts = GraphCounts()
        self.capabilities = replace(
            self._target.capabilities,
            cache_bytes=sum(each.capabilities.cache_bytes for each in parts.values()),
            feeds_back_tokens=False,
            has_draft_model=True,
            has_fused_speculation=Part.FUSED in parts,
        )

    def submit(self, rows: list[Row]) -> Pending:
        results = self._guess([row for row in rows if row.mode is Mode.PROPOSE_DRAFTS])
        # One part runs at a time, since they share the cores.
        for name, mode in (Part.FUSED, Mode.DRAFT_AND_VERIFY), (Part.TARGET, Mode.PLAIN):
            if own := [row for row in rows if row.mode is mode]:
                taken = self._parts[name].submit(own)()
                results.update(zip((row.slot for row in own), taken, strict=True))
        for name, part in self._parts.items():
            prefix = "" if name is Part.TARGET else f"{name.value}-"
            counts = part.graph_counts.take()
            self.graph_counts.add({prefix + graph: each for graph, each in counts.items()})
        return lambda: [results[row.slot] for row in rows]

    def set_adapter(self, index: int, path: str | None) -> None:
        self._target.set_adapter(index, path)

    def clear_cache(self) -> None:
        for part in self._parts.values():
            part.clear_cache()

    def close(self) -> None:
        for part in self._parts.values():
            part.close()

    def _guess(self, rows: list[Row]) -> dict[int, Result]:
        """The draft's greedy tokens. It holds them all afterwards, but the last."""
        guesses = {row.slot: Result() for row in rows}
        # After a run that was accepted whole, the draft is one token behind.
        behind = [row for row in rows if row.start and len(row.tokens) == 2]
        if behind:
            self._draft.submit(
                [Row(r.slot, r.start, r.tokens[:1], Outputs.NOTHING) for r in behind]
            )()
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
