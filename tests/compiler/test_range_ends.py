"""Ranges that begin at an empty or a refused size, and free dimensions without names."""

import numpy as np

import ansorlite as al
from ansorlite.measure.bench import Bench
from ansorlite.runtime.machine import machine_for, open_device
from ansorlite.sketches.space import Space
from support.building import program_of
from support.graphs import by_onnxruntime, ints, model_of, normal


def test_no_kernel_is_checked_at_sizes_that_its_network_refuses():
    weights = {"pads": ints(-1, 2)}
    file = model_of('y = Pad<mode="wrap">(x, pads)', {"x": ["n"]}, weights=weights, opset=19)
    target = machine_for("cpu", "h100").target
    for definition in program_of(file, shapes={"n": (1, 7)}).weights:
        spec = Space(definition, target).candidate().spec
        assert Bench(definition, open_device("cpu")).check(spec, None) is None


def test_attention_over_no_keys_is_zero(device):
    body = "t = Transpose(k); s = MatMul(x, t); p = Softmax(s); y = MatMul(p, k)"
    file, shapes = model_of(body, {"x": [64, 64], "k": ["n", 64]}), {"n": (0, 300)}
    model = al.compile(file, shapes=shapes, precision="fp16", device=device)
    for keys in 0, 5:
        inputs = {"x": normal(64, 64), "k": normal(keys, 64) / 4}
        np.testing.assert_allclose(
            model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"], 0, 5e-3
        )


def test_a_tensor_that_may_be_empty_has_no_descriptor():
    file = model_of("y = MatMul(x, w)", {"x": ["n", 64]}, weights={"w": normal(64, 64)})
    definition = program_of(file, shapes={"n": (0, 300)}, precision="fp16").calls[0].definition
    space = Space(definition, machine_for("cpu", "h100").target)
    spec = space.candidate(space.candidate().schedule.changed(descriptors="all")).spec
    assert Bench(definition, open_device("cpu")).check(spec, None) is None


def test_dimensions_that_are_all_marked_alike_are_not_taken_to_be_equal():
    file = model_of("y = Relu(x)", {"x": [1, 3, 4, 6]})
    for dim in (file.graph.input[0].type.tensor_type.shape.dim[n] for n in (0, 2, 3)):
        dim.dim_param = "?"
    model, x = al.compile(file, shapes={"x": (2, 3, 4, 6)}, device="cpu"), normal(2, 3, 4, 6)
    np.testing.assert_array_equal(model(x), np.maximum(x, 0))
