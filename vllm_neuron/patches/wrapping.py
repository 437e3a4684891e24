"""The two decorators with which patches are written."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Patch = TypeVar("_Patch", bound=Callable[..., None])

# The releases that need each patch, by the patch's module and name, as in "v1._hold_adapters".
NEEDED_BY: dict[str, tuple[str, ...]] = {}


def needed_by(*releases: str) -> Callable[[_Patch], _Patch]:
    """Records which of the tested releases need the decorated patch. It changes no behaviour.

    A test checks the record against each release's source, and fails once no release needs it.
    """

    def record(patch: _Patch) -> _Patch:
        NEEDED_BY[f"{patch.__module__.rpartition('.')[2]}.{patch.__name__}"] = releases
        return patch

    return record


def around(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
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
