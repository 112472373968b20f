"""Kernels on narrow types and on split fp32: right under any schedule, and in their fast forms."""

import re
from functools import cache
from random import Random

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.frontend.operators import products
from ansorlite.measure.bench import Bench
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.build import build, compile_with_triton
from ansorlite.runtime.device import Scratch
from ansorlite.runtime.machine import open_device
from ansorlite.runtime.tensors import pack_weight
from ansorlite.sketches.space import Space
from support import quantized
from support.building import program_of
from support.graphs import model_of, normal

H100 = TARGETS["h100"]
FILES = {
    "int8": lambda: quantized.requantized_product(70, 48, 400),
    "fp8": lambda: quantized.requantized_product(70, 48, 160, quantized.FP8, (0, 0)),
    "convolution": lambda: quantized.requantized_convolution(2, 9, 32, 48),
    "4-bit row": lambda: quantized.packed_product(1, 40, 1120),
    "4-bit rows": lambda: quantized.packed_product(5, 80, 384, block=128),
    "8-bit rows": lambda: quantized.packed_product(40, 24, 192, bits=8, block=16),
    "fp32 weights": lambda: (
        model_of("y = MatMul(x, w)", {"x": [600, 100]}, weights={"w": normal(100, 48)}),
        None,
    ),
    "residual": quantized.residual_product,
    "attention": quantized.quantized_attention,
    "one query": lambda: quantized.quantized_attention(1, 40),
    "ragged block": lambda: quantized.packed_product(1, 24, 200),
}
TASKS = {
    "int8 task": lambda: al.tasks.quantized_matmul(40, 33, 300),
    "fp8 task": lambda: al.tasks.quantized_matmul(40, 33, 70, dtype="float8_e5m2"),
    "convolution task": lambda: al.tasks.quantized_conv2d(1, 8, 8, 16, 24, 3, padding=1),
    "2-bit task": lambda: al.tasks.packed_matmul(1, 24, 512, bits=2, block=64),
    "fp32": lambda: al.tasks.matmul(70, 48, 100, dtype="float32"),
}


@cache
def definition_of(name):
    if name in TASKS:
        return TASKS[name]().definition
    return program_of(FILES[name]()[0]).calls[-1].definition


def candidates(name, count, target):
    space, random = Space(definition_of(name), target, chained=True), Random(name)
    return [space.candidate(), *(space.sample(random) for _ in range(count))]


@pytest.mark.parametrize("name", [*FILES, *TASKS])
def test_random_schedules_are_right_in_the_interpreter(name):
    bench = Bench(definition_of(name), open_device("cpu"))
    for candidate in candidates(name, 6, H100) + candidates(name, 0, TARGETS["a100"]):
        assert bench.check_sample(candidate.spec, tiles=4) is None, candidate.spec.source


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*FILES, *TASKS])
def test_random_schedules_are_right_on_the_gpu(name):
    gpu = open_device("cuda")
    bench = Bench(definition_of(name), gpu)
    for spec in (candidate.spec for candidate in candidates(name, 1, gpu.target)):
        binary = build(spec, gpu.target.arch)
        assert binary.misfit(gpu.target) or bench.check(spec, binary) is None, spec.source


@pytest.mark.parametrize(
    ("dtype", "kind"), [("int8", "s32.s8.s8"), ("float8_e4m3fn", "f32.e4m3.e4m3")]
)
def test_bytes_go_from_shared_memory_to_the_tensor_cores(dtype, kind):
    task = al.tasks.quantized_matmul(256, 256, 512, dtype=dtype)
    ptx = compile_with_triton(Space(task.definition, H100).candidate().spec, 90).asm["ptx"]
    products = re.findall(r"wgmma\.mma_async(\S*)\s*\{[^}]*\},\s*(.)", ptx)
    assert products
    assert all(kind in name and left != "{" for name, left in products)


def test_a_tile_of_fewer_than_four_bytes_compiles():
    weights = {"s": np.float32(0.03), "z": np.int8(0)}
    file = model_of("t = Exp(x); y = QuantizeLinear(t, s, z)", {"x": [2]}, weights=weights)
    spec = Space(program_of(file).calls[-1].definition, H100).candidate().spec
    assert ".entry" in compile_with_triton(spec, H100.arch).asm["ptx"]


