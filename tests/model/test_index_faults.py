"""An index outside its table is an error that names the node, and never an answer."""

import numpy as np
import pytest
import torch

import ansorlite as al
from support.graphs import by_onnxruntime, ints, model_of, normal

TABLE = normal(5, 8)
#: Each node takes the indices `i`, which must lie from -5 to 4.
NODES = {
    "Gather": "y = Gather(table, i)",
    "Gather of integers": "t = Cast<to=7>(table); y = Gather(t, i)",
    "Gather into ArgMax": "g = Gather(table, i); m = MatMul(g, w); y = ArgMax<axis=1>(m)",
    "GatherElements": "c = Unsqueeze(i, one); y = GatherElements(table, c)",
    "GatherND": "c = Unsqueeze(i, one); y = GatherND(table, c)",
    "ScatterND": "c = Unsqueeze(i, one); y = ScatterND(table, c, rows)",
    "ScatterElements": "c = Unsqueeze(i, one); y = ScatterElements(table, c, column)",
}
WEIGHTS = {
    "table": TABLE,
    "w": normal(8, 4),
    "one": ints(1),
    "rows": normal(3, 8),
    "column": normal(3, 1),
}
GOOD = {"i": ints(4, -5, 2)}


def file_of(body, inputs=GOOD, **weights):
    return model_of(body, inputs, weights=WEIGHTS | weights)


@pytest.mark.parametrize("name", NODES)
def test_it_is_raised_at_once_for_arrays_and_the_model_goes_on(name, device):
    file = file_of(NODES[name])
    model = al.compile(file, device=device)
    for bad in 5, -6, 2**40:
        with pytest.raises(al.Error, match=rf"^{name.split()[0]} node '[gy]' was given an index"):
            model(ints(0, bad, 1))
    np.testing.assert_array_equal(model.run(GOOD)["y"], by_onnxruntime(file, GOOD)["y"])


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ('y, m = com.microsoft.EmbedLayerNormalization(i, "", table, table, "", g, g)', np.int32),
        ("y = com.microsoft.RotaryEmbedding(x, i, table, table)", np.int64),
    ],
)
def test_onnxruntimes_own_operators_do_not_count_from_the_end(body, dtype, device):
    good = {"i": np.array([[4, 0]], dtype)}
    file = file_of(body, good, g=normal(8), x=normal(1, 1, 2, 16))
    model = al.compile(file, device=device)
    for bad in -1, 5:
        with pytest.raises(al.Error, match="was given an index outside its table"):
            model(np.array([[0, bad]], dtype))
    np.testing.assert_allclose(model.run(good)["y"], by_onnxruntime(file, good)["y"], 1e-5, 1e-5)


def test_of_several_tables_in_one_kernel_the_right_one_is_named(device, tmp_path):
    body = "words = Gather(table, i); kinds = Gather(rows, j); y = Add(words, kinds)"
    al.compile(file_of(body, GOOD | {"j": GOOD["i"]}), device=device, target="h100").save(
        tmp_path / "m"
    )
    model = al.load(tmp_path / "m", device=device)
    assert len(model.sources) == 1
    for node, i, j in ("words", 5, 2), ("kinds", 4, 3):
        with pytest.raises(al.Error, match=rf"^Gather node '{node}' was"):
            model(ints(0, 0, i), ints(0, 0, j))
    with pytest.raises(al.Error, match="'kinds'"):
        model.kernels[0](
            *(
                TABLE if x.shape == (5, 8) else WEIGHTS["rows"] if x.constant else ints(0, 0, 3)
                for x in model.executable.package.plan.launches[0].definition.inputs
            )
        )


@pytest.mark.parametrize("target", [None, "h100"])
@pytest.mark.parametrize(
    "after",
    ["y = Tanh(g)", "y = Pad(g, pads)", "t = Tanh(g); y = Concat<axis=0>(rows, t, rows)"],
)
def test_padding_and_lanes_past_the_end_report_nothing(after, target, device):
    """There a masked load gives 0, from which this network computes a bad index."""
    x = {"i": ints(104, 100, 102)}
    body = f"k = Sub(i, hundred); g = Gather(table, k); {after}"
    file = file_of(body, x, hundred=ints(100), pads=ints(2, 0, 2, 0))
    got = al.compile(file, device=device, target=target).run(x)["y"]
    np.testing.assert_allclose(got, by_onnxruntime(file, x)["y"], 1e-5)


def test_an_index_that_only_some_sizes_of_a_range_allow(device):
    file = model_of("y = Gather(x, third)", {"x": ("n", 4)}, weights={"third": ints(2)})
    model = al.compile(file, shapes={"n": (1, 8)}, device=device)
    np.testing.assert_array_equal(model(TABLE[:, :4]), TABLE[2:3, :4])
    with pytest.raises(al.Error, match="'n' of 'x' is 2, outside its range of 3 to 8"):
        model(TABLE[:2, :4])


def test_a_cache_that_is_written_past_its_end(device):
    x = {"cache": normal(1, 4, 2), "new": normal(1, 2, 2), "at": ints(2)}
    model = al.compile(model_of("y = TensorScatter(cache, new, at)", x, opset=24), device=device)
    np.testing.assert_array_equal(model.run(x)["y"][:, 2:], x["new"])
    with pytest.raises(al.Error, match="TensorScatter node 'y'"):
        model.run(x | {"at": ints(3)})


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("g = Gather(table, i); y = NonZero(g)", {}),
        ("g = Gather(square, i); y = Det(g)", {"fallback": "onnxruntime"}),
    ],
)
@pytest.mark.filterwarnings("ignore:onnxruntime runs these")
def test_models_of_several_plans_raise_it_too(body, options, device):
    model = al.compile(file_of(body, square=normal(5, 3)), device=device, **options)
    with pytest.raises(al.Error, match="Gather node 'g'"):
        model(ints(0, 5, 1))
    model.run(GOOD)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [ints(0, 0, 0), ("n",)], ids=["fixed", "open"])
def test_tensors_on_the_gpu_raise_it_at_the_next_call(shape):
    file = file_of(NODES["Gather"], {"i": shape})
    file.graph.input[0].type.tensor_type.elem_type = 7
    model, good = al.compile(file), torch.tensor([1, 2, 3], device="cuda")
    other = model.session()
    model(good)
    model(good + 2)
    torch.cuda.synchronize()
    other(good)
    with pytest.raises(al.Error, match="in an earlier call, Gather node 'y'"):
        model(good)
    np.testing.assert_array_equal(model(good).cpu(), TABLE[1:4])
