"""The package's exceptions, and helpers that raise or build the most common ones.

This module imports nothing else from the package, so that every layer can use it.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

_T = TypeVar("_T")


class DeviceLostError(RuntimeError):
    """The device crashed, and its cache, its adapters and the steps in flight are gone.

    A device in a child process restarts at its next call.
    """


class GraphError(RuntimeError):
    """A graph compiled and loaded, but failed when it ran. A simpler build may still work."""


class StartError(RuntimeError):
    """No build works. The message gives the last failure, and why no other build was tried."""


class UnsupportedError(ValueError):
    """A model or a setting cannot be run correctly. The message gives the cause and a remedy.

    It takes one argument for each cause, and its message has a line for each.
    """

    @property
    def causes(self) -> list[str]:
        return [str(each) for each in self.args]

    def __str__(self) -> str:
        return "\n".join(self.causes)


class DoesNotFitError(UnsupportedError):
    """The model and its cache need more memory than there is."""


class AdapterError(ValueError):
    """A LoRA adapter cannot be used. This fails one request or one load, but never the server."""


class MediaError(ValueError):
    """An image cannot be used. This fails its own request, and no other."""


class Refusals:
    """Gathers the refusals of independent checks, so that a user can mend them all at once.

    Leaving its ``with`` block raises them as one error, with any refusal that ended the block.
    """

    def __init__(self) -> None:
        self._errors: list[UnsupportedError] = []

    def add(self, *causes: str) -> None:
        self._errors += map(UnsupportedError, causes)

    def attempt(self, check: Callable[..., _T], *arguments: Any) -> _T | None:
        """Returns the result of ``check``, or None if it refuses."""
        try:
            return check(*arguments)
        except UnsupportedError as error:
            self._errors.append(error)
            return None

    def __enter__(self) -> Refusals:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self._errors or not isinstance(error, (UnsupportedError, type(None))):
            return
        errors = [*self._errors, error] if error else self._errors
        if len(errors) == 1:
            raise errors[0]
        causes = dict.fromkeys(cause for each in errors for cause in each.causes)
        # A caller that catches a narrower kind, such as DoesNotFitError, must still get it.
        kinds = [type(each) for each in errors if type(each) is not UnsupportedError]
        raise (kinds[0] if kinds else UnsupportedError)(*causes) from None


def require_known(keys: Iterable[str], known: Collection[str], where: str) -> None:
    """Refuses any key that is not ``known``. The message calls the keys' source ``where``."""
    with Refusals() as refusals:
        for key in keys:
            if key not in known:
                close = difflib.get_close_matches(key, list(known), n=1)
                remedy = f"Did you mean {close[0]!r}?" if close else "Remove it."
                refusals.add(f"{where} has the key {key!r}, which nothing reads. {remedy}")


def require_fixed(overrides: Mapping[str, Any], fixed: Mapping[str, tuple[Any, str]]) -> None:
    """Refuses an override of a setting that works with only one value.

    ``fixed`` maps each such key to that value, and to the reason why no other value works.
    """
    with Refusals() as refusals:
        for key, (value, reason) in fixed.items():
            if overrides.get(key, value) != value:
                refusals.add(
                    f"override_neuron_config cannot set {key} to {overrides[key]!r}: {reason}."
                )


def differences(built: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """Returns, for each field that differs from the build's, a phrase that gives both values."""
    return {
        name: f"{name} is {built.get(name, 'unset')} in the build "
        f"and {wanted.get(name, 'unset')} here"
        for name in sorted({*built, *wanted})
        if built.get(name, ...) != wanted.get(name, ...)  # A null differs from a missing field.
    }


def build_mismatch(folder: Path, gaps: list[str]) -> UnsupportedError:
    """Returns the error for a build whose settings differ. ``gaps`` describe the differences."""
    return UnsupportedError(
        f"NEURON_COMPILED_ARTIFACTS ({folder}) was built for other settings: {'; '.join(gaps)}. "
        "Pass the build's values, or name an empty folder to compile into."
    )


def unusable_build(folder: Path, cause: str) -> UnsupportedError:
    """Returns the error for a build that another backend made and that we cannot serve from."""
    return UnsupportedError(
        f"NEURON_COMPILED_ARTIFACTS ({folder}) was built by another backend, and {cause}. "
        "Name an empty folder to compile into."
    )


def error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, then the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def first_line(error: BaseException) -> str:
    """Describes an error of a model's own code, briefly enough to stand in a message of ours."""
    detail = str(error).strip().partition("\n")[0][:160].rstrip(".")
    return f"{type(error).__name__}: {detail}"
