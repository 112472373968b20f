"""Patches, pieces, shared groups and sliding lines give PyTorch's answers."""

from random import Random

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import ansorlite as al
from ansorlite.compiler.assembly import build_package
from ansorlite.frontend.operators import products, shapes, windows
from ansorlite.ir.graph import Program
from ansorlite.plan.schedule import Schedule
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import compile_with_triton
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support.building import plan_of, program_of, runnable
from support.graphs import model_of, normal

placeholder = al.define.placeholder


def kernel_of(task, candidate, machine):
    plan = plan_of(Program.of(task.definition), machine.target, [candidate])
    package = build_package(plan, machine, chained=False) if machine.has_gpu else Package(plan, {})
    return al.Kernel(package, machine)


def scheduled(task, device, sketch, **knobs):
    """A kernel with just these answers, and its specification."""
    machine = machine_for(device, "h100" if device == "cpu" else None)
    candidate = Space(task.definition, machine.target).candidate(Schedule.of(sketch, knobs))
    assert candidate.schedule.sketch == sketch
    assert knobs.items() <= candidate.schedule.knobs.items()
    return kernel_of(task, candidate, machine), candidate.spec


def drawn(task, device):
    torch.manual_seed(0)
    return [torch.randn(x.shape).half().to(device) for x in task.definition.inputs]


def assert_near(actual, expected):
    assert (actual.double() - expected).norm() < 2e-3 * expected.norm()


def pointers(spec):
    return [a.name for a in spec.arguments if a.role in ("tensor", "address") and not a.window]


def convolved(x, w, **options):
    return F.conv2d(x.double().movedim(3, 1), w.double(), **options).movedim(1, 3)


@pytest.mark.parametrize(
    ("image", "filters", "kernel", "options", "knobs"),
    [
        ((3, 7, 9, 32), 80, 3, {"padding": 1}, {}),
        ((2, 12, 12, 48), 64, 3, {"padding": 1}, {"block_k": 32, "pad_k": True}),
        ((2, 10, 14, 32), 48, 3, {"padding": 1, "stride": 2}, {}),
        ((4, 8, 8, 64), 64, 1, {"stride": 2}, {}),
        ((1, 11, 13, 32), 64, 3, {"padding": 2, "dilation": 2}, {}),
        ((1, 12, 12, 32), 128, 5, {}, {"block_m": 64, "split": 1}),
        ((2, 8, 8, 32), 192, 3, {"padding": 1}, {"block_m": 64, "block_n": 128, "stretch": "n+64"}),
        ((2, 9, 9, 128), 128, 3, {"padding": 1, "groups": 2}, {}),
    ],
)
def test_a_convolution_moves_only_patches(image, filters, kernel, options, knobs, device):
    task = al.tasks.conv2d(*image, filters, kernel, **options)
    whole = {"split": 1} if kernel > 1 else {}
    model, spec = scheduled(task, device, "patch", **whole | knobs)
    assert not pointers(spec)
    x, w = drawn(task, device)
    assert_near(model(x, w), convolved(x, w, **options))


def test_a_patch_stays_in_shared_memory():
    _, spec = scheduled(al.tasks.conv2d(32, 28, 28, 128, 128, 3, padding=1), "cpu", "patch")
    ptx = compile_with_triton(spec, 90).asm["ptx"]
    assert "cp.async.bulk.tensor.4d" in ptx and "ldmatrix" not in ptx


@pytest.mark.parametrize("seed", range(12))
def test_any_schedule_of_any_convolution(seed, device):
    random = Random(seed)
    groups, kernel = random.choice([1, 1, 8]), random.choice([1, 2, 3, 4])
    options = {"stride": random.randint(1 + (kernel == 1), 3), "padding": random.randint(0, 2)}
    widths = [random.choice([2, 4, 8] if groups > 1 else [16, 24, 64, 72]) * groups for _ in "io"]
    image = random.randint(1, 3), random.randint(12, 20), random.randint(12, 20)
    task = al.tasks.conv2d(*image, *widths, kernel, groups=groups, **options)
    machine = machine_for(device, "h100" if device == "cpu" else None)
    space, (x, w) = Space(task.definition, machine.target), drawn(task, device)
    candidate = space.candidate(Schedule(space.sketches[0]), random)
    model = kernel_of(task, candidate, machine)
    assert_near(model(x, w), convolved(x, w, groups=groups, **options))


