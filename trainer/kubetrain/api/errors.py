"""Errors whose message says it all."""

import difflib
from collections.abc import Iterable

FieldPath = tuple[str | int, ...]


class MisconfigurationException(Exception):
    """A setting is wrong, or cannot work with another. Trying again cannot mend it."""


class NonFiniteError(ArithmeticError):
    """Too many iterations in a row were skipped, as their loss or gradients were not finite."""


class DeviceFailed(RuntimeError):
    """A device that the pod was given is not there."""


class Corruption(RuntimeError):
    """An audit has found gradients that are wrong. Unless it `is_located`, they may be another rank's."""

    def __init__(self, message: str, is_located: bool = False) -> None:
        super().__init__(message)
        self.is_located = is_located


class CorruptPeer(RuntimeError):
    """An audit has found that another rank's gradients are wrong."""


class Outvoted(RuntimeError):
    """Pods of the same job have the output, on the other side of a partition."""


class BadSample(Exception):
    """It names a sample, as the cause of what loading that has raised."""


class FieldError(MisconfigurationException):
    """One field is wrong. Its path lets the command line point at the line."""

    def __init__(self, path: FieldPath, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        where = path_text(self.path)
        return f"{where}: {self.problem}" if where else self.problem


def path_text(path: FieldPath) -> str:
    """Such as `extensions[0].trigger`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the closest known word; empty if none is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[close[0]]}"?' if close else ""


def cause_of(error: OSError) -> str:
    """Without the file's name, which differs from try to try and would make each a new warning."""
    return f"[Errno {error.errno}] {error.strerror}" if error.errno and error.strerror else str(error)
