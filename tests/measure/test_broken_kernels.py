"""Kernels that are generated from a slightly wrong definition fail the right one's check."""

import pytest

import ansorlite as al
from ansorlite.ir import dtypes
from ansorlite.ir.expr import position
from ansorlite.measure.bench import Bench
from ansorlite.runtime.build import build
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space

d = al.define
#: 8-bit floats are only stored: nothing is summed in them.
FLOATS = [dtype for dtype in dtypes.FLOATS if dtype not in dtypes.FLOAT8]
PRODUCTS = [(dtype, None) for dtype in (*FLOATS, "int32")]
PRODUCTS += [("float32", precision) for precision in ("tf32", "fp16", "bf16")]


def complaint(device, right, other):
    machine = machine_for(device, None, untuned=True)
    spec = Space(other.definition, machine.target).candidate().spec
    binary = build(spec, machine.target.arch) if machine.has_gpu else None
    return Bench(right.definition, machine.device).check(spec, binary)


def product(dtype, precision, length, terms, nudge=0):
    a, b = d.placeholder((16, length), dtype), d.placeholder((length, 16), dtype)

    def element(i, j):
        total = d.sum_over(terms, lambda k: a[i, k] * b[k, j])
        return d.where(d.equal(position(i * 16 + j), 87), total + nudge, total) if nudge else total

    return al.tasks.define([a, b], d.compute((16, 16), element), precision=precision)


def row(kind, dtype, length, terms):
    x = d.placeholder((2, length), dtype)

    def over(op, term):
        return d.compute((2, 1), lambda i, _: d.reduce_over(op, terms, lambda k: term(x[i, k])))

    if kind == "softmax":
        return al.tasks.define([x], d.exp(x) / over("sum", d.exp))
    if kind == "norm":
        return al.tasks.define([x], x / d.sqrt(over("sum", lambda v: v * v) / length))
    return al.tasks.define([x], over(kind, lambda v: v))


@pytest.mark.parametrize("length", [77, 16385])
@pytest.mark.parametrize(("dtype", "precision"), PRODUCTS)
def test_a_product_without_its_last_term_is_caught(dtype, precision, length, device):
    right = product(dtype, precision, length, length)
    assert complaint(device, right, right) is None
    assert "are wrong" in complaint(device, right, product(dtype, precision, length, length - 1))


@pytest.mark.parametrize(
    ("dtype", "precision", "nudge"),
    [
        ("float64", None, 1e-8),
        ("float32", None, 5e-4),
        ("float16", None, 0.01),
        ("bfloat16", None, 0.05),
        ("float32", "tf32", 0.06),
        ("float32", "fp16", 0.03),
        ("float32", "bf16", 0.25),
        ("int32", None, 1),
    ],
)
def test_one_element_of_a_long_product_that_is_a_little_off_is_caught(
    dtype, precision, nudge, device
):
    """Results of floats are about 1 in size."""
    right, wrong = (product(dtype, precision, 4608, 4608, n) for n in (0, nudge))
    assert complaint(device, right, wrong).startswith("1 of 256 elements of output 0 are wrong")


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, dtype) for kind in ("sum", "max", "min", "softmax", "norm") for dtype in FLOATS]
    + [("sum", "int32"), ("sum", "int64"), ("max", "uint8"), ("min", "int8"), ("max", "uint64")],
)
def test_a_long_row_without_its_last_element_is_caught(kind, dtype, device):
    right = row(kind, dtype, 60001, 60001)
    assert complaint(device, right, right) is None
    assert "are wrong" in complaint(device, right, row(kind, dtype, 60001, 60000))


@pytest.mark.parametrize("dtype", [x for x in dtypes.ALL if x not in dtypes.FLOAT8])
def test_a_map_with_one_wrong_or_unwritten_element_is_caught(dtype, device):
    x = d.placeholder((1001,), dtype)
    right = al.tasks.define([x], d.compute((1001,), lambda i: x[1000 - i]))
    short = al.tasks.define([x], d.compute((1000,), lambda i: x[1000 - i]))
    changed = {"bool": lambda v: ~v}.get(dtype, lambda v: v + (0.06 if "float" in dtype else 1))

    def element(i):
        return d.where(d.equal(position(i), 500), changed(x[1000 - i]), x[1000 - i])

    wrong = al.tasks.define([x], d.compute((1001,), element))
    assert complaint(device, right, right) is None
    assert "1 of 1001 elements of output 0 are wrong; element 500" in complaint(
        device, right, wrong
    )
    assert "1 of 1001 elements of output 0 are wrong; element 1000" in complaint(
        device, right, short
    )
