"""Prints a command's result, for people or as JSON, and turns errors into one message."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any

import typer
from rich.console import Console
from rich.table import Table


@dataclass
class Report:
    """A command's result. ``data`` is printed with --json, and ``parts`` otherwise."""

    data: dict[str, Any]
    parts: list[Any]  # The same content for people to read, as tables and lines of text.
    ok: bool = True


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    made = Table(box=None, pad_edge=False)
    for name in header:
        made.add_column(name, overflow="fold")
    for row in rows:
        made.add_row(*map(str, row))
    return made


@contextmanager
def reporting(as_json: bool, moves_logs: bool = True) -> Iterator[Callable[[Report], None]]:
    """Yields a function that takes the command's Report, then prints that report and exits.

    The exit status is 0 for a report that is ok, 1 for one that is not, and 2 for an error.
    """
    reports: list[Report] = []
    try:
        with _logs_to_stderr() if moves_logs else nullcontext():
            yield reports.append
    except (OSError, RuntimeError, ValueError) as error:
        if as_json:
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2) from error
    (report,) = reports
    if as_json:
        print(json.dumps({"ok": report.ok, **report.data}, indent=1, default=float))
    else:
        console = Console(markup=False, highlight=False)
        for part in report.parts:
            console.print(part, soft_wrap=isinstance(part, str))
    raise typer.Exit(0 if report.ok else 1)


@contextmanager
def _logs_to_stderr() -> Iterator[None]:
    """Redirects standard output to standard error.

    vLLM and the compiler write to standard output, which must hold only the report.
    """
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
