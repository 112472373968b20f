"""If. The branch that is taken is inlined, or else both are, and each result is selected."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ansorlite.errors import Error
from ansorlite.frontend.assumptions import ASSUMED, Assumptions, Reimport
from ansorlite.frontend.demands import with_shape
from ansorlite.frontend.folding import Undecided, is_known, is_true
from ansorlite.frontend.late_values import has_same_shape, planning, size_from
from ansorlite.frontend.operators.shapes import scalar
from ansorlite.frontend.registry import Body, TensorList, lowers
from ansorlite.frontend.sizes import is_equal, is_nonzero, known_sign, sizes_in
from ansorlite.ir.checks import BoundsCheck, bounds_check
from ansorlite.ir.define import where
from ansorlite.ir.expr import Load
from ansorlite.ir.index import symbols_in, with_symbols
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.tensor import Tensor, compute, topological


def _differs_between_steps(condition: Tensor) -> bool:
    if (assumed := ASSUMED.get()) is None or not assumed.is_in_loop or is_known(condition):
        return False
    found = sizes_in(condition, with_flags=True)
    return found is None or not set(symbols_in(*found)) <= assumed.case.origins.keys()


def _checked_if(taken: Tensor, branch: Body) -> list[Tensor]:
    """A branch's results, whose indices fail the run only if it is taken."""
    results, copies = branch(), dict[Tensor, Tensor]()

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Load(tensor, indices) if tensor in copies:
                return Load(copies[tensor], tuple(map(visit, indices)))
            case BoundsCheck(condition, domain):
                return bounds_check(visit(condition) | ~taken[()], domain) & visit(condition)
        return None

    for stage in topological(results, stop=lambda x: x.age < taken.age):
        if stage.age > taken.age and (body := rewriter(rule)(stage.body)) is not stage.body:
            copies[stage] = replace(stage, body=body)
    return [copies.get(y, y) for y in results]


def _both_branches(condition: Tensor, *branches: Body) -> list[Tensor]:
    """Both are computed, and each result is chosen from the two."""
    taken = compute([], lambda: scalar(condition))
    first, second = _checked_if(taken, branches[0]), _checked_if(~taken, branches[1])
    pairs = list(zip(first, second, strict=True))
    for a, b in pairs:
        if isinstance(a, TensorList) or a.dtype != b.dtype or not has_same_shape(a, b):
            raise Undecided("the branches of an If inside a loop must give tensors of one shape")
    return [a if a is b else where(taken, a, with_shape(b, a.shape)) for a, b in pairs]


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
