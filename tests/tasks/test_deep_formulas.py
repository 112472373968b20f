"""However deep a chain of operations is, each kernel's formula stays shallow enough to print."""

import pytest

import ansorlite as al
from support.graphs import by_onnxruntime, ints, model_of, normal, relative_error


@pytest.mark.parametrize(
    ("step", "count"),
    [
        ("HardSigmoid<alpha=0.99, beta=0.005>(IN)", 60),
        (f"Mean(IN{', x0' * 63})", 30),
        ("Pad(IN, p)", 200),
    ],
    ids=["activations", "means", "pads"],
)
def test_a_long_chain_after_a_window(step, count):
    chain = (f"x{n + 1} = {step.replace('IN', f'x{n}')}" for n in range(count))
    body = ";".join(["x0 = Conv<group=2, pads=[3,3,3,3]>(x, w)", *chain])
    inputs = {"x": normal(1, 2, 8, 8)}
    weights = {"w": normal(2, 1, 7, 7) * 9, "p": ints(0, 0, 0, 1, 0, 0, 0, 0)}
    file = model_of(body, inputs, f"x{count}", weights)
    (wanted,) = by_onnxruntime(file, inputs).values()
    assert al.compile(file, device="cpu", target="h100").sources
    assert relative_error(al.compile(file, device="cpu")(inputs["x"]), wanted) < 1e-4
