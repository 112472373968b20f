"""A tie may go either way. A wrong scale, a wrong zero point and swapped nibbles are caught."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.network import open_network
from ansorlite.compiler.pipeline import pipeline_for
from ansorlite.errors import WrongAnswer
from ansorlite.inspection.verify import examine
from ansorlite.measure.bench import Bench
from ansorlite.measure.oracle import Oracle
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.interpreter import Interpreter
from ansorlite.sketches.printer import spelling
from ansorlite.sketches.space import Space
from support import quantized
from support.building import program_of
from support.graphs import integers, model_of, normal

FILES = {
    "int8": lambda: quantized.requantized_product(64, 64, 256),
    "fp8": lambda: quantized.requantized_product(64, 64, 256, quantized.FP8, (0, 0)),
    "convolution": lambda: quantized.requantized_convolution(1, 8, 32, 32),
    "attention": quantized.quantized_attention,
    "row": lambda: quantized.packed_product(1, 32, 512),
    "rows": lambda: quantized.packed_product(32, 32, 512),
}
SWAPPED_NIBBLES = (
    r"low, high = ",
    "words = (words >> 4 & 0x0F0F0F0F) | (words & 0x0F0F0F0F) << 4\n    \\g<0>",
)


@pytest.mark.parametrize(
    ("name", "pattern", "fault"),
    [
        ("int8", r"tl\.load\(w2_ptr[^)]*\)", r"\g<0> * 1.002"),  # A scale.
        ("int8", r"w2_ptr \+ n\)", "w2_ptr + n // 2)"),  # Another column's scale.
        ("int8", r"tl\.load\(w3_ptr[^)]*\)", r"\g<0> + 1"),  # The result's zero point.
        ("int8", r" \+ w3\[None, :\]", ""),  # The operand's.
        ("int8", r"tl\.maximum\(x, ", "tl.maximum(x - 0.5, "),  # Rounding down.
        ("fp8", r"tl\.load\(w2_ptr[^)]*\)", r"\g<0> * 1.02"),
        ("convolution", r"index_2 \* \d+", "0"),  # The zero point of one border's padding.
        ("attention", r"1\.0 / (mass|sum_of_row)", r"1.03 / \1"),
        ("attention", r"\* 255\.0 \+ 12582784\.0 - 12582784", r"\g<0>.0 - 1"),  # A zero point.
        ("row", *SWAPPED_NIBBLES),
        ("rows", *SWAPPED_NIBBLES),
        ("row", r", 8\.0\)", ", 7.0)"),
        ("rows", r", 8\.0\)", ", 7.0)"),
        ("row", r"w2\.to\(tl\.float32\)", r"\g<0> * 1.02"),
    ],
)
def test_a_broken_kernel_is_caught(name, pattern, fault):
    definition = program_of(FILES[name]()[0]).calls[-1].definition
    spec = Space(definition, TARGETS["a100" if name == "convolution" else "h100"]).candidate().spec
    broken = replace(spec, source=re.sub(pattern, fault, spec.source))
    assert broken.source != spec.source, spec.source
    bench = Bench(definition, Interpreter())
    assert bench.check(spec, None) is None
    assert "are wrong" in bench.check(broken, None)


@pytest.mark.parametrize("fault", [SWAPPED_NIBBLES[1], "zero = zero + 1.0\n    \\g<0>"])
@pytest.mark.parametrize("bits", [2, 4])
def test_zero_points_do_not_drown_packed_weights(bits, fault):
    packed, scales, _ = quantized.packed_weights(32, 256, bits)
    weights = {"w": packed, "s": scales, "z": integers(0, 256, 32, bits, dtype=np.uint8)}
    body = f"y = com.microsoft.MatMulNBits<K=256, N=32, bits={bits}, block_size=32>(x, w, s, z)"
    program = program_of(model_of(body, {"x": [1, 256]}, weights=weights), precision="bf16")
    definition = program.calls[-1].definition
    spec = Space(definition, TARGETS["h100"]).candidate().spec
    broken = replace(spec, source=re.sub(SWAPPED_NIBBLES[0], fault, spec.source))
    bench = Bench(definition, Interpreter())
    assert bench.check(spec, None) is None
    assert "are wrong" in bench.check(broken, None)


def test_only_values_on_a_tie_may_differ():
    x, scale = (al.define.placeholder(shape) for shape in ([4], []))
    definition = al.tasks.define([x, scale], al.define.quantize(x * scale)).definition
    inputs = [torch.tensor([5.0, 7.0000005, 5.01, 300.0]), torch.tensor(0.5)]
    oracle = Oracle(definition, torch.device("cpu"), inputs=inputs)

    def accepts(*values):
        return oracle.complaint([torch.tensor(values, dtype=torch.int8)]) is None

    assert accepts(2, 4, 3, 127)
    assert accepts(3, 3, 3, 127)
    assert not any(accepts(*y) for y in [(4, 4, 3, 127), (2, 4, 2, 127), (2, 4, 3, 126)])


def test_samples_neither_saturate_nor_vanish():
    for file in quantized.residual_network(), quantized.static_encoder("QOperator"):
        for definition in program_of(file).weights:
            (y,) = Oracle(definition, torch.device("cpu")).poisoned_outputs()
            if y.dtype == torch.int8:
                assert len(y.unique()) >= min(y.numel() // 8, 30), str(definition)


def layers_on_ties(count=4):
    """Each sum of two dequantized tensors is a whole number of half steps."""
    layer = """a{0} = DequantizeLinear(q{0}, s); w{0} = DequantizeLinear(w, r)
        p{0} = MatMul(a{0}, w{0}); m{0} = QuantizeLinear(p{0}, s, z)
        b{0} = DequantizeLinear(m{0}, s); c{0} = Add(a{0}, b{0})
        q{1} = QuantizeLinear(c{0}, t, z);"""
    body = "q0 = QuantizeLinear(x, s, z);" + "".join(layer.format(n, n + 1) for n in range(count))
    weights = {"s": np.float32(0.07), "t": np.float32(0.14), "r": np.float32(0.004)}
    weights |= {"z": np.int8(0), "w": integers(-99, 99, 32, 32, dtype=np.int8)}
    inputs = {"x": normal(24, 32)}
    return model_of(f"{body} y = DequantizeLinear(q{count}, s)", inputs, weights=weights), inputs


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_ties_fail_neither_compile_nor_verify(precision):
    file, inputs = layers_on_ties()
    al.compile(file, inputs=inputs, device="cpu", precision=precision)
    verdict = examine(
        open_network(file, inputs, precision=precision), pipeline_for("cpu", None, None)
    )
    assert verdict.agrees
    assert verdict.differs_by_ties


def test_among_ties_a_wrong_kernel_fails_both(monkeypatch):
    shifted = spelling.HELPERS["clip"].replace("maximum(x,", "maximum(x + 1.0,")
    monkeypatch.setitem(spelling.HELPERS, "clip", shifted)
    file, inputs = layers_on_ties(2)
    with pytest.raises(WrongAnswer, match="the kernel for"):
        al.compile(file, inputs=inputs, device="cpu")
    assert not examine(open_network(file, inputs), pipeline_for("cpu", None, None)).agrees


def test_a_long_chain_of_roundings_may_break_its_ties_in_any_way():
    """Each step has its own input, whose every element lies on a tie."""
    xs = [al.define.placeholder([4]) for _ in range(5)]
    steps = [al.define.cast(al.define.quantize(x), "float32") for x in xs]
    definition = al.tasks.define(xs, steps[0] * (1 - steps[3]) * steps[4] + 0 * steps[1] * steps[2])
    oracle = Oracle(definition.definition, torch.device("cpu"), inputs=[torch.full([4], 0.5)] * 5)
    assert oracle.complaint([torch.ones(4)]) is None
    assert oracle.complaint([torch.full([4], 2.0)]) is not None
