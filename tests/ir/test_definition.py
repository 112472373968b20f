import json
import pickle

import numpy as np
import pytest

import ansorlite as al
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Program
from ansorlite.runtime.archive import Package
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support import zoo
from support.building import model_from, plan_of

d = al.define


def scaled_sum(name, factor):
    x = d.placeholder((4, 6), name=name)
    return al.tasks.define([x], (x * factor).sum(1), name=name)


def test_a_key_depends_on_what_is_computed_and_not_on_names():
    assert scaled_sum("first", 2.0).key == scaled_sum("second", 2.0).key
    assert scaled_sum("first", 2.0).key != scaled_sum("first", 3.0).key
    assert scaled_sum("first", 0.0).key != scaled_sum("first", -0.0).key


@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_definition_survives_strict_json_and_pickling(name):
    definition = zoo.build(name)[0].definition
    text = json.dumps(definition.as_json, allow_nan=False)
    assert str(Definition.from_json(json.loads(text))) == str(definition)
    assert pickle.loads(pickle.dumps(definition)).key == definition.key


def test_a_stored_name_cannot_carry_code_into_a_kernel():
    text = json.dumps(scaled_sum("x", 2.0).definition.as_json).replace('"x"', '"x\\nimport os"')
    with pytest.raises(ValueError, match="is not a name"):
        Definition.from_json(json.loads(text))


def test_flops_count_a_multiplication_and_an_addition_for_each_term():
    assert al.tasks.matmul(8, 16, 32).flops == 2 * 8 * 16 * 32


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: al.tasks.define([], x + 1), "must be either listed as an input"),
        (lambda x: al.tasks.define([x], x), "must be either listed as an input"),
        (lambda x: al.tasks.define([x], x + 1, precision="fp8"), "unknown precision"),
        (lambda x: x + d.placeholder((5,)), "do not broadcast"),
        (lambda x: x[0], "takes 2 indices"),
        (lambda x: x[0, :], "is indexed by integers"),
        (lambda x: max(x[0, 0], 0), "is not known to Python"),
        (lambda x: d.compute([4], lambda i: 1.0 if i < 2 else 0.0), "is not known to Python"),
        (lambda x: d.where(x[0, 0] == 1, 5.0, 0.0), "use equal"),
        (lambda x: d.compute([4], lambda i: x[i, 0] * (i == 2)), "use equal"),
        (lambda x: d.compute([4], lambda i: None), "expected a number"),
        (lambda x: d.compute([4], lambda i: d.sum_over(i + 1, lambda k: 1.0)), "is not a shape"),
        (lambda x: d.reduce_over("mean", 4, lambda k: x[k, 0]), "unknown reduction"),
        (lambda x: x.astype("int32") & 2, "takes conditions"),
        (lambda x: al.tasks.define(x, x + 1), "a list of placeholders"),
        (lambda x: list(x), "cannot be taken for a list"),
        (lambda x: al.tasks.define([x], d.compute([4], lambda i: x[i, -1])), "do not wrap around"),
        (lambda x: x.sum(2), "axis 2 is out of range"),
        (lambda x: d.placeholder((-1,)), "is not a shape"),
        (lambda x: d.placeholder((1,), "complex64"), "not supported"),
        (lambda x: d.placeholder((1,), np.float16), "a name such as 'float16'"),
        (lambda x: d.placeholder(4), "a list of sizes"),
        (lambda x: d.symbol("n", 1.5, 4), "a symbol needs"),
        (lambda x: al.tasks.define([x], x[0, 0]), "are tensors"),
        (lambda x: al.tasks.conv2d(1, 8, 8, 4, 4, 3, stride=(2, 2)), "stride must be one whole"),
        (lambda x: al.tasks.conv2d(1, 8, 8, 4, 4, 3, dilation=0), "dilation must be one whole"),
        (lambda x: al.tasks.conv2d(1, 8, 8, 4, 4, 3, groups=3), "do not fall into 3 groups"),
        (lambda x: al.tasks.attention(1, 2, 8, 0), "depth must be one whole"),
    ],
)
def test_a_bad_definition_is_an_error_that_names_the_cause(make, message):
    with pytest.raises(al.Error, match=message):
        make(d.placeholder((4, 6)))


def test_conditions_count_as_numbers_and_integers_stay_exact():
    x, n = d.placeholder((4,)), d.placeholder((4,), "int64")
    results = [
        (x > 0).sum(),
        (x > 0).mean(),
        n**2 * np.int64(3),
        d.compute([4], lambda i: d.where(i < 2, i * 0.5, x[i])),
        n.astype("int8") < 200,
    ]
    definition, machine = al.tasks.define([x, n], results).definition, machine_for("cpu", None)
    plan = plan_of(
        Program.of(definition), machine.target, [Space(definition, machine.target).candidate()]
    )
    got = model_from(Package(plan, {}), machine)(np.float32([-2, 1, 3, 4]), np.full(4, 2**26 + 1))
    expected = [3, 0.75, [3 * (2**26 + 1) ** 2] * 4, [0, 0.5, 3, 4], [True] * 4]
    assert [each.tolist() for each in got] == expected
