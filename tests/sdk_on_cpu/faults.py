"""Kills the device's process at a chosen moment. README.md has the variable."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import Any

_FILE = os.environ.get("SDK_ON_CPU_DIES_AT")


def reached(moment: str) -> None:
    if _FILE and os.path.exists(_FILE):
        wanted, _, how = Path(_FILE).read_text().partition(" ")
        if wanted and wanted in moment:
            if how != "always":
                os.unlink(_FILE)
            os.kill(os.getpid(), signal.SIGKILL)


def _on_open(event: str, arguments: Any) -> None:
    if event == "open" and str(arguments[0]).endswith("adapter_model.safetensors"):
        reached("adapter")


if _FILE:
    sys.addaudithook(_on_open)