def test_one_row_loads_its_packed_weights_16_bytes_at_a_time():
    spec = Space(al.tasks.packed_matmul(1, 2048, 2048).definition, H100).candidate().spec
    ptx = compile_with_triton(spec, 90).asm["ptx"]
    assert "ld.global.v4.b32" in ptx
    assert not re.search(r"ld\.global\.b|cvt\.rn\.f32\.[su]", ptx)


def test_a_residual_layers_epilogue_is_short():
    """Its scales are multiplied out, and no conversion of bytes takes the slow unit."""
    definition = definition_of("residual")
    ptx = compile_with_triton(Space(definition, H100).candidate().spec, 90).asm["ptx"]
    assert "cvt.rn.f32.s32" in ptx
    assert not re.search(r"cvt\.rn\.f32\.s(8|16)|div\.rn", ptx)
    assert sum(x.constant for x in definition.inputs) <= 6


def test_fp32_is_split_by_default_where_that_pays_and_never_in_an_old_schedule():
    definition = al.tasks.matmul(512, 512, 512, dtype="float32").definition
    assert "round_to_tf32" in Space(definition, H100).candidate().source
    assert "round_to_tf32" not in Space(definition, TARGETS["rtx4090"]).candidate().source
    earlier = Schedule.of("contract", {"block_m": 64, "block_n": 64})
    assert 'input_precision="ieee"' in Space(definition, H100).candidate(earlier).source


def fp32_product(a, b, device, split, **knobs):
    where = open_device(device)
    target = getattr(where, "target", H100)
    x, w = al.define.placeholder(a.shape), al.define.placeholder(b.shape, constant=True)
    task = al.tasks.define([x, w], products.matmul(x, w))
    schedule = Schedule.of("contract", {"tf32x3": split, "split": 1, **knobs})
    spec = Space(task.definition, target).candidate(schedule).spec
    given = [pack_weight(x.to(where.where), p) for x, p in zip((a, b), spec.packings, strict=True)]
    y = torch.empty(len(a), b.shape[1], device=where.where)
    binary = build(spec, target.arch) if device == "cuda" else None
    where.bind(spec, binary, [*given, y], {}, Scratch(where.where))()
    return y.cpu().double()


@pytest.mark.parametrize("depth", [32, 1024])
@pytest.mark.parametrize(("size", "mean"), [(1.0, 0.0), (1.0, 3.0), (1e-36, 0.0)])
def test_split_fp32_is_as_accurate_as_plain_fp32(device, depth, size, mean):
    seeded = torch.Generator().manual_seed(0)
    a = (torch.randn(64, depth, generator=seeded) + mean) * size
    b = (torch.randn(depth, 64, generator=seeded) + mean) / size**0.5
    exact = a.double() @ b.double()
    plain = (fp32_product(a, b, device, split=False) - exact).norm()
    for knobs in {"split_weights": True}, {"split_weights": False, "block_k": 64}:
        split = (fp32_product(a, b, device, split=True, **knobs) - exact).norm()
        assert split <= 2 * plain, (knobs, float(split / exact.norm()), float(split / plain))


@pytest.mark.parametrize("split_weights", [False, True])
def test_split_fp32_passes_on_infinities_and_nan(device, split_weights):
    seeded = torch.Generator().manual_seed(0)
    a, b = torch.randn(64, 64, generator=seeded), torch.randn(64, 64, generator=seeded)
    a[0, 0], a[1, 5], a[2, 9], a[3], b[40, 7], b[0, 3] = np.inf, -np.inf, np.nan, 0, np.inf, 0
    a[4], a[5] = 0, 0
    a[4, 1], a[5, 2], b[1], b[2] = torch.finfo().max, 1e-40, b[1] / 8, b[2].sign() * 1e30
    exact = (a.double()[:, :, None] * b.double()).sum(1)
    got = fp32_product(a, b, device, split=True, split_weights=split_weights, block_k=32)
    finite = exact.isfinite()
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    for row in 4, 5:
        np.testing.assert_allclose(got[row][finite[row]], exact[row][finite[row]], rtol=1e-3)
