"""Small quantized files: by onnxruntime's own quantizers, and by hand."""

import tempfile
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnxruntime import quantization as ort

from support.graphs import integers, model_of, normal

FP8 = ml_dtypes.float8_e4m3fn


class _Samples(ort.CalibrationDataReader):
    def __init__(self, inputs):
        self._left = [inputs]

    def get_next(self):
        return self._left.pop() if self._left else None


def _through(quantizer, model, *arguments, **options):
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        quantizer(source, target, *arguments, **options)
        return onnx.load(target)


IMAGE = {"x": normal(2, 3, 18, 18)}
TOKENS = {"x": normal(2, 9, 64)}


@cache
def residual_network(form="QDQ", activations="QInt8"):
    """A stem, a pool, two residual blocks and a classifier."""
    shapes = {"stem": (32, 3, 5, 5), "down": (32, 32, 1, 1), "fc": (10, 32)}
    shapes |= dict.fromkeys("abc", (32, 32, 3, 3))
    weights = {
        name: normal(*shape, seed=n) / np.float32(np.prod(shape[1:]) ** 0.5)
        for n, (name, shape) in enumerate(shapes.items())
    }
    weights |= {
        f"{x}_bias": normal(w.shape[0], seed=n) / 4 for n, (x, w) in enumerate(weights.items())
    }
    body = """
        s = Conv<strides=[2, 2], pads=[2, 2, 2, 2]>(x, stem, stem_bias); r = Relu(s)
        p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(r)
        t = Conv<pads=[1, 1, 1, 1]>(p, a, a_bias); d = Conv(p, down, down_bias)
        u = Add(t, d); v = Relu(u)
        e = Conv<pads=[1, 1, 1, 1]>(v, b, b_bias); f = Relu(e)
        g = Conv<pads=[1, 1, 1, 1]>(f, c, c_bias); h = Add(g, v); i = Relu(h)
        m = GlobalAveragePool(i); n = Flatten(m); y = Gemm<transB=1>(n, fc, fc_bias)
    """
    return _through(
        ort.quantize_static,
        model_of(body, IMAGE, weights=weights),
        _Samples(IMAGE),
        quant_format=ort.QuantFormat[form],
        activation_type=ort.QuantType[activations],
        per_channel=True,
    )


def _encoder_layer():
    weights = {name: normal(64, 64, seed=n) / 8 for n, name in enumerate(["wq", "wk", "wv", "wo"])}
    weights |= {"gain": normal(64), "bias": normal(64, seed=1)}
    body = """
        q = MatMul(x, wq); k = MatMul(x, wk); v = MatMul(x, wv); t = Transpose<perm=[0, 2, 1]>(k)
        s = MatMul(q, t); p = Softmax(s); a = MatMul(p, v); o = MatMul(a, wo); b = Add(o, bias)
        r = Add(b, x); y = LayerNormalization(r, gain, bias)
    """
    return model_of(body, TOKENS, weights=weights)


@cache
def static_encoder(form="QDQ"):
    options = {"quant_format": ort.QuantFormat[form], "activation_type": ort.QuantType.QUInt8}
    return _through(ort.quantize_static, _encoder_layer(), _Samples(TOKENS), **options)


@cache
def dynamic_encoder(weights="QInt8", per_channel=False):
    options = {"weight_type": ort.QuantType[weights], "per_channel": per_channel}
    return _through(ort.quantize_dynamic, _encoder_layer(), **options)


