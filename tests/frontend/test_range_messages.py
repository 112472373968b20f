"""Refusals under ranges name the user's dimensions, and advise only what is still to do."""

import pytest

import ansorlite as al
from ansorlite.ir.index import Symbol
from ansorlite.ir.size_text import size_text
from support.graphs import ints, model_of, normal

IMAGE = {"x": [1, 4, "height", "width"]}
RANGES = {"height": (8, 32), "width": (8, 32)}
WEIGHTS = {"w": normal(4, 4, 3, 3), "axis": ints(2).reshape(())}
HALVE = "h = Conv <strides = [2, 2]> (x, w)"
TRANSFORM = (
    "s = SplitToSequence <axis = 2> (h, axis); t = SequenceErase(s); y = SequenceAt(t, axis)"
)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{HALVE}; {TRANSFORM}", "one size for height$"),
        ("s = Shape(x); n = Mod(s, axis); y = ReduceSum(x, n)", "depends on the size of height"),
    ],
)
def test_a_refusal_names_dimensions_and_prints_no_arithmetic(body, message):
    with pytest.raises(al.Error, match=message) as caught:
        al.extract_tasks(model_of(body, IMAGE, weights=WEIGHTS), shapes=RANGES)
    assert "//" not in str(caught.value)
    assert " * " not in str(caught.value)


def test_saving_does_not_ask_for_the_ranges_that_were_given(tmp_path):
    file = model_of(f"{HALVE}; {TRANSFORM}", IMAGE, weights=WEIGHTS)
    with pytest.warns(UserWarning, match="each new size"):
        model = al.compile(file, shapes=RANGES, device="cpu")
    with pytest.raises(al.Error, match=r"its ranges, so give one size for height, width$"):
        model.save(tmp_path / "model.ansor")
    model = al.compile(file, shapes={"height": (8, 32)}, device="cpu")
    with pytest.raises(al.Error, match=r"give a size or a range for width$"):
        model.save(tmp_path / "model.ansor")


def test_simple_sizes_are_shown_as_they_are():
    batch, past = Symbol("batch", 1, 8).index, Symbol("past", 4, 64).index
    sizes = 3, past + 1, batch * past, past // 2, (batch + 1) * (past - 2)
    expected = ["3", "past + 1", "batch * past", "f(past)", "f(batch, past)"]
    assert list(map(size_text, sizes)) == expected
