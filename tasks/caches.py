"""State that is updated in place: a step then writes only its new keys and values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ansorlite.ir import dtypes
from ansorlite.ir.expr import TRUE, Apply, Load, apply, const, position
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import Ix, flatten, highest, product
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.tensor import Tensor
from ansorlite.ir.updates import Update, update_in


@dataclass(frozen=True)
class Held:
    """A pair of state in a graph that `hold_in_place` has rewritten."""

    #: The names of the input and the output, and the latter as the file has it.
    input: str
    output: str
    declared: Tensor
    #: Of the buffer that holds it.
    shape: tuple[int, ...]
    #: The tensors that are read from that buffer.
    contents: tuple[Tensor, ...]
    #: What a step writes, and a stage with the flat place of each element of that.
    piece: Tensor | None = None
    places: Tensor | None = None


@dataclass(frozen=True)
class _Step:
    """What one graph does to one pair."""

    #: The output less any casts, and the input with each of its casts.
    result: Tensor
    past: tuple[Tensor, ...]
    #: None if the state stays as it is.
    update: Update | None
    replaces: bool = False


def hold_in_place(
    graphs: Sequence[Graph], state: Mapping[str, str]
) -> list[tuple[Graph, list[Held]]]:
    """Rewrite the variants of a network for those pairs that all of them can update in place.

    `state` has the name of the input that each of some outputs becomes.
    """
    steps: dict[str, list[_Step]] = {}
    for y, x in state.items():
        found = [_step(graph, graph.inputs[x], graph.outputs[y]) for graph in graphs]
        own = [step for step in found if step is not None]
        is_new = all(
            step.result not in (other[0].result for other in steps.values()) for step in own
        )
        if len(own) == len(found) and is_new and not all(step.replaces for step in own):
            steps[y] = own
    shapes = {
        y: _capacity([x for step in own for x in (step.result, *step.past)])
        for y, own in steps.items()
    }
    return [
        _rewrite(graph, {(state[y], y, shapes[y]): own[n] for y, own in steps.items()})
        for n, graph in enumerate(graphs)
    ]


def _capacity(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(max(map(highest, each)) for each in zip(*(x.shape for x in tensors), strict=True))


def _copied(stage: Tensor) -> list[Tensor]:
    """The stage, and in turn each tensor of which it is only a copy or a cast between floats."""
    body = stage.body
    if isinstance(body, Apply) and body.op == "cast" and body.dtype in dtypes.FLOATS:
        body = body.operands[0] if body.operands[0].dtype in dtypes.FLOATS else body
    if isinstance(body, Load) and (body.indices, body.tensor.shape) == (stage.indices, stage.shape):
        return [stage, *_copied(body.tensor)]
    return [stage]


def _step(graph: Graph, x: Tensor, y: Tensor) -> _Step | None:
    result = _copied(y)[-1]
    outputs = [output for output in graph.outputs.values() if output is not y]
    if result is x:
        return _Step(x, (x,), None)
    if result.body is None or result in outputs or result.rank != x.rank or not result.rank:
        return None
    if x not in graph.readers:
        piece = replace(result, kept=True)
        return _Step(result, (x,), Update(x, piece, 0, piece.indices[0]), replaces=True)
    if (update := update_in(result)) is None or (past := _copied(update.base))[-1] is not x:
        return None
    is_append = update.position - update.piece.indices[update.dim] == x.shape[update.dim]
    is_private = all(
        graph.readers[source] == [reader] and source not in outputs
        for reader, source in zip([result, *past], past, strict=False)
    )
    if is_private or (is_append and not any(source in outputs for source in past)):
        return _Step(result, tuple(past), update)
    return None


def _rewrite(
    graph: Graph, steps: Mapping[tuple[str, str, tuple[int, ...]], _Step]
) -> tuple[Graph, list[Held]]:
    """Each result becomes a stage that is never computed. It makes readers follow its piece."""
    if not steps:
        return graph, []
    by_result = {step.result: (pair, step) for pair, step in steps.items()}
    copies: dict[Tensor, Tensor] = {}
    origins, outputs, held = dict(graph.origins), dict[str, Tensor](), []

    def redirect(node: Any, visit: Visit) -> Any:
        if isinstance(node, Load) and node.tensor in copies:
            return copies[node.tensor][tuple(map(visit, node.indices))]
        return None

    def like(source: Tensor, stage: Tensor) -> Tensor:
        """`stage` reading the copies so far, as if the node that made `source` had made it."""
        made = replace(stage, body=rewriter(redirect)(stage.body))
        if source in origins:
            origins[made] = origins[source]
        return made

    for tensor in graph.tensors:
        if tensor in by_result:
            (x, y, shape), step = by_result[tensor]
            pair = Held(x, y, graph.outputs[y], shape, step.past)
            outputs[y] = tensor
            if (update := step.update) is not None:
                piece, places = like(tensor, update.piece), like(tensor, _places(update, shape))
                whole = outputs[y] = like(tensor, _marker(tensor, piece, places))
                pair = replace(pair, contents=(whole, *step.past), piece=piece, places=places)
                copies[tensor] = _live_part(whole, update, rewriter(redirect))
            held.append(pair)
        elif any(source in copies for source in tensor.sources):
            copies[tensor] = like(tensor, tensor)
    outputs = {name: outputs.get(name, copies.get(y, y)) for name, y in graph.outputs.items()}
    return replace(graph, outputs=outputs, origins=origins), held


def _places(update: Update, shape: tuple[int, ...]) -> Tensor:
    piece, dim = update.piece, update.dim
    at: list[Ix] = [*piece.indices[:dim], update.position, *piece.indices[dim + 1 :]]
    beyond = update.position // max(shape[dim], 1) * product(shape)
    return Tensor("t", piece.shape, "int64", piece.axes, position(flatten(at, shape) + beyond))


def _marker(result: Tensor, piece: Tensor, places: Tensor) -> Tensor:
    """A stage of the result's shape and range, which reads all that its update needs."""
    here = result.indices
    body = apply("where", Load(places, here) < 0, const(0, piece.dtype), Load(piece, here))
    return replace(result, body=body, kept=True)


def _live_part(whole: Tensor, update: Update, redirect: Visit) -> Tensor:
    """What readers see in the result's place."""
    if update.is_live is TRUE:
        return whole
    body = apply("where", redirect(update.is_live), Load(whole, whole.indices), 0)
    return replace(whole, body=body, kept=False)
