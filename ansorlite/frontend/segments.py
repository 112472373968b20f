"""Cutting a network where an operator needs a value that only a run can give.

Such a value is a shape, an axis, a count or a condition. The segment ahead of the cut computes it.
The import then goes on with that answer, as far as the next question or the end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice

from ansorlite.errors import Unsupported
from ansorlite.frontend.folding import Array, is_known
from ansorlite.ir.definition import redirect_loads
from ansorlite.ir.graph import Graph
from ansorlite.ir.recurrence import step_stages
from ansorlite.ir.tensor import Tensor, placeholder, topological

#: The output that the next segment depends on. A segment without it gives the file's outputs.
QUESTION = "\0question"
#: Each answer has its node lowered again, so those of one loop cost quadratic time.
MOST_QUESTIONS = 256


class Pause(Exception):
    """The import has reached a question without an answer. The segment ends with these results."""

    def __init__(self, results: dict[str, Tensor]) -> None:
        self.results = results


class Segmenter:
    def __init__(self, live: Callable[[], list[Tensor]]) -> None:
        """`live` gives the values that the nodes still to come read."""
        self._answers: Sequence[Array] = ()
        self._live, self._is_waiting, self._marked = live, True, (0, 0)
        self._answered: dict[Tensor, Array] = {}
        #: The stages that earlier segments computed and handed on, with their names as inputs.
        self._handed: dict[Tensor, str] = {}

    def mark(self) -> None:
        """A node begins."""
        self._marked = len(self._answered), len(self._handed)

    def resume(self, answers: Sequence[Array]) -> bool:
        """Prepare to lower the last node again, unless these do not continue the answers so far."""
        so_far = zip(self._answers, answers, strict=False)
        if len(answers) < len(self._answers) or not self._is_waiting:
            return False
        if any(old.tobytes() != new.tobytes() for old, new in so_far):
            return False
        self._answers, self._is_waiting = answers, False
        self._answered = dict(islice(self._answered.items(), self._marked[0]))
        self._handed = dict(islice(self._handed.items(), self._marked[1]))
        return True

    def ask(self, tensor: Tensor, keep: Sequence[Tensor]) -> Array:
        if tensor not in self._answered:
            if (number := len(self._answered)) == MOST_QUESTIONS:
                raise Unsupported(f"a run can wait for at most {MOST_QUESTIONS} values from data")
            stages = self._still_needed(tensor, [*self._live(), *keep])
            names = {stage: f"\0{number}.{n}" for n, stage in enumerate(stages)}
            if number == len(self._answers):
                self._is_waiting = True
                raise Pause({QUESTION: tensor} | {name: stage for stage, name in names.items()})
            self._handed |= names
            self._answered[tensor] = self._answers[number]
        return self._answered[tensor]

    def _still_needed(self, question: Tensor, live: Sequence[Tensor]) -> list[Tensor]:
        """What the question's segment computes anyway, and later ones need not compute again."""
        cone = set(topological([question], stop=self._handed.__contains__))
        reached = topological(
            live, stop=lambda t: t in self._handed or (t in cone and not t.is_view)
        )
        stages = (t for t in reached if t in cone and t.body is not None and not t.is_view)
        in_steps = step_stages(topological([question], stop=self._handed.__contains__))
        fresh = (t for t in stages if not (t in self._handed or t in in_steps or is_known(t)))
        return sorted(fresh, key=lambda stage: stage.age)

    def cut(self, graph: Graph) -> Graph:
        """The graph with an input in the place of each stage that was handed on."""
        if not self._handed:
            return graph
        inputs, copies = dict(graph.inputs), dict[Tensor, Tensor]()

        for t in topological(graph.outputs.values(), stop=self._handed.__contains__):
            copies[t] = t
            if name := self._handed.get(t):
                copies[t] = inputs[name] = placeholder(t.shape, t.dtype)
            elif any(copies[source] is not source for source in t.sources):
                body = redirect_loads(t.body, copies)
                copies[t] = Tensor("t", t.shape, t.dtype, t.axes, body, kept=t.kept)
        outputs = {name: copies[y] for name, y in graph.outputs.items()}
        origins = {copy: graph.origins[t] for t, copy in copies.items() if t in graph.origins}
        return Graph(inputs, outputs, origins)
