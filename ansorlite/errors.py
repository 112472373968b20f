"""The errors that a user can cause."""

from collections.abc import Callable
from functools import cached_property
from types import UnionType
from typing import Any


class Error(Exception):
    """Something is wrong with what was asked for; the message names the cause."""


class Unsupported(Error):
    """The request is valid, but ansorlite cannot compile it."""


class WrongAnswer(Error):
    """A kernel or a network disagreed with its reference."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a tuning run."""

    def __init__(self, finish: Callable[[], Any] = lambda: None, signal: int = 2) -> None:
        super().__init__("tuning was interrupted; `result` has the best so far, if there is any")
        self._finish = finish
        #: The number of the signal.
        self.signal = signal

    @cached_property
    def result(self) -> Any:
        """The best model or kernel so far, built when first asked for; None before any trial."""
        return self._finish()


def expect(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Refuse an argument of the wrong type."""
    if not isinstance(value, kind):
        raise Error(f"{name} must be {wanted}, not {type(value).__name__}")


def quantity(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to go into one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
