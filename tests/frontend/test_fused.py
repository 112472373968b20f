"""The fused operators of onnxruntime, against onnxruntime."""

import numpy as np
import pytest
import torch

from support.graphs import agrees, by_onnxruntime, integers, ints, model_of, normal, run

LOWEST = float(np.finfo(np.float32).min)
X, SKIP = normal(2, 5, 16), normal(2, 5, 16, seed=1)
WEIGHTS = {
    "g": normal(16),
    "b": normal(16, seed=1),
    "w": normal(16, 48) / 4,
    "wide": normal(48),
    "table": normal(9, 16),
    "cos": normal(12, 4),
    "sin": normal(12, 4, seed=1),
}
GIVEN = {
    "x": X,
    "skip": SKIP,
    "ids": integers(0, 9, 2, 5, dtype=np.int32),
    "flags": np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    "left": np.int32([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0]]),
    "each": integers(0, 2, 2, 5, 5, dtype=np.int32),
    "lengths": np.int32([4, 2]),
    "spans": np.int32([5, 4, 1, 2]),
    "extra": normal(1, 2, 5, 5),
    "past": normal(2, 2, 2, 3, 8),
    "cache": normal(2, 2, 3, 8),
    "times": integers(0, 12, 2, 5),
    "start": ints(3),
    "padding": np.where(np.arange(5) < 2, LOWEST, 0).astype(np.float32)
    * np.ones((1, 1, 5, 1), "f"),
}


@pytest.mark.parametrize(
    "node",
    [
        "y = Gelu(x)",
        "y = BiasGelu(x, b)",
        "y = FastGelu(x, b)",
        "y = QuickGelu<alpha=1.3>(x)",
        "y = FusedMatMul<transB=1, alpha=0.5>(x, skip)",
        "y = FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, skip)",
        'y, "", "", z = SkipLayerNormalization(x, skip, g, b, b)',
        'y, "", "", z = SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, g, b)',
        "y, n, z = EmbedLayerNormalization(ids, flags, table, table, table, g, b, flags)",
        'y, n = EmbedLayerNormalization(ids, "", table, table, "", g, b, "", ids)',
        "y = Attention<num_heads=2>(x, w, wide, lengths)",
        "y = Attention<num_heads=2>(x, w, wide, spans)",
        'y = Attention<num_heads=2, scale=0.2>(x, w, wide, flags, "", extra)',
        "y = Attention<num_heads=2, mask_filter_value=-2.0>(x, w, wide, each)",
        "y = Attention<num_heads=2, qkv_hidden_sizes=[20, 20, 8]>(x, w, wide)",
        "y = Attention<num_heads=2, unidirectional=1, mask_filter_value=-2.0>(x, w, wide, left)",
        'y, z = Attention<num_heads=2, unidirectional=1>(x, w, wide, "", past)',
        "y = MultiHeadAttention<num_heads=2>(x, skip, skip, wide, flags, extra)",
        "y = MultiHeadAttention<num_heads=2>(x, cache, cache, wide)",
        """y, k, v = MultiHeadAttention<num_heads=2, unidirectional=1>(
            x, skip, x, wide, "", "", cache, cache)""",
        """y, k, v = MultiHeadAttention<num_heads=2>(
            x, cache, cache, "", "", "", cache, cache)""",
        f"""y = Attention<num_heads=2, unidirectional=1, mask_filter_value={LOWEST}>(
            x, w, wide, left)""",
        f"""y = MultiHeadAttention<num_heads=2, unidirectional=1, mask_filter_value={LOWEST}>(
            x, skip, x, "", left)""",
        'y = MultiHeadAttention<num_heads=2, unidirectional=1>(x, skip, x, "", "", padding)',
        "y = RotaryEmbedding(x, times, cos, sin)",
        "y = RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, times, cos, sin)",
        """y = RotaryEmbedding<interleaved=1, num_heads=1, rotary_embedding_dim=8>(
            x, start, cos, sin)""",
    ],
)
def test_a_fused_operator(node):
    outputs = node.split(" =")[0].replace(', ""', "")
    agrees(node.replace("= ", "= com.microsoft."), GIVEN, outputs, WEIGHTS, tolerance=1e-4)


@pytest.mark.parametrize(
    ("fused", "spelled_out"),
    [
        ("SimplifiedLayerNormalization(x, g)", "y = RMSNormalization(x, g)"),
        ("com.microsoft.BiasAdd(x, b, skip)", "y = Sum(x, b, skip)"),
        (
            "com.microsoft.BiasSplitGelu(x, b)",
            "s = Add(x, b); p, q = Split<axis=2, num_outputs=2>(s); a = Gelu(q); y = Mul(p, a)",
        ),
        (
            "com.microsoft.GemmFastGelu(x, w, wide)",
            'p = MatMul(x, w); s = Add(p, wide); y = Gelu<approximate="tanh">(s)',
        ),
        (
            "com.microsoft.GroupNorm<groups=4, activation=1>(x, g, b)",
            """t = Transpose<perm=[0,2,1]>(x); n = GroupNormalization<num_groups=4>(t, g, b)
            s = Sigmoid(n); a = Mul(n, s); y = Transpose<perm=[0,2,1]>(a)""",
        ),
        (
            "com.microsoft.NhwcConv<strides=[2], pads=[2,2]>(x, skip)",
            """t = Transpose<perm=[0,2,1]>(x); k = Transpose<perm=[0,2,1]>(skip)
            c = Conv<strides=[2], pads=[2,2]>(t, k); y = Transpose<perm=[0,2,1]>(c)""",
        ),
    ],
    ids=range(6),
)
def test_a_fused_operator_is_what_it_was_fused_from(fused, spelled_out):
    """onnxruntime runs most of these only on a GPU."""
    expected = by_onnxruntime(model_of(spelled_out, GIVEN, "y", WEIGHTS, 23), GIVEN)
    agrees(f"y = {fused}", GIVEN, "y", WEIGHTS, expected=expected)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_padded_row_of_causal_attention_averages_all_values(precision, device):
    """As it does in PyTorch, under one mask that holds the lowest float."""
    inputs = {"x": normal(1, 80, 32), "m": np.int32(np.arange(80) >= 3)[None]}
    how = f"num_heads=1, unidirectional=1, mask_filter_value={LOWEST}"
    body = f'y = com.microsoft.MultiHeadAttention<{how}>(x, x, x, "", m)'
    x, seen = torch.tensor(inputs["x"]), torch.tensor(inputs["m"]).expand(80, 80).tril()
    wanted = torch.softmax(x @ x.mT / 32**0.5 + LOWEST * (1 - seen), -1) @ x
    got = run(
        body, inputs, precision=precision, device=device, target="h100" if device == "cpu" else None
    )["y"]
    np.testing.assert_allclose(got, wanted, atol=1e-2)
    np.testing.assert_allclose(got[0, 0], inputs["x"][0].mean(0), atol=1e-2)


@pytest.mark.parametrize("new", [normal(2, 4, 16), normal(2, 2, 4, 8)], ids=["rows", "heads"])
def test_past_keys_count_even_if_no_present_ones_are_asked_for(new):
    """onnxruntime drops them then, so the answer comes from the node that has all its outputs."""
    inputs = {"x": X, "new": new, "cache": GIVEN["cache"]}
    node = 'com.microsoft.MultiHeadAttention<num_heads=2>(x, new, new, "", "", "", cache, cache)'
    wanted = by_onnxruntime(model_of(f"y, k, v = {node}", inputs, "y, k, v"), inputs)["y"]
    agrees(f"y = {node}", inputs, expected={"y": wanted}, tolerance=1e-4)
