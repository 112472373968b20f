"""If. The branch that is taken is inlined, or else both are, and each result is selected."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ansorlite.errors import Error
from ansorlite.frontend.assumptions import ASSUMED, Assumptions, Reimport
from ansorlite.frontend.demands import with_shape
from ansorlite.frontend.folding import Undecided, is_known, is_true
from ansorlite.frontend.growing import resized
from ansorlite.frontend.late_values import has_same_shape, planning, size_from
from ansorlite.frontend.operators.sequences import Growing
from ansorlite.frontend.operators.shapes import scalar
from ansorlite.frontend.registry import Body, TensorList, lowers
from ansorlite.frontend.sizes import is_equal, is_nonzero, known_sign, sizes_in
from ansorlite.ir.checks import BoundsCheck, bounds_check
from ansorlite.ir.define import where
from ansorlite.ir.expr import Load, apply, position
from ansorlite.ir.index import Ix, highest, symbols_in, with_symbols
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.tensor import Tensor, compute, topological


def _differs_between_steps(condition: Tensor) -> bool:
    if (assumed := ASSUMED.get()) is None or not assumed.is_in_loop or is_known(condition):
        return False
    found = sizes_in(condition, with_flags=True)
    return found is None or not set(symbols_in(*found)) <= assumed.case.origins.keys()


def _lower_branch(taken: Tensor, branch: Body) -> list[Tensor]:
    """What it demands of a step's own sizes holds only if it is taken."""
    assumed = ASSUMED.get()
    assert assumed is not None
    before, results = assumed.case.facts, branch()
    facts, sizes = assumed.case.facts, set(assumed.step_sizes or ())
    if own := [f for f in facts if f not in before and not sizes.isdisjoint(symbols_in(f))]:
        flag = size_from(taken, 1, "the condition")
        assumed.case = replace(
            assumed.case, facts=tuple(f * flag if f in own else f for f in facts)
        )
    return results


def _checked_if(taken: Tensor, branch: Body) -> list[Tensor]:
    """A branch's results, whose indices fail the run only if it is taken."""
    results, copies = _lower_branch(taken, branch), dict[Tensor, Tensor]()

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Load(tensor, indices) if tensor in copies:
                return Load(copies[tensor], tuple(map(visit, indices)))
            case BoundsCheck(condition, domain):
                return bounds_check(visit(condition) | ~taken[()], domain) & visit(condition)
        return None

    def copy(y: Tensor) -> Tensor:
        if isinstance(y, Growing) and y.age > taken.age:
            return replace(y, items=tuple(map(copy, y.items)), when=copy(y.adds()))
        return copies.get(y, y)

    added = [x for y in results if isinstance(y, Growing) for x in (*y.items, y.adds())]
    for stage in topological([*results, *added], stop=lambda x: x.age < taken.age):
        if stage.age > taken.age and (body := rewriter(rule)(stage.body)) is not stage.body:
            copies[stage] = replace(stage, body=body)
    return list(map(copy, results))


def _either(taken: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """In a loop's step they may differ in shape, or in whether they add to a sequence."""
    if a is b:
        return a
    if isinstance(a, Growing) and isinstance(b, Growing) and max(len(a.items), len(b.items)) == 1:
        item = _either(taken, (a.items or b.items)[0], (b.items or a.items)[0])
        return replace(a, items=(item,), when=where(taken, a.adds(), b.adds()))
    if isinstance(a, TensorList) or (a.dtype, a.rank) != (b.dtype, b.rank):
        raise Undecided("the branches of an If inside a loop must give tensors of one rank")

    def extent(m: Ix, n: Ix) -> Ix:
        value = compute([], lambda: apply("where", taken[()], position(m), position(n)))
        return m if m == n else size_from(value, max(highest(m), highest(n)), "a size")

    if has_same_shape(a, b):
        b = with_shape(b, a.shape)
    elif (assumed := ASSUMED.get()) and assumed.step_sizes is not None:
        shape = list(map(extent, a.shape, b.shape))
        a, b = resized(a, shape), resized(b, shape)
    else:
        raise Undecided("the branches of an If give tensors of different shapes")
    chosen: Tensor = where(taken, a, b)
    return chosen


def _both_branches(condition: Tensor, *branches: Body) -> list[Tensor]:
    """Both are computed, and each result is chosen from the two."""
    taken = compute([], lambda: scalar(condition))
    first, second = _checked_if(taken, branches[0]), _checked_if(~taken, branches[1])
    return [_either(taken, a, b) for a, b in zip(first, second, strict=True)]


def _is_left_to_data(assumed: Assumptions, condition: Tensor) -> bool:
    if is_known(condition) or (found := sizes_in(condition, with_flags=True)) is None:
        return not is_known(condition)
    used = symbols_in(with_symbols(found[0], assumed.case.origins))
    is_open = known_sign(is_nonzero(found[0]) - 1) is None
    return is_open and not set(used).isdisjoint(assumed.case.counts)


def _select(assumed: Assumptions, condition: Tensor, *branches: Body) -> list[Tensor]:
    """Both branches, if it is harmless to run the one that is not taken.

    It is not if it demands something of sizes, or has a size or a loop that data decide. Then the
    import begins again, and splits here.
    """
    case, loops, name = assumed.case, len(assumed.hidden.loops), assumed.node[0]
    with suppress(Error, Reimport):
        results = _both_branches(condition, *branches)
        if assumed.case is case and len(assumed.hidden.loops) == loops:
            return results
    assumed.findings.unselectable.add(name)
    raise Reimport(case)


@lowers("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    if _differs_between_steps(condition):
        return _both_branches(condition, then_branch, else_branch)
    assumed = planning()
    selects = (
        assumed
        and assumed.findings.selects
        and assumed.node[0] not in assumed.findings.unselectable
    )
    if assumed and selects and _is_left_to_data(assumed, condition):
        return _select(assumed, condition, then_branch, else_branch)
    if assumed and not is_known(condition) and sizes_in(condition, with_flags=True) is None:
        is_taken = is_equal(size_from(condition, 1, "the condition", is_named=False), 1)
    else:
        is_taken = is_true(condition)
    return then_branch() if is_taken else else_branch()
