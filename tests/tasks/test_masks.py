"""Padding masks that long attention reads as a stored bias."""

import numpy as np
import pytest

import ansorlite as al
from ansorlite.tasks import masks
from support.building import program_of
from support.graphs import by_onnxruntime, model_of, normal, relative_error

SPELLINGS = {
    "chosen": "b = Cast<to=9>(mask); bias = Where(b, zero, low)",
    "scaled": "f = Cast<to=1>(mask); g = Sub(one, f); bias = Mul(g, lowest)",
}
WEIGHTS = {"zero": 0, "one": 1, "low": -np.inf, "lowest": np.finfo(np.float32).min}
WEIGHTS = {name: np.float32(value) for name, value in WEIGHTS.items()}


def two_layers(spelling, queries, keys):
    layers = (
        f"s{n} = MatMul({q}, k); t{n} = Add(s{n}, bias);p{n} = Softmax(t{n}); {y} = MatMul(p{n}, v)"
        for n, (q, y) in enumerate([("q", "h"), ("h", "y")])
    )
    inputs = {"q": normal(2, 2, queries, 16), "k": normal(2, 2, 16, keys) / 4}
    inputs["v"] = normal(2, 2, keys, 16, seed=1)
    inputs["mask"] = (np.arange(keys) < np.array([keys, 9]).reshape(2, 1, 1, 1)).astype(np.int64)
    return model_of(";".join([SPELLINGS[spelling], *layers]), inputs, weights=WEIGHTS), inputs


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_layers_share_one_stored_bias(spelling, device, monkeypatch):
    monkeypatch.setattr(masks, "_MANY_SCORES", 1)
    file, inputs = two_layers(spelling, 20, 260)
    first, *layers = program_of(file, precision="fp16").calls
    assert [call.inputs[-1] for call in layers] == [*first.outputs] * 2
    got = al.compile(file, precision="fp16", device=device).run(inputs)["y"]
    assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 3e-3


@pytest.mark.parametrize(("queries", "keys", "calls"), [(64, 512, 2), (4096, 512, 3)])
def test_only_long_attention_pays_for_the_launch(queries, keys, calls):
    assert len(program_of(two_layers("chosen", queries, keys)[0]).calls) == calls
