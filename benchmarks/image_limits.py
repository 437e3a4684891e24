"""Measures the time and the memory that it takes to refuse a chat whose images cannot fit.

The model is SmolVLM-256M with random weights, in CPU mode. Its processor makes 17 tiles of even the
smallest picture.
"""

from __future__ import annotations

import base64
import io
import time
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import harness

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# How many images, and the side of each in pixels.
CASES = (100, 4), (1, 13_000)


def chat(count: int, side: int) -> list[dict[str, Any]]:
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}] * count
    return [{"role": "user", "content": parts}]


def refusals() -> list[list[Any]]:
    from vllm_neuron.compat.failures import BadRequest

    rows = []
    # At this length the number of images is allowed, so their sizes have to be read.
    with harness.opened(MODEL, max_model_len=8192, max_num_seqs=1, load_format="dummy") as llm:
        llm.chat([{"role": "user", "content": "Hi"}], one_token(), use_tqdm=False)
        for count, side in CASES:
            messages = chat(count, side)
            Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
            before, started = harness.peak_bytes(), time.perf_counter()
            try:
                llm.chat(messages, use_tqdm=False)
            except BadRequest:
                seconds, grown = time.perf_counter() - started, harness.peak_bytes() - before
                rows.append([f"{count} of {side} by {side}", seconds * 1e3, grown / 2**20])
            else:
                raise RuntimeError("The chat was not refused.")
    return rows


def one_token() -> Any:
    from vllm import SamplingParams

    return SamplingParams(max_tokens=1)


def main() -> None:
    variables = {"VLLM_NEURON_CPU_MODE": "1", "VLLM_NEURON_START_CHECK": "0"} | harness.IN_PROCESS
    rows = harness.apart(variables, refusals)
    harness.print_table(["Images", "Refused after (ms)", "Peak memory grew by (MiB)"], rows)


if __name__ == "__main__":
    main()
