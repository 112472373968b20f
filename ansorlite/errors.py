"""The errors that a user can cause."""

from types import UnionType


class Error(Exception):
    """Something is wrong with what was asked for; the message names the cause."""


class Unsupported(Error):
    """The request is valid, but ansorlite cannot compile it."""


class WrongAnswer(Error):
    """A kernel or a network disagreed with its reference."""


def expect(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Refuse an argument of the wrong type."""
    if not isinstance(value, kind):
        raise Error(f"{name} must be {wanted}, not {type(value).__name__}")
