"""ONNX's node cases with every dimension given a range, against onnxruntime at other sizes."""

import copy
from random import Random

import numpy as np
import onnx
import onnxruntime
import pytest

import ansorlite as al
from benchmarks import conformance

CASES = """
    argmax_negative_axis_keepdims_random attention_bidirectional_window averagepool_2d_same_upper
    batchnorm_epsilon concat_3d_axis_negative_3 constant_pad cumsum_1d einsum_sum
    expand_dim_changed eyelike_populate_off_main_diagonal flatten_axis2
    globalaveragepool_precomputed hardmax_axis_2
    instancenorm_example layer_normalization_4d_axis2 logsoftmax_axis_2 lrn_float16_large_values
    matmul_4d maxpool_2d_uint8 reduce_log_sum_exp_keepdims_example
    reduce_mean_do_not_keepdims_random rms_normalization_4d_axis_negative_4 shape_start_1_end_2
    size slice_start_out_of_bounds softmax_large_number tile_precomputed
    transpose_all_permutations_1 tril_square unsqueeze_axis_2 where_long_example
"""


def opened(case):
    """Dimensions of one size share a symbol. Shapes, axes and scalars become weights."""
    file, feeds, ranges = copy.deepcopy(case.model), {}, {}
    arrays = [np.asarray(x) for x in case.data_sets[0][0]]
    for number, (value, x) in enumerate(zip(list(file.graph.input), arrays, strict=True)):
        is_list = x.ndim == 1 and x.dtype.kind == "i" and x.shape != arrays[0].shape
        if number and (x.ndim == 0 or is_list):
            file.graph.initializer.append(onnx.numpy_helper.from_array(x, value.name))
            file.graph.input.remove(value)
            continue
        feeds[value.name] = x
        for dimension, size in zip(value.type.tensor_type.shape.dim, x.shape, strict=True):
            if size > 1:
                dimension.dim_param, ranges[f"d{size}"] = f"d{size}", (1, size + 3)
    for value in file.graph.output:
        for dimension in value.type.tensor_type.shape.dim:
            dimension.Clear()
    return file, feeds, ranges


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CASES.split())
def test_one_model_is_right_at_every_size_tried(name):
    file, feeds, ranges = opened(conformance.all_cases()[f"test_{name}"])
    model, random = al.compile(file, shapes=ranges, device="cpu"), Random(name)
    session = onnxruntime.InferenceSession(file.SerializeToString())
    for _ in range(4):
        sizes = {d: random.choice([1, n, n - 4, n - 2, n - 3]) for d, (_, n) in ranges.items()}
        given = {
            k: np.resize(x, [sizes.get(f"d{n}", n) for n in x.shape]) for k, x in feeds.items()
        }
        for got, wanted in zip(model.run(given).values(), session.run(None, given), strict=True):
            np.testing.assert_allclose(got, wanted, 2e-3, 1e-4, strict=True)
