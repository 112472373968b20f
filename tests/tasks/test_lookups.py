"""The many small gathers of a recommender share a launch."""

import numpy as np
import pytest

import ansorlite as al
from support.graphs import by_onnxruntime, integers, ints, launches_of, model_of, normal

TABLES = range(10)


@pytest.mark.parametrize("batch", [3, "batch"])
def test_pooled_features_of_any_width_share_a_launch(batch, device):
    bags = (f"r{n} = Gather(t{n}, x{n}); s{n} = ReduceSum<keepdims=0>(r{n}, one)" for n in TABLES)
    body = f"{'; '.join(bags)}; y = Concat<axis=1>({', '.join(f's{n}' for n in TABLES)})"
    weights = {f"t{n}": normal(9, 2 + n) for n in TABLES} | {"one": ints(1)}
    inputs = {f"x{n}": integers(0, 9, 3, 2 + n) for n in TABLES}
    file = model_of(body, inputs, weights=weights)
    for x in file.graph.input if batch == "batch" else ():
        x.type.tensor_type.shape.dim[0].dim_param = batch
    model = al.compile(file, shapes={"batch": (1, 8)} if batch == "batch" else None, device=device)
    assert len(launches_of(model)) == 2
    np.testing.assert_allclose(
        model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"], 1e-5, 1e-5
    )
    if device == "cpu":
        with pytest.raises(al.Error, match="'r7'"):
            model.run(inputs | {"x7": inputs["x7"] + 9})
