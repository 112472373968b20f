"""Published weights, from the Hugging Face Hub."""

import pytest

from benchmarks import models


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "ResNet-18"])
def test_it_agrees_with_onnxruntime_in_fp32_and_fp16(name):
    row = models.compare(name, True, ["fp32", "fp16"], "cpu")
    assert row["error"]["fp32"] < 1e-5
    assert row["error"]["fp16"] < 1e-2
