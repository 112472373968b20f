"""Files that are damaged, ill-formed or out to exhaust the machine get one clear message."""

import contextlib
import copy
from random import Random

import numpy as np
import onnx
import pytest
from onnx import helper

import ansorlite as al
from benchmarks import conformance
from support.graphs import by_onnxruntime, ints, model_of, normal

X = {"x": normal(2, 300)}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def product():
    return model_of("y = MatMul(x, w)", X, weights={"w": normal(300, 4)})


def test_a_file_cut_short_at_any_byte_is_refused():
    whole = model_of("a = Add(x, w); y = Relu(a)", X, weights={"w": normal(1)})
    del whole.opset_import[1:]
    content = whole.SerializeToString()
    for length in range(len(content)):
        with pytest.raises(al.Error, match="cut short"):
            al.extract_tasks(content[:length])


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "net.onnx"
    onnx.save(product(), path, save_as_external_data=True, location="net.data")
    return path, path.with_suffix(".data")


def test_external_data_that_is_missing_short_or_a_pointer(external):
    path, data = external
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(al.Error, match=r"net\.data is cut short: it has 4,799 bytes of 4,800"):
        al.extract_tasks(path)
    for file in data, path:
        content = file.read_bytes()
        file.write_bytes(POINTER)
        with pytest.raises(al.Error, match=f"{file.name} is a Git LFS pointer"):
            al.extract_tasks(path)
        file.write_bytes(content)
    data.unlink()
    with pytest.raises(al.Error, match=r"'w' is in the file .*net\.data, which is missing"):
        al.extract_tasks(path)


@pytest.mark.parametrize("way", ["up", "absolute", "link"])
def test_external_data_cannot_leave_the_models_folder(external, way):
    path, data = external
    outside, model = data.rename(path.parent.parent / "other"), onnx.load(path, None, False)
    data.symlink_to(outside)
    location = {"up": "../other", "absolute": str(outside), "link": data.name}[way]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(al.Error, match="outside the model's folder"):
        al.extract_tasks(path)


def test_a_model_and_its_data_may_both_be_links_into_one_store(external, tmp_path):
    (tmp_path / "store").mkdir()
    for number, file in enumerate(external):
        file.symlink_to(file.rename(tmp_path / "store" / str(number)))
    got = al.compile(external[0], device="cpu").run(X)["y"]
    np.testing.assert_allclose(got, by_onnxruntime(product(), X)["y"], atol=1e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y); y = Relu(a)", "has a cycle"),
        ("y = Relu(x); y = Neg(x)", "defines 'y' twice"),
        ("y = Add(x, nothing)", "'nothing'.* is read before any node computes it"),
        ("y = Add(x, one)", "Add node 'y': .* one type, not float32 and int64"),
        ("y = Relu(x, x)", "does not take 2 inputs"),
        ("y = Expand(x, vast)", "a tensor can have 1,099,511,627,776 elements"),
        ("y = ConstantOfShape(ones)", "can have 24 dimensions, not 25"),
        ("s = Expand(one, large); y = Reshape(x, s)", "over the limit of 268,435,456"),
    ],
)
def test_ill_formed_graphs(body, message):
    weights = {"one": ints(1), "vast": ints(2**40, 1, 1), "ones": ints(*[1] * 25)}
    with pytest.raises(al.Error, match=message):
        al.extract_tasks(model_of(body, X, weights=weights | {"large": ints(2**35)}))


@pytest.mark.parametrize(
    ("levels", "calls", "message"), [(30, 2, "500,000 nodes"), (40, 1, "32 deep")]
)
def test_functions_that_expand_without_end_are_counted_not_expanded(levels, calls, message):
    model = model_of("y = custom.F0(x)", X)
    for level in range(levels):
        callee = (f"F{level + 1}", "custom") if level + 1 < levels else ("Relu", "")
        names = ["x", *["t"] * (calls - 1), "y"]
        nodes = [
            helper.make_node(callee[0], [names[n]], [names[n + 1]], domain=callee[1])
            for n in range(calls)
        ]
        model.functions.append(
            helper.make_function("custom", f"F{level}", ["x"], ["y"], nodes, model.opset_import)
        )
    with pytest.raises(al.Error, match=message):
        al.extract_tasks(model)


