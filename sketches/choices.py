"""Knobs: a rule asks for a value where it needs one, and the answers are the genome."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from random import Random
from typing import Any, TypeVar

from ansorlite.errors import Error
from ansorlite.plan.schedule import Answer

Value = TypeVar("Value", int, str, bool)


class Choices:
    """Answers with what it was given; failing that at random if it can, or by the default."""

    def __init__(self, given: Mapping[str, Answer], random: Random | None = None) -> None:
        self._given, self._random = given, random
        self.answers: dict[str, Answer] = {}
        self.options: dict[str, tuple[Answer, ...]] = {}

    @property
    def has_answers(self) -> bool:
        """Whether it follows a schedule, and does not make the default one."""
        return bool(self._given)

    def among(self, name: str, options: Iterable[Value], default: Value | None = None) -> Value:
        """One of the options. An answer that is not among them falls to the nearest that is."""
        legal = tuple(options)
        if not legal or not isinstance(legal[0], int | str):
            raise Error(f"the knob {name!r} needs options, and they must be integers or words")
        wish: Any = self._given.get(name)
        if wish is None and self._random is not None:
            wish = self._random.choice(legal)
        if wish is None or type(wish) is not type(legal[0]):
            wish = legal[0] if default is None else default
        if wish in legal:
            answer: Value = wish
        elif type(wish) is int:
            answer = min(legal, key=lambda option: abs(_level(option) - _level(wish)))
        else:
            answer = default if default is not None and default in legal else legal[0]
        if len(legal) > 1:
            self.answers[name], self.options[name] = answer, legal
        return answer

    def whether(self, name: str, default: bool = False) -> bool:
        return self.among(name, (False, True), default)


def _level(number: Any) -> float:
    return math.log(max(number, 0.5))


def round_up(number: int) -> int:
    """The next power of two."""
    return 1 << max(number - 1, 0).bit_length()


def powers_of_two(low: int, high: int) -> list[int]:
    """The powers of two from `low` to `high`; never empty."""
    return [low << shift for shift in range(max((high // low).bit_length(), 1))]
