"""How many CPU seconds `vllm-neuron plan` takes for each published checkpoint, with its imports.

The imports are timed once, and each plan then runs in a process that is forked from that one. It
needs transformers 5: VLLM=0.35.0.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness

# 0 is a plan, 1 a model that does not fit on one instance or cannot run, and 2 an error.
_HEADER = "Model", "Status", "CPU seconds"


def timed(words: list[str]) -> tuple[int, float]:
    """Returns the command's exit status, and its time without the imports."""
    from vllm_neuron.cli import app

    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        try:
            os._exit(app(["plan", *words], standalone_mode=False))
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(3)
    _, status, usage = os.wait4(child, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `plan`.")
    parser.add_argument("--folder", type=Path, help="Has a folder for each model, to use instead.")
    parser.add_argument("--instance", default="inf2.48xlarge", help="This has the most degrees.")
    args, flags = parser.parse_known_args()
    gc.disable()  # As the command does.
    importlib.import_module("vllm_neuron.cli.plan")
    imports = time.process_time()
    from tests.support.published import CHECKPOINTS

    with tempfile.TemporaryDirectory() as published:
        for name, config in CHECKPOINTS.items():
            (folder := Path(published, name.partition("/")[2])).mkdir()
            (folder / "config.json").write_text(json.dumps(config))
        rows = []
        for file in sorted(Path(args.folder or published).glob("*/config.json")):
            status, seconds = timed([str(file.parent), "--instance", args.instance, *flags])
            rows.append([file.parent.name, status, imports + seconds])
    harness.print_table(_HEADER, rows)
    print(f"Each includes {imports:.1f} seconds of imports.")


if __name__ == "__main__":
    main()
