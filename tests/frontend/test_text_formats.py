"""ONNX files that are written as text, and files that are not ONNX at all."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ansorlite as al
from ansorlite.frontend import files
from support.graphs import model_of, normal

X, W = normal(2, 4), np.arange(12, dtype=np.float32).reshape(4, 3) / 8


def product():
    return model_of("y = MatMul(x, w)", {"x": X}, weights={"w": W})


@pytest.mark.parametrize("suffix", ["txtpb", "json", "onnxtxt"])
def test_text_is_read_whatever_it_is_called_and_however_it_was_saved(suffix, tmp_path):
    onnx.save(product(), path := tmp_path / f"net.{suffix}")
    head = b"\xef\xbb\xbf\r\n" + b"# A note.\r\n" * (suffix != "json")
    (edited := tmp_path / "net.onnx").write_bytes(head + path.read_bytes().replace(b"\n", b"\r\n"))
    for source in path, edited, path.read_bytes():
        np.testing.assert_allclose(al.compile(source, device="cpu")(X), X @ W, atol=1e-5)
        assert files.ModelFile(source).path is None
    with pytest.raises(al.Error, match="is text, but not an ONNX model"):
        al.extract_tasks(path.read_bytes().rstrip()[:-1])


def test_text_may_have_external_weights(tmp_path):
    apart = {"save_as_external_data": True, "location": "w.data", "size_threshold": 0}
    onnx.save(product(), path := tmp_path / "net.txtpb", **apart)
    assert files.ModelFile(str(path)).weight_files == [tmp_path / "w.data"]
    np.testing.assert_allclose(al.compile(path, device="cpu")(X), X @ W, atol=1e-5)


@pytest.mark.parametrize("text", ['{"model_type": "bert"}', "<!DOCTYPE html>", 'name: "caffe"'])
def test_other_text_is_refused(text):
    with pytest.raises(al.Error, match="is text, but not an ONNX model"):
        al.extract_tasks(text.encode())


def test_an_ort_file_is_named_as_what_it_is(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "net.ort"), 4
    onnxruntime.InferenceSession(product().SerializeToString(), options)
    with pytest.raises(al.Error, match=r"net\.ort is in onnxruntime's own ORT format"):
        al.extract_tasks(tmp_path / "net.ort")
