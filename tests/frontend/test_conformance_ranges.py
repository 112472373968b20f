"""ONNX's node cases with every dimension given a range, against onnxruntime at other sizes."""

import pytest

from benchmarks import conformance, conformance_ranges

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
    convtranspose_pads dft_rfft gru_defaults resize_downsample_scales_cubic
    scan9_sum top_k_negative_axis
"""


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CASES.split())
def test_one_model_is_right_at_every_size_tried(name):
    row = conformance_ranges.run_case(conformance.all_cases()[f"test_{name}"])
    assert row["outcome"] == "compiled once", row
