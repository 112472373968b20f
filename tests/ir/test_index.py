"""The simplifier against Python's own integers."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from ansorlite.ir.expr import Const, less, not_negative
from ansorlite.ir.index import Axis, Div, Mod, Symbol, bounds, evaluate, flatten, unflatten
from ansorlite.ir.node import substitute, walk

AXES = Axis("a", 6), Axis("b", 4), Axis("c", 9)
FORMULAS = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9).map("({})".format),
    lambda parts: st.one_of(
        st.builds("({} {} {})".format, parts, st.sampled_from("+-*"), parts),
        st.builds(
            "({} {} {})".format, parts, st.sampled_from(["//", "%", "*"]), st.integers(1, 12)
        ),
        st.builds("({0} // {1} * {1} + {0} % {1})".format, parts, st.integers(2, 6)),
    ),
    max_leaves=6,
)


@settings(max_examples=400)
@given(FORMULAS)
def test_a_simplified_index_has_the_formulas_value_within_its_bounds(formula):
    index = eval(formula, {axis.name: axis.index for axis in AXES})
    low, high = bounds(index)
    assert all(bounds(n.operand)[0] >= 0 for n in walk(index) if isinstance(n, Div | Mod))
    condition = not_negative(index)
    for values in list(itertools.product(range(6), range(4), range(9)))[::7]:
        expected = eval(formula, dict(zip("abc", values, strict=True)))
        at = dict(zip(AXES, values, strict=True))
        assert substitute(index, at) == expected
        assert low <= expected <= high
        assert substitute(condition, at).value == (expected >= 0)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_the_digits_of_a_position_add_up_to_it_again(shape):
    position = Axis("p", flatten([size - 1 for size in shape], shape) + 1).index
    assert flatten(unflatten(position, shape), shape) == position


def test_a_lane_within_a_block_leaves_the_division_to_scalars():
    step, lane = Axis("step", 18).index, Axis("lane", 32).index
    assert (step * 32 + lane) // 64 == step // 2
    assert (step * 32 + lane) % 64 == step % 2 * 32 + lane


def test_symbolic_extents_divide_out():
    batch, length = Symbol("batch", 1, 8).index, Symbol("length", 1, 512).index
    assert batch * length * 6 // (batch * 2) == length * 3
    assert evaluate((batch * length + 3) // length, {"batch": 5, "length": 2}) == 6
    assert less(length, 513) == Const(True, "bool")


@given(st.permutations(range(4)), st.sampled_from([1, 3, 12]))
def test_a_view_with_symbolic_extents_gives_its_own_indices_back(order, heads):
    batch, length = Symbol("batch", 1, 8).index, Symbol("length", 1, 512).index
    shape = [(batch, heads, length, 64)[dim] for dim in order]
    indices = tuple(Axis(name, extent).index for name, extent in zip("abcd", shape, strict=True))
    assert unflatten(flatten(indices, shape), shape) == indices


@given(st.integers(0, 5), st.integers(0, 5), st.integers(2, 6), st.integers(-4, 4))
def test_division_by_a_multiple_of_a_symbol_has_pythons_values(outer, inner, scale, offset):
    n = Symbol("n", 1, 5)
    a, b = Axis("a", 7), Axis("b", n.index)
    position = a.index * n.index * outer + b.index * inner + offset
    for size, x, y in itertools.product((1, 2, 5), (0, 3, 6), (0, 1, 4)):
        for got, wanted in zip(
            (position // (n.index * scale), position % (n.index * scale)),
            divmod(x * size * outer + y % size * inner + offset, size * scale),
            strict=True,
        ):
            assert evaluate(substitute(got, {a: x, b: y % size}), {"n": size}) == wanted
