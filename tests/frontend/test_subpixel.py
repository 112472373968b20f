"""Convolutions of nearest-upsampled images, which are computed on the original pixels."""

import numpy as np
import pytest

import ansorlite as al
from ansorlite.ir.structure import span
from support.building import program_of
from support.graphs import agrees, by_onnxruntime, model_of, normal, relative_error

UP = 'u = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
#: Scales, the window, the other attributes, and the taps that are left.
CASES = {
    "doubled": ((2, 2), (3, 3), "<pads=[1,1,1,1]>", 4),
    "unpadded": ((2, 2), (3, 3), "", 4),
    "padded on one side": ((2, 2), (3, 5), "<pads=[2,1,0,3]>", 6),
    "rows only": ((2, 1), (3, 3), "<pads=[1,1,1,1]>", 6),
    "tripled": ((3, 2), (4, 3), "<pads=[1,1,2,1]>", 4),
    "a signal": ((4,), (9,), "<pads=[4,4]>", 3),
    "uneven phases": ((3, 3), (3, 3), "<pads=[1,1,1,1]>", 9),
    "strided": ((2, 2), (3, 3), "<strides=[2,1]>", 9),
    "an odd result": ((2, 2), (3, 3), "<pads=[1,1,0,0]>", 9),
}


def taps_of(program):
    totals = (t for call in program.calls for x in call.definition.stages for t in x.reductions)
    return [span(total.axes) // 5 for total in totals]


@pytest.mark.parametrize("name", CASES)
def test_each_phase_has_a_smaller_window(name):
    scales, window, attributes, taps = CASES[name]
    inputs = {"x": normal(2, 5, *(4, 3)[: len(scales)])}
    weights = {"s": np.array([1, 1, *scales], np.float32), "w": normal(6, 5, *window)}
    body = f"{UP}(x, , s); y = Conv{attributes}(u, w)"
    agrees(body, inputs, weights=weights)
    assert taps_of(program_of(model_of(body, inputs, weights=weights))) == [taps]


def network():
    weights = {"s": np.array([1, 1, 2, 2], np.float32), "b": normal(5)}
    weights |= {"v": normal(5, 5, 1, 1), "w": normal(5, 5, 3, 3)}
    body = f"c = Conv(x, v); {UP}(c, , s); d = Conv<pads=[1,1,1,1]>(u, w, b); y = Conv(d, v)"
    return model_of(body, {"x": normal(1, 5, 4, 3)}, weights=weights)


def test_the_result_is_stored_channels_last():
    assert program_of(network()).calls[-1].definition.inputs[0].shape == (1, 8, 6, 5)


def test_a_range_of_sizes(device):
    file = network()
    for dim, name in (2, "h"), (3, "w"):
        file.graph.input[0].type.tensor_type.shape.dim[dim].dim_param = name
    model = al.compile(file, shapes={"h": (1, 9), "w": (1, 9)}, precision="fp16", device=device)
    for size in (1, 1), (2, 9):
        inputs = {"x": normal(1, 5, *size)}
        assert relative_error(model(inputs["x"]), by_onnxruntime(file, inputs)["y"]) < 3e-3


@pytest.mark.parametrize("order", ["u, k", "k, u"])
@pytest.mark.parametrize(("size", "launches"), [(1, 3), (3, 4)])
def test_an_upsampled_piece_of_a_concatenation_is_never_stored(order, size, launches):
    inputs = {"x": normal(2, 5, 8, 6)}
    weights = {"s": np.array([1, 1, 2, 2], np.float32), "b": normal(4)}
    weights |= {"v": normal(7, 5, 1, 1), "t": normal(6, 7, 2, 2), "w": normal(4, 13, size, size)}
    body = (
        f"k = Conv(x, v); c = Conv<strides=[2,2]>(k, t); {UP}(c, , s); j = Concat<axis=1>({order});"
        'd = Conv<auto_pad="SAME_UPPER">(j, w, b); y = Relu(d)'
    )
    agrees(body, inputs, weights=weights)
    program = program_of(model_of(body, inputs, weights=weights))
    assert len(program.calls) == launches
    assert not any("Concat" in call.label for call in program.calls)


def test_weights_whose_sums_overflow_are_not_merged():
    inputs = {"x": normal(1, 5, 4, 3, dtype=np.float16)}
    weights = {"s": np.array([1, 1, 2, 2], np.float32), "w": np.full((2, 5, 3, 3), 4e4, "float16")}
    body = f"{UP}(x, , s); c = Conv(u, w); y = Cast<to=1>(c)"
    assert taps_of(program_of(model_of(body, inputs, weights=weights))) == [9]