def test_images_that_an_earlier_call_left_reach_no_result(device):
    body = "a = Conv(x, u); b = Conv<pads=[1, 1, 1, 1]>(a, w); y = Conv(b, v)"
    weights = {"u": normal(32, 3, 1, 1), "w": normal(64, 32, 3, 3) / 16, "v": normal(2, 64, 1, 1)}
    file = model_of(body, {"x": ["n", 3, 6, 10]}, "y", weights)
    program = program_of(file, shapes={"n": (1, 5)}, precision="fp16")
    machine = machine_for(device, "h100" if device == "cpu" else None)
    spaces = [Space(call.definition, machine.target, chained=True) for call in program.calls]
    chosen = [space.candidate(Schedule.of("patch", {"split": 1})) for space in spaces]
    plan = plan_of(program, machine.target, chosen)
    boxes = [
        a.window for x in plan.launches for a in x.spec.arguments if a.window and a.window.middle
    ]
    assert boxes and all(box.may_overrun for box in boxes if box.rows is None)
    model, (u, w, v) = runnable(plan, machine), map(torch.from_numpy, weights.values())
    for batch in 5, 1, 3:
        model(torch.full((5, 3, 6, 10), torch.nan))
        x = torch.randn(batch, 3, 6, 10)
        assert_near(model(x).cpu(), F.conv2d(F.conv2d(F.conv2d(x, u), w, padding=1), v).double())


