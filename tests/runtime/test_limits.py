"""Sizes at which a grid, a parameter list or a 32-bit index would overflow."""

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.ir.index import highest
from ansorlite.measure.bench import Bench
from ansorlite.runtime.build import build
from ansorlite.runtime.interpreter import Interpreter
from support.graphs import agrees, launches_of, model_of, normal

HUGE = (2**16 + 3, 2**15)
H100 = {"device": "cpu", "target": "h100"}


def assert_launchable(file):
    """CUDA's limits on a grid and on the bytes of a kernel's parameters."""
    for spec in {x.spec.digest: x.spec for x in launches_of(al.compile(file, **H100))}.values():
        across, *others = map(highest, spec.grid)
        assert across < 2**31 and all(size < 2**16 for size in others)
        assert 8 * len(spec.arguments) <= 4096
        assert build(spec, 90).cubin


def test_a_concatenation_of_512_inputs(device):
    inputs = {f"x{n}": normal(2, 3, seed=n) for n in range(512)}
    file = model_of(f"y = Concat<axis=1>({', '.join(inputs)})", inputs)
    got = al.compile(file, device=device).run(inputs)["y"]
    np.testing.assert_array_equal(got, np.concatenate([*inputs.values()], 1))
    assert_launchable(file)


@pytest.mark.parametrize(
    ("operator", "oracle"), [("Sum", np.sum), ("Mean", np.mean), ("Max", np.max), ("Min", np.min)]
)
def test_an_operator_of_520_operands(operator, oracle):
    inputs = {f"x{n}": normal(2, 3, seed=n) for n in range(520)}
    file = model_of(f"y = {operator}({', '.join(inputs)})", inputs)
    got = al.compile(file, device="cpu").run(inputs)["y"]
    np.testing.assert_allclose(got, oracle([*inputs.values()], 0), 1e-4, 1e-4)
    assert_launchable(file)


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, None), (np.float32, "fp16")])
@pytest.mark.parametrize(
    ("operator", "values"), [("Mean", [2000] * 100), ("Sum", [2000] * 64 + [-2000] * 63)]
)
def test_partial_sums_do_not_overflow_fp16(operator, values, dtype, precision):
    inputs = {f"x{n}": np.full((2, 3), value, dtype) for n, value in enumerate(values)}
    file = model_of(f"y = {operator}({', '.join(inputs)})", inputs)
    got = al.compile(file, precision=precision, device="cpu").run(inputs)["y"]
    np.testing.assert_array_equal(got, np.full((2, 3), 2000, dtype), strict=True)


def test_a_chain_of_wide_sums_is_not_fused_past_the_limit():
    inputs = {f"x{n}": (2, 3) for n in range(601)}
    operands = [", ".join(f"x{20 * n + k + 1}" for k in range(20)) for n in range(30)]
    sums = "; ".join(f"s{n + 1} = Sum(s{n}, {text})" for n, text in enumerate(operands))
    assert_launchable(model_of(f"s0 = Neg(x0); {sums}; y = Neg(s30)", inputs))


def test_a_batch_of_70_000_is_right_in_its_first_and_last_tiles():
    file = model_of("y = MatMul(a, b)", {"a": (70_000, 2, 4), "b": (70_000, 4, 3)})
    assert_launchable(file)
    (launch,) = launches_of(al.compile(file, **H100))
    assert Bench(launch.definition, Interpreter()).check_sample(launch.spec, tiles=8) is None


@pytest.mark.gpu
def test_a_batch_of_70_000_is_right_throughout():
    a, b = normal(70_000, 2, 4), normal(70_000, 4, 3, seed=1)
    model = al.compile(model_of("y = MatMul(a, b)", {"a": a, "b": b}))
    np.testing.assert_allclose(model(a, b), a @ b, 1e-4, 1e-5)


def test_empty_tensors_start_no_program():
    model = agrees("a = Relu(x); y = Transpose(a)", {"x": normal(1, 0, 6)})
    assert not any(launch.spec.grid[0] for launch in launches_of(model))


def test_a_tensor_of_over_2_to_the_31_elements_is_indexed_in_64_bits():
    file = model_of("y = Neg(x)", {"x": HUGE})
    assert_launchable(file)
    assert "int64" in al.compile(file, **H100).sources[0]


@pytest.mark.gpu
def test_a_tensor_of_over_2_to_the_31_elements_is_right_at_both_ends():
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("checking its kernel takes 60 GB")
    model = al.compile(model_of("y = Neg(x)", {"x": HUGE}))
    y = model(x := torch.randn(HUGE, device="cuda"))
    assert torch.equal(y[:4], -x[:4]) and torch.equal(y[-8:], -x[-8:])
    del model, x, y
    torch.cuda.empty_cache()