def packed_weights(rows, depth, bits=4, block=32, dtype=np.float32, seed=0):
    """MatMulNBits' bytes and scales, and the unsigned integers that the bytes hold."""
    blocks = -(-depth // block)
    steps = integers(0, 1 << bits, rows, blocks * block, dtype=np.uint8, seed=seed)
    scales = (1 + normal(rows, blocks, seed=seed) ** 2) / 2**bits / depth**0.5
    return pack(steps, bits).reshape(rows, blocks, -1), scales.astype(dtype), steps[:, :depth]


def pack(steps, bits):
    """Along the last dimension, low bits first."""
    count = 8 // bits
    steps = np.pad(steps, [(0, 0)] * (steps.ndim - 1) + [(0, -steps.shape[-1] % count)])
    return sum(steps[..., n::count] << (n * bits) for n in range(count)).astype(np.uint8)


def packed_product(rows, columns, depth, bits=4, block=32, dtype=np.float16):
    inputs = {"x": normal(rows, depth, dtype=dtype)}
    packed, scales, _ = packed_weights(columns, depth, bits, block, dtype)
    sizes = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
    body = f"y = com.microsoft.MatMulNBits<{sizes}>(x, w, s)"
    return model_of(body, inputs, weights={"w": packed, "s": scales}), inputs


def requantized_product(rows, columns, depth, dtype=np.int8, zeros=(3, -7)):
    """8-bit values in and out, around a product with a scale for each column."""
    is_fp8 = np.dtype(dtype).kind != "i"
    draw = (lambda *s: normal(*s) * 50) if is_fp8 else (lambda *s: integers(-128, 128, *s))
    inputs = {"x": draw(rows, depth).astype(dtype)}
    weights = {"w": draw(depth, columns).astype(dtype), "xs": np.float32(0.02)}
    weights |= {"ws": (1 + normal(columns) ** 2) / np.float32(100 * depth**0.5)}
    weights |= {"ys": np.float32(0.05), "xz": np.array(zeros[0], dtype)}
    weights |= {"yz": np.array(zeros[1], dtype)}
    body = """
        a = DequantizeLinear(x, xs, xz); b = DequantizeLinear<axis=1>(w, ws)
        p = MatMul(a, b); y = QuantizeLinear(p, ys, yz)
    """
    return model_of(body, inputs, weights=weights, opset=21), inputs


def requantized_convolution(batch, side, channels, filters, window="pads=[1, 1, 1, 1]", taps=3):
    inputs = {"x": integers(-128, 128, batch, side, side, channels, dtype=np.int8)}
    weights = {"w": integers(-127, 128, filters, channels, taps, taps, dtype=np.int8)}
    weights |= {"ws": (1 + normal(filters) ** 2) / np.float32(400 * taps * channels**0.5)}
    weights |= {"s": np.float32(0.02), "z": np.int8(-128), "bias": normal(filters)}
    body = f"""
        t = Transpose<perm=[0, 3, 1, 2]>(x); a = DequantizeLinear(t, s, z)
        b = DequantizeLinear<axis=0>(w, ws); p = Conv<{window}>(a, b, bias)
        q = QuantizeLinear(p, s, z); y = Transpose<perm=[0, 2, 3, 1]>(q)
    """
    return model_of(body, inputs, weights=weights, opset=21), inputs


def quantized_attention(queries=40, keys=72, dtype=np.int8, zeros=(3, -128)):
    """Two heads, with Q and DQ on the scores and on the softmax, whose zero point is the last."""
    is_fp8 = np.dtype(dtype).kind != "i"
    shapes = {"q": (2, queries, 32), "k": (2, keys, 32), "v": (2, keys, 32)}
    inputs = {
        name: (normal(*shape, seed=n) * 40).clip(-128, 127).astype(dtype)
        for n, (name, shape) in enumerate(shapes.items())
    }
    inputs["mask"] = -3 * (normal(keys) > 1).astype(np.float32)
    weights = {
        "s": np.float32(0.011),
        "r": np.float32(0.043),
        "t": np.float32(0.0021 / (1 + is_fp8)),
    }
    weights |= {"z": np.array(zeros[0], dtype), "o": np.array(zeros[1], dtype)}
    body = """
        a = DequantizeLinear(q, s, z); b = DequantizeLinear(k, s, z); c = DequantizeLinear(v, s, z)
        u = Transpose<perm=[0, 2, 1]>(b); m = MatMul(a, u); mq = QuantizeLinear(m, r, z)
        md = DequantizeLinear(mq, r, z); e = Add(md, mask); p = Softmax(e)
        pq = QuantizeLinear(p, t, o); pd = DequantizeLinear(pq, t, o); y = MatMul(pd, c)
    """
    return model_of(body, inputs, weights=weights, opset=21), inputs


def residual_product(rows=70, width=64):
    """A product that is quantized, added to its own input, and quantized again."""
    inputs = {"x": integers(-128, 128, rows, width, dtype=np.int8)}
    weights = {"w": integers(-127, 128, width, width, dtype=np.int8), "r": np.float32(0.0013)}
    weights |= {"s": np.float32(0.021), "t": np.float32(0.037), "z": np.int8(-31)}
    body = """
        a = DequantizeLinear(x, s, z); b = DequantizeLinear(w, r); p = MatMul(a, b)
        q = QuantizeLinear(p, t, z); d = DequantizeLinear(q, t, z); e = Add(d, a)
        y = QuantizeLinear(e, t, z)
    """
    return model_of(body, inputs, weights=weights), inputs
