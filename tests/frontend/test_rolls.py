"""The two ends of a tensor, exchanged, are a view. That is how shifted windows are exported."""

import pytest

from support.building import program_of
from support.graphs import agrees, ints, model_of, normal

X = {"x": normal(2, 7, 6)}


def exchange(tail, head):
    weights = {"w": normal(6, 5), "axis": ints(1)}
    weights |= dict(zip("abcd", map(ints, (*tail, *head)), strict=True))
    ends = "t = Slice(r, a, b, axis); h = Slice(r, c, d, axis); j = Concat<axis=1>(t, h)"
    return f"r = Softmax(x); {ends}; y = MatMul(j, w)", weights


@pytest.mark.parametrize("shift", [2, 3, 6])
def test_a_roll_has_no_kernel(shift):
    body, weights = exchange((shift, 7), (0, shift))
    agrees(body, X, weights=weights)
    assert not any(
        "Concat" in x.label for x in program_of(model_of(body, X, weights=weights)).calls
    )


@pytest.mark.parametrize("ends", [((3, 7), (0, 2)), ((3, 6), (1, 3)), ((1, 7), (0, 1))])
def test_other_slices_are_joined_as_they_are(ends):
    body, weights = exchange(*ends)
    agrees(body, X, weights=weights)


def test_an_empty_tensor_can_be_rolled():
    cut = "e = Slice(x, one, one); t = Slice(e, last, far); h = Slice(e, zero, last)"
    weights = {"zero": ints(0), "one": ints(1), "last": ints(-1), "far": ints(2**62)}
    agrees(f"{cut}; j = Concat<axis=0>(t, h); y = Concat<axis=0>(j, x)", X, weights=weights)
