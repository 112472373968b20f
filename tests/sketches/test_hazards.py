"""What Triton and ptxas get wrong, and what would not run, never reaches a model."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton

import ansorlite as al
from ansorlite.measure.bench import Bench
from ansorlite.measure.repeats import bind_to_samples, count_varying
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime import interpreter
from ansorlite.runtime.build import BuildError, build, compile_with_triton, races
from ansorlite.runtime.gpu import gpu
from ansorlite.runtime.hazards import adds_to_unset_register, shares_an_address
from ansorlite.runtime.machine import open_device
from ansorlite.sketches.space import Space
from benchmarks.races import product_of, without_fence
from support.graphs import by_onnxruntime, model_of, normal, relative_error

TILES = {"block_m": 64, "block_n": 128, "block_k": 64, "stages": 3, "warps": 4}


def kernel_of(definition, sketch="contract", target=TARGETS["h100"], **knobs):
    schedule = Schedule.of(sketch, TILES | knobs)
    return Space(definition, target, chained=True).candidate(schedule).spec


@pytest.mark.parametrize(
    ("precision", "knobs"),
    [
        ("fp16", {"descriptors": "loads"}),
        ("fp16", {"descriptors": "none"}),
        ("fp16", {"descriptors": "all", "persistent": 1}),
        ("tf32", {"descriptors": "weights", "block_k": 32}),
    ],
)
def test_an_operand_in_registers_is_not_overwritten_while_it_is_read(precision, knobs):
    spec = kernel_of(product_of(16384, 2304, 256, precision), **knobs)
    assert not races(build(spec, 90).cubin)


def test_attention_overwrites_no_operand():
    spec = kernel_of(al.tasks.attention(2, 8, 1024, 64).definition, "stream", descriptors="loads")
    assert not races(build(spec, 90).cubin)


def test_a_kernel_that_does_not_wait_is_refused():
    spec = without_fence(kernel_of(product_of(16384, 2304, 256, "fp16"), descriptors="loads"))
    with pytest.raises(BuildError, match="it races"):
        build(spec, 90)


@pytest.mark.parametrize(
    ("first", "is_unset"),
    [
        ("UMOV UR4, URZ", True),
        ("ULDC.64 UR4, c[0x0][0x210]", False),
        ("R2UR P1, UR5, R0", False),
        ("UIADD3 UR5, UP0, UR5, 0x1, URZ", True),
    ],
)
def test_a_uniform_register_must_be_set_before_it_is_added_to(first, is_unset):
    sass = f"/*0000*/ {first} ;\n/*0010*/ UIADD3 UR8, UP0, UR5, 0x20, URZ ;"
    assert adds_to_unset_register(sass) == is_unset


def test_attention_whose_operands_share_an_address_is_right_or_refused(device):
    """ptxas 12.8, which Triton 3.6 has, loses the address of the values."""
    body = "t = Transpose(k); s = MatMul(x, t); p = Softmax(s); y = MatMul(p, k)"
    file = model_of(body, {"x": [64, 64], "k": ["n", 64]})
    (task,) = al.extract_tasks(file, shapes={"n": (0, 300)}, precision="fp16")
    knobs = {"block_n": 16, "block_k": 128, "stages": 4, "descriptors": "all", "split": 1}
    spec = kernel_of(task.definition, "stream", **knobs)
    assert shares_an_address(compile_with_triton(spec, 90).asm["ptx"])
    if triton.__version__.startswith("3.6"):
        with pytest.raises(BuildError, match="ptxas miscompiles it"):
            build(spec, 90)
    else:
        assert Bench(task.definition, open_device(device)).check(spec, build(spec, 90)) is None


def test_operands_that_stay_in_shared_memory_need_no_wait():
    assert "wait_for" not in kernel_of(al.tasks.matmul(4096, 4096, 4096).definition).source


@pytest.mark.gpu
@pytest.mark.parametrize("block_k", [32, 64, 128])
def test_a_cast_operand_gives_the_same_bits_again_and_again(block_k):
    definition, device = product_of(16384, 2304, 256, "fp16"), gpu(0)
    spec = kernel_of(definition, target=device.target, descriptors="loads", block_k=block_k)
    binary = build(spec, device.target.arch)
    assert count_varying(*bind_to_samples(definition, spec, binary, device), 2000) == 0


def test_repeats_count_the_runs_that_differ():
    y, runs = torch.zeros(5), iter(range(1000))
    assert count_varying(lambda: y[2:3].fill_(next(runs) % 100 == 99), [y], 300) == 3
    assert count_varying(lambda: y.fill_(torch.nan), [y], 20) == 0


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_no_masked_load_fills_with_minus_infinity(dtype, device):
    x = {"x": -np.abs(normal(1, 8, 9, 9, dtype=dtype))}
    file = model_of("y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)", x)
    model = al.compile(file, device=device)
    assert "mask=" in model.sources[0] and 'other=float("-inf")' not in model.sources[0]
    np.testing.assert_array_equal(model.run(x)["y"], by_onnxruntime(file, x)["y"])


def test_accumulators_beyond_blackwells_tensor_memory_do_not_fit():
    b200 = TARGETS["b200"]
    spec = kernel_of(al.tasks.matmul(1024, 1024, 1024).definition, target=b200, warps=8)
    assert build(spec, 100).misfit(b200) is None
    huge = """import triton
