"""A user's sketch rule, written with the public names alone."""

from dataclasses import dataclass

import ansorlite as al
from ansorlite import rules as r


def triangular_product(n, columns):
    """`tril(a) @ b`"""
    d = al.define
    a, b = d.placeholder((n, n), "float16"), d.placeholder((n, columns), "float16")
    lower = d.compute((n, n), lambda i, k: d.where(k <= i, a[i, k], 0))
    y = d.compute((n, columns), lambda i, j: d.sum_over(n, lambda k: lower[i, k] * b[k, j]))
    return al.tasks.define([a, b], y, name="triangular product")


@dataclass(frozen=True)
class UpToDiagonal(r.Contract):
    """A product whose loop ends at the last block in which its rows are not all zero."""

    last_term: object

    def lower(self, total, lowering):
        inside, zero = lowering.enter(self.tile), r.const(0, "float32")
        left, right = (
            inside.operand(r.masked(inside.guard, inside(side), zero))
            for side in (self.left, self.right)
        )
        m, k, n = map(r.lane_of, (self.rows, self.tile, self.columns))
        last = r.substitute(lowering.index(self.last_term), {m: m.extent - 1})
        dtype = lowering.nest.definition.operand_type(total.dtype)
        (block,) = r.looped(
            [r.Carried("acc", r.step_of(self.tile), r.lanes_of(m, n), zero)],
            lambda acc: [r.dot(left, right, acc, (m, k, n), dtype)],
            stop=last // k.extent + 1,
        )
        return block * lowering(self.scale)


def last_term(product):
    """If the left operand is zero wherever `k > i + c`, that `i + c`."""
    match product.left, product.rows.axes, product.tile.axes:
        case r.Apply("where", (r.NotNegative(index), _, r.Const(0))), (i,), (k,):
            if r.terms(index) == {i: 1, k: -1}:
                return index + k.index
    return None


def skip_zero_blocks(nest, choose):
    """Half of a triangular matrix is zeros, so half of the steps of its product can go."""
    nest = r.built_in(nest, choose, split=False)
    for total, sweep in nest.sweeps.items():
        if isinstance(sweep, r.Contract) and (last := last_term(sweep)) is not None:
            parts = sweep.tile, sweep.rows, sweep.columns, sweep.left, sweep.right, sweep.scale
            nest = nest.sweeping(total, UpToDiagonal(*parts, last))
            # The last rows have the most to do, and so should start first.
            return nest.but(backwards=choose.whether("longest_first", default=True))
    return None
