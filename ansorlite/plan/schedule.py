"""A schedule: a sketch, and the answers to the questions that its rules ask."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ansorlite.plan.library import LIBRARIES

Answer = int | str | bool


@dataclass(frozen=True)
class Schedule:
    sketch: str
    answers: tuple[tuple[str, Answer], ...] = ()

    @staticmethod
    def of(sketch: str, knobs: Mapping[str, Answer]) -> Schedule:
        return Schedule(sketch, tuple(sorted(knobs.items())))

    @property
    def knobs(self) -> dict[str, Answer]:
        return dict(self.answers)

    @property
    def is_library(self) -> bool:
        return self.sketch in LIBRARIES

    def changed(self, **knobs: Answer) -> Schedule:
        return Schedule.of(self.sketch, self.knobs | knobs)

    def to_json(self) -> dict[str, Any]:
        return {"sketch": self.sketch, "knobs": self.knobs}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Schedule:
        sketch, knobs = data["sketch"], dict(data["knobs"])
        if not isinstance(sketch, str) or not all(isinstance(v, int | str) for v in knobs.values()):
            raise ValueError("a schedule has a sketch's name, and knobs that are integers or words")
        return Schedule.of(sketch, knobs)

    def __str__(self) -> str:
        if self.is_library:
            return self.sketch
        return f"{self.sketch}({', '.join(f'{name}={value}' for name, value in self.answers)})"
