"""Weights are held once on the device, and pass through a file one at a time."""

import io
import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from ansorlite.plan.kernel import Packing
from ansorlite.runtime import weight_file
from ansorlite.runtime.weights import Weights
from support.graphs import normal


def test_every_packing_gives_its_view_and_those_in_one_order_share_their_memory(device):
    w = normal(4, 6)
    weights, places = Weights({"w": w}, torch.device(device)), {}
    for shape in (4, 6), (2, 2, 6), (4, 1, 3, 2), (24,):
        for order in itertools.permutations(range(len(shape))):
            view = w.reshape(shape).transpose(order)
            packing = Packing(view.shape, tuple(step // 4 for step in view.strides), 0)
            got = weights.tensor("w", packing)
            assert got.is_contiguous() and np.array_equal(got.cpu(), view)
            assert places.setdefault(view.tobytes(), got.data_ptr()) == got.data_ptr()
    assert places[w.tobytes()] == weights.tensor("w", None).data_ptr()
    part = weights.tensor("w", Packing((2, 6), (6, 1), 6))
    assert np.array_equal(part.cpu(), w[1:3])


def test_a_tied_embedding_that_is_stored_twice_is_held_once(device):
    table = normal(300, 40)
    arrays = {"table": table, "head": table.T.copy(), "untied": table.T.copy()}
    arrays["untied"][7, 1] += 1
    weights, by_rows = Weights(arrays, torch.device(device)), Packing((300, 40), (1, 300), 0)
    place = weights.tensor("table", None).data_ptr()
    assert weights.tensor("head", by_rows).data_ptr() == place
    assert np.array_equal(weights.tensor("untied", by_rows).cpu(), arrays["untied"].T)


def test_rounding_to_tf32_is_a_packing_of_its_own(device):
    weights = Weights({"w": np.float32([1 + 2**-12, 3])}, torch.device(device))
    assert weights.tensor("w", Packing((2,), (1,), 0, tf32=True)).tolist() == [1, 3]
    assert weights.tensor("w", None).tolist() == [1 + 2**-12, 3]


ARRAYS = {"b": normal(5, 3), "empty": normal(0, 2), "a": np.array(7), "c": np.int8([1, 2, 3])}
BYTES = {name: array.tobytes() for name, array in ARRAYS.items()}


def read(content):
    arrays = weight_file.read_weights(io.BytesIO(content), len(content))
    return {name: array.tobytes() for name, array in arrays.items()}


def test_the_safetensors_library_reads_our_files_and_we_read_its(monkeypatch):
    monkeypatch.setattr(weight_file, "_CHUNK_BYTES", 7)
    weight_file.write_weights(file := io.BytesIO(), ARRAYS)
    theirs = safetensors.numpy.load(file.getvalue())
    assert {name: array.tobytes() for name, array in theirs.items()} == BYTES
    assert read(safetensors.numpy.save(theirs)) == read(file.getvalue()) == BYTES
    assert read(safetensors.numpy.save({})) == {}


def test_a_file_that_is_cut_short_or_claims_more_than_it_has_is_refused():
    weight_file.write_weights(file := io.BytesIO(), ARRAYS)
    for length in range(len(file.getvalue())):
        with pytest.raises(ValueError):
            read(file.getvalue()[:length])
    for places in [[0, 1 << 50]], [[0, 4], [0, 4]], [[0, 1 << 50], [1 << 50, 4]]:
        header = json.dumps({n: {"data_offsets": x} for n, x in enumerate(places)}).encode()
        with pytest.raises(ValueError, match="do not fill"):
            read(len(header).to_bytes(8, "little") + header + b"1234")