@pytest.mark.parametrize("groups", [4, 16])
def test_an_infinity_stays_in_its_own_group(groups, device):
    task = al.tasks.conv2d(2, 9, 9, 64, 64, 3, padding=1, groups=16)
    model, spec = scheduled(task, device, "groups", groups=groups, block_m=64)
    assert "tl.dot" in spec.source
    x, w = drawn(task, device)
    assert_near(model(x, w), convolved(x, w, padding=1, groups=16))
    x[1, 4, 4, 5], x[0, 0, 8, 63] = torch.inf, torch.nan
    expected = convolved(x.cpu(), w.cpu(), padding=1, groups=16)
    assert expected.isfinite().float().mean() > 0.99
    torch.testing.assert_close(
        model(x, w).cpu().double(), expected, atol=0.02, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize(("side", "kernel", "stride", "copies"), [(14, 7, 1, 7), (12, 5, 2, 3)])
def test_a_wide_depthwise_window_loads_each_line_once(side, kernel, stride, copies, device):
    options = {"padding": kernel // 2, "stride": stride, "groups": 24}
    task = al.tasks.conv2d(2, 9, side, 24, 24, kernel, **options)
    model, spec = scheduled(task, device, "window", copies=copies)
    assert spec.source.count("tl.load(x_ptr") == (copies - 1) * stride + kernel
    x, w = drawn(task, device)
    assert_near(model(x, w), convolved(x, w, **options))


def test_a_wide_pool_slides_too(device):
    x = placeholder((1, 10, 10, 16), "float16")
    pooled = windows.max_pool(x.transpose(0, 3, 1, 2), kernel_shape=[5, 5], pads=[2] * 4)
    pooled = pooled[0] if isinstance(pooled, tuple | list) else pooled
    task = al.tasks.define([x], pooled.transpose(0, 2, 3, 1))
    model, _ = scheduled(task, device, "window", copies=5)
    (x,) = drawn(task, device)
    expected = F.max_pool2d((-x.abs()).float().movedim(3, 1), 5, 1, 2).movedim(1, 3)
    assert torch.equal(model(-x.abs()).float(), expected)


@pytest.mark.parametrize("descriptors", ["none", "all"])
@pytest.mark.parametrize(("width", "causal"), [(40, False), (80, True), (96, False)])
def test_a_head_is_cut_into_pieces(width, causal, descriptors, device):
    q, k, v = (placeholder((2, 150, 3, width), "float16") for _ in range(3))
    heads = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    y = products.attention(*heads, is_causal=causal)
    task = al.tasks.define(
        [q, k, v], (y[0] if isinstance(y, tuple | list) else y).transpose(0, 2, 1, 3)
    )
    knobs = {"cut_values": True, "cut_k2": True, "block_k": 64, "split": 1}
    model, spec = scheduled(task, device, "stream", descriptors=descriptors, **knobs)
    assert bool(pointers(spec)) == (descriptors == "none")
    inputs = drawn(task, device)
    heads = (x.double().transpose(1, 2) for x in inputs)
    expected = F.scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2)
    assert_near(model(*inputs), expected)


@pytest.mark.parametrize("low", [-1e4, -1e9, -3.4e38, 3e7])
def test_a_fused_exponent_takes_scores_of_any_size(low, device):
    """The first row has `low` on every key, the second on its first block, and the rest nowhere."""
    q, k, v = (placeholder((1, 1, 160, 32), "float16") for _ in range(3))
    mask = placeholder((160, 160), "float32")
    y = products.attention(q, k, v, mask)
    task = al.tasks.define([q, k, v, mask], y[0] if isinstance(y, tuple | list) else y)
    model, _ = scheduled(task, device, "stream", fused_exponent=True, block_k=64, split=1)
    q, k, v, _ = drawn(task, device)
    mask = torch.zeros(160, 160, device=device)
    mask[0], mask[1, :64], q[0, 0, :2] = low, low, 0
    scores = q.double() @ k.double().mT / 32**0.5 + mask
    torch.testing.assert_close(
        model(q, k, v, mask).double(), scores.softmax(-1) @ v.double(), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("residual", ["load", "descriptor"])
@pytest.mark.parametrize(
    "knobs",
    [
        {"block_m": 128, "block_n": 128, "stretch": "m+64", "halve_epilogue": True},
        {"block_m": 64, "block_n": 128, "stretch": "n+32"},
    ],
)
def test_a_stretched_tile_with_a_residual(knobs, residual, device):
    a, b, c = (placeholder(shape, "float16") for shape in [(410, 96), (96, 328), (410, 328)])
    task = al.tasks.define([a, b, c], products.matmul(a, b) + c)
    fixed = {"descriptors": "all", "early_loads": False, "residual": residual, "block_k": 32}
    model, spec = scheduled(task, device, "contract", **knobs, **fixed)
    assert bool(pointers(spec)) == (residual == "load")
    a, b, c = drawn(task, device)
    assert_near(model(a, b, c), a.double() @ b.double() + c)


@pytest.mark.parametrize(("dtype", "fill"), [("int8", -128), ("uint8", 128), ("int16", -2)])
def test_a_narrow_integer_is_padded_with_the_right_number(dtype, fill, device):
    """As a load's `other`, Triton would extend its sign over the elements beside it."""
    x = placeholder((8, 64), dtype)
    padded = al.define.compute((9, 64), lambda i, j: shapes.at_or(x, [i - 1, j], fill))
    model, spec = scheduled(al.tasks.define([x], padded), device, "map", block_n=64, warps=1)
    assert f"other={fill}" not in spec.source
    x = torch.arange(512, device=device).view(8, 64).to(getattr(torch, dtype))
    assert torch.equal(model(x), F.pad(x, (0, 0, 1, 0), value=fill))


@pytest.mark.parametrize("side", [14, 16])
def test_a_box_of_several_lines_is_never_the_left_operand(side, device):
    task = al.tasks.conv2d(1, side, side, 64, 16, 3, padding=1)
    model, spec = scheduled(task, device, "contract", block_m=256, descriptors="all", split=1)
    assert "x_ptr" in pointers(spec)
    x, w = drawn(task, device)
    assert_near(model(x, w), convolved(x, w, padding=1))