def test_nested_loops_are_refused_after_the_first_outer_step():
    step = "i (int64 j, bool d, float e) => (bool d, float f) {f = Softmax(e)}"
    inner = f'b = Loop(few, "", a) <body = {step}>'
    outer = f"o (int64 n, bool c, float a) => (bool c, float b) {{{inner}}}"
    body = f'y = Loop(many, "", x) <body = {outer}>'
    with pytest.raises(al.Error, match="500,000 nodes"):
        al.extract_tasks(model_of(body, X, weights={"few": np.int64(200), "many": np.int64(4000)}))


def mutate(model, random):
    graph, numbers = model.graph, [0, 1, -1, 2, -3, 7, 2**31, -(2**63), 2**63 - 1]
    node, x = random.choice(graph.node), random.choice([*graph.input, *graph.output])
    attribute = random.choice(node.attribute or [onnx.AttributeProto()])
    dims = x.type.tensor_type.shape.dim
    match random.randrange(9):
        case 0 if dims:
            random.choice(dims).dim_value = random.choice(numbers)
        case 1:
            dims.pop() if dims and random.random() < 0.5 else dims.add(dim_value=2)
        case 2:
            x.type.tensor_type.elem_type = random.randrange(20)
        case 3 if node.input:
            node.input[random.randrange(len(node.input))] = random.choice(["", x.name])
        case 4 if attribute.ints:
            attribute.ints[random.randrange(len(attribute.ints))] = random.choice(numbers)
        case 5:
            value = random.choice([*numbers, 0.5, float("nan"), "text", [1, 2], [0.5]])
            attribute.CopyFrom(helper.make_attribute(attribute.name, value))
        case 6:
            side = random.choice([node.input, node.output, node.attribute])
            del side[-1:]
        case 7 if graph.initializer:
            w = random.choice(graph.initializer)
            values = onnx.numpy_helper.to_array(w).copy()
            values.flat[random.randrange(values.size or 1) :] = random.choice(numbers)
            w.CopyFrom(onnx.numpy_helper.from_array(values, w.name))
        case 8:
            model.opset_import[0].version = random.randrange(32)


def mutant(seed):
    random, cases = Random(seed), conformance.all_cases()
    while conformance.exclusion(case := cases[random.choice(sorted(cases))]):
        pass
    model = copy.deepcopy(case.model)
    for x, value in zip(model.graph.input, case.data_sets[0][0], strict=True):
        if isinstance(value, np.ndarray) and value.dtype == np.int64:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, x.name))
    for _ in range(random.randint(1, 3)):
        mutate(model, random)
    return model


def test_mutated_graphs_compile_or_are_refused():
    compiled = 0
    for seed in range(400):
        with contextlib.suppress(al.Error):
            al.compile(mutant(seed), device="cpu")
            compiled += 1
    assert 40 < compiled < 360


def test_nodes_out_of_order_are_read_as_onnxruntime_reads_them():
    body = """y = If(c) <then_branch = a () => (t) { t = Neg(u) u = Exp(r) },
        else_branch = b () => (e) { e = Abs(r) }>; c = Greater(s, zero)
        s = ReduceSum<keepdims=0>(x); r = Relu(x)"""
    file = model_of(body, {"x": [2]}, weights={"zero": np.float32(0)})
    before, model = file.SerializeToString(), al.compile(file, device="cpu")
    assert file.SerializeToString() == before
    np.testing.assert_allclose(model(np.float32([2, -1])), -np.exp([2, 0]), 1e-6)
    np.testing.assert_allclose(model(np.float32([1, -3])), [1, 0])