import triton.language as tl
@triton.jit
def kernel(x_ptr, x2_ptr, y_ptr):
    m, n, k = tl.arange(0, 256), tl.arange(0, 512), tl.arange(0, 16)
    a, b = tl.load(x_ptr + m[:, None] * 16 + k), tl.load(x2_ptr + k[:, None] * 512 + n)
    tl.store(y_ptr + m[:, None] * 512 + n, tl.dot(a, b).to(tl.float16))
"""
    binary = build(replace(spec, source=huge), 100)
    assert re.match(r"needs \d+ columns of tensor memory, of 512", binary.misfit(b200))


def truncating_dot(monkeypatch):
    """Makes the interpreter's products cut their operands to tf32, as tensor cores do."""

    numbers = interpreter._numbers
    monkeypatch.setattr(
        interpreter, "_numbers", lambda x: (numbers(x).view(np.int32) & -0x2000).view(np.float32)
    )


@pytest.mark.parametrize("target", [None, "h100"])
def test_tf32_operands_are_rounded_so_that_no_bias_builds_up(monkeypatch, device, target):
    body = ";".join(f"x{n + 1} = Conv<pads=[1, 1, 1, 1]>(x{n}, w{n})" for n in range(20))
    weights = {f"w{n}": normal(16, 16, 3, 3, seed=n) / 12 for n in range(20)}
    x = {"x0": normal(1, 16, 6, 6)}
    file = model_of(body, x, "x20", weights)
    truncating_dot(monkeypatch)
    got = al.compile(file, precision="tf32", device=device, target=target).run(x)["x20"]
    assert relative_error(got, by_onnxruntime(file, x)["x20"]) < 2e-3  # Truncating gives 1.4e-2.


def test_rounding_to_tf32_keeps_special_values(device):
    x = np.zeros((16, 16), np.float32)
    x[:5, 0] = np.inf, -np.inf, np.uint32(0x7FFFFFFF).view(np.float32), 3.4028e38, 1 + 3 * 2**-12
    file = model_of("y = MatMul(x, w)", {"x": x}, weights={"w": np.full((16, 16), 0.5, "f4")})
    got = al.compile(file, precision="tf32", device=device)(x)[:5, 0]
    np.testing.assert_allclose(got[:4], x[:4, 0] / 2, 1e-3)
    assert got[4] == (1 + 2**-10) / 2


def test_inside_a_tf32_network_only_the_first_product_rounds_in_its_loop():
    body = "a = MatMul(x, w); b = MatMul(a, w); y = MatMul(b, w)"
    file = model_of(body, {"x": (256, 256)}, weights={"w": normal(256, 256)})
    kernels = [
        x.partition("def kernel")[2]
        for x in al.compile(file, precision="tf32", device="cpu", target="h100").sources
    ]
    lines = [[line for line in x.splitlines() if "round_to_tf32" in line] for x in kernels]
    assert [any("tl.dot" in line for line in x) for x in lines] == [True, False, False]
    assert [any("store" in line for line in x) for x in lines] == [True, True, False]
