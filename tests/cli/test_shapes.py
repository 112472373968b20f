import onnx
import pytest

import ansorlite as al
from ansorlite.cli.arguments import read_shapes
from ansorlite.cli.networks import NamedNetwork
from ansorlite.compiler.network import open_network
from support.graphs import model_of


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        *((f"x{text}", {"x": [1, 64]}) for text in (":1x64", "=1X64", "=1,64", " = 1 × 64")),
        *((f"x{text}", {"x": [1, 64]}) for text in ("=[1, 64]", ":[1,64]", "=(1,64)")),
        ("ids:2x8,mask:2x9", {"ids": [2, 8], "mask": [2, 9]}),
        ("batch=1:8, past + 1=4", {"batch": (1, 8), "past + 1": 4}),
        ("0=1,3,1=2,4", {"0": [1, 3], "1": [2, 4]}),
        ("input:0:1x3", {"input:0": [1, 3]}),
        ("'input:0':1x3,'b:1':2", {"input:0": [1, 3], "b:1": 2}),
        ("input:0=1:4x3", {"input:0": [(1, 4), 3]}),
        ("x[0]=5", {"x[0]": 5}),
    ],
)
def test_the_spellings_of_other_tools_are_read(setting, expected):
    assert read_shapes([setting]) == expected


@pytest.fixture
def ranges(tmp_path):
    file = model_of("y = Add(x, v)", {"x": ["n", "m"], "v": ["m"]})
    onnx.save(file, path := str(tmp_path / "m.onnx"))
    return lambda *given: open_network(path, shapes=NamedNetwork(path).read_shapes(given)).ranges


def test_an_input_of_one_dimension_takes_a_range(ranges):
    assert ranges("v=1:64", "n=2") == {"m": (1, 64), "n": (2, 2)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["x=1:64"], "the shape of 'x' needs 2 entries"),
        (["n=1x64"], "gives 'n' a whole shape"),
        (["n=1,024"], "gives 'n' a whole shape"),
        (["n=1", "n=2"], "gives 'n' twice"),
    ],
)
def test_a_range_and_a_shape_are_never_taken_for_each_other(ranges, settings, message):
    with pytest.raises(al.Error, match=message):
        ranges(*settings)
