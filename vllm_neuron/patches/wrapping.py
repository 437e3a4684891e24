"""The decorators and helpers with which patches are written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

_Patch = TypeVar("_Patch", bound=Callable[..., None])


def needed_by(*releases: str) -> Callable[[_Patch], _Patch]:
    """States which of the tested releases need the decorated patch. It changes no behaviour.

    A test compares this with each release's source, and fails once no release needs the patch.
    """
    return lambda patch: patch


def around(owner: type | ModuleType, name: str) -> Callable[[Callable[..., Any]], None]:
    """Routes ``owner.name`` through the decorated ``wrapper(original, self, ...)``.

    A wrapper should call the original unless that is the very fault, so that vLLM's own checks
    still run.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)

    return install


@contextmanager
def set_to(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def engine_of(server: Any) -> Any:
    """Returns the engine that a uvicorn server serves, or None if the server is not vLLM's."""
    return getattr(getattr(server.config.app, "state", None), "engine_client", None)
