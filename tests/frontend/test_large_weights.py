"""Large weights are read once, into arrays of their own, and mean what they would in the file."""

import gc
import hashlib
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ansorlite as al
from ansorlite.frontend import files, large_weights
from ansorlite.frontend.nodes import weight
from support.graphs import by_onnxruntime, model_of, normal

X, W = {"x": normal(2, 150)}, {"w": normal(150, 120), "b": normal(120)}


def saved(folder, external, body="p = MatMul(x, w); y = Add(p, b)", weights=W):
    folder.mkdir(exist_ok=True)
    apart = {"save_as_external_data": external, "location": "net.data", "size_threshold": 0}
    onnx.save(model_of(body, X, weights=weights), folder / "net.onnx", **apart)
    return folder / "net.onnx"


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, bool])
def test_they_are_held_apart_once_and_can_be_put_back(external, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 10_007)
    w = (9 * normal(300, 301)).astype(dtype)
    path = saved(tmp_path, external, "y = Identity(w)", {"small": normal(3), "w": w})
    model = (file := files.ModelFile(path)).model
    assert model.ByteSize() < 1000
    first, again = (weight(model.graph.initializer[1]).value for _ in range(2))
    assert first is again is file.weights[0]
    assert first.dtype == dtype and np.array_equal(first, w)
    whole = large_weights.embed_weights(onnx.load_from_string(model.SerializeToString()))
    assert np.array_equal(numpy_helper.to_array(whole.graph.initializer[1]), w)
    del file, first, again
    gc.collect()
    assert large_weights.held_array(model.graph.initializer[1]) is None


def test_the_digest_is_of_the_graph_and_the_weights_wherever_they_lie(tmp_path):
    model, total = onnx.load(saved(tmp_path / "a", False)), hashlib.sha256()
    sources = model.SerializeToString(), tmp_path / "a" / "net.onnx", saved(tmp_path / "b", True)
    for tensor in model.graph.initializer:
        total.update(hashlib.sha256(tensor.raw_data).digest())
        tensor.ClearField("raw_data")
    for part in model.graph, *model.opset_import:
        total.update(hashlib.sha256(part.SerializeToString(deterministic=True)).digest())
    for file in map(files.ModelFile, sources):
        assert file.digest == total.hexdigest()
        assert np.array_equal(weight(file.model.graph.initializer[0]).value, W["w"])


def test_a_model_that_compiles_each_size_outlives_its_files(tmp_path):
    file = model_of("y = MatMul(x, w)", X, weights=W)
    file.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    (folder := tmp_path / "model").mkdir()
    onnx.save(file, folder / "net.onnx", save_as_external_data=True, location="net.data")
    model = al.compile(folder / "net.onnx", device="cpu")
    (folder / "net.data").write_bytes(b"")
    shutil.rmtree(folder)
    gc.collect()
    np.testing.assert_allclose(model(X["x"]), X["x"] @ W["w"], atol=1e-4)


@pytest.mark.filterwarnings("ignore:onnxruntime runs")
def test_both_sides_of_a_partition_get_their_weights(tmp_path):
    body = "p = MatMul(x, w); q = com.microsoft.Inverse(m); y = MatMul(p, q)"
    weights = {"w": normal(150, 130), "m": np.eye(130, dtype=np.float32) + normal(130, 130) / 99}
    path = saved(tmp_path, True, body, weights)
    model = al.compile(path, fallback="onnxruntime", device="cpu")
    assert len({part.engine for part in model.coverage}) == 2
    model.save(tmp_path / "net.ansor")
    (wanted,) = by_onnxruntime(model_of(body, X, weights=weights), X).values()
    got = al.load(tmp_path / "net.ansor", device="cpu")(X["x"])
    np.testing.assert_allclose(got, wanted, atol=1e-3)


def test_data_that_is_too_short_or_is_not_its_shapes_is_refused(tmp_path):
    path = saved(tmp_path, True)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].dims[1] += 1
    onnx.save(model, other := tmp_path / "other.onnx")
    with pytest.raises(al.Error, match="cannot read the weight 'w'"):
        al.extract_tasks(other)
    (tmp_path / "net.data").write_bytes(bytes(70_000))
    with pytest.raises(al.Error, match=r"net\.data is cut short: it has 70,000 bytes of 72,000"):
        al.extract_tasks(path)


def test_packed_elements_stay_in_the_message():
    packed = helper.make_tensor("w", onnx.TensorProto.INT4, [1 << 18], bytes(1 << 17), raw=True)
    assert not large_weights.is_large(packed, 1 << 17)
