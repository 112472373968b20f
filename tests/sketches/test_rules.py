"""The rules are general, and what they print is what the hardware wants."""

import math
import re
from dataclasses import replace
from random import Random

import pytest
import torch

import ansorlite as al
from ansorlite.compiler.assembly import build_package
from ansorlite.frontend.operators.products import attention, matmul
from ansorlite.ir.graph import Program
from ansorlite.measure.bench import Bench
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.build import build, compile_with_triton
from ansorlite.runtime.machine import machine_for, open_device
from ansorlite.sketches.space import Space
from support import zoo
from support.building import plan_of

H100 = TARGETS["h100"]


def kernel(task, chained=False, **knobs):
    space = Space(task.definition, H100, chained=chained)
    candidate = space.candidate(space.candidate().schedule.changed(**knobs))
    assert knobs.items() <= candidate.schedule.knobs.items()
    return candidate.spec


def untuned(task, device):
    machine = machine_for(device, None)
    default = Space(task.definition, machine.target).candidate()
    plan = plan_of(Program.of(task.definition), machine.target, [default])
    return al.Kernel(build_package(plan, machine, chained=False), machine)


def body(spec):
    return spec.source[spec.source.index("def kernel") :]


def ptx(spec):
    return compile_with_triton(spec, 90).asm["ptx"]


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("three_operand_einsum", {"cut_k2": False}),
        ("gated_matmuls", {}),
        ("biased_attention", {"cut_values": False}),
    ],
)
def test_definitions_that_no_operator_has_reach_the_tensor_cores(name, whole):
    spec = kernel(zoo.build(name)[0], **whole)
    assert body(spec).count("tl.dot(") == 2
    assert "wgmma.mma_async" in ptx(spec)


@pytest.mark.parametrize("peel", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(96, 96), (70, 150), (150, 70)])
def test_causal_attention_is_right_in_any_order_and_however_it_is_peeled(
    queries, keys, peel, device
):
    q, k, v = zoo.half(1, 3, queries, 32), zoo.half(1, 3, keys, 32), zoo.half(1, 3, keys, 32)
    definition = al.tasks.define([q, k, v], attention(q, k, v, is_causal=1)[0]).definition
    where = open_device(device)
    target = replace(getattr(where, "target", H100), multiprocessors=3)
    knobs = {"block_m": 32, "block_k": 16, "peel_diagonal": peel, "longest_first": True}
    candidate = Space(definition, target).candidate(Schedule.of("stream", knobs))
    assert knobs.items() <= candidate.schedule.knobs.items()
    assert body(candidate.spec).count("for ") == 1 + peel
    binary = build(candidate.spec, target.arch)
    assert Bench(definition, where).check(candidate.spec, binary) is None


@pytest.mark.parametrize(
    ("keys", "depth", "masked", "least"), [(90, 32, 0, 64), (90, 48, 1, 64), (600, 128, 1, 32)]
)
def test_attention_with_one_query_sums_each_score_at_once_and_in_few_programs(
    keys, depth, masked, least, device
):
    q, k, v = (zoo.half(1, 2, rows, depth) for rows in (1, keys, keys))
    inputs = [q, k, v, *[zoo.half(1, 1, 1, keys)] * masked]
    definition = al.tasks.define(inputs, attention(*inputs)[0]).definition
    where = open_device(device)
    target = replace(getattr(where, "target", H100), multiprocessors=2)
    default = Space(definition, target).candidate()
    tiles = [sweep.tile for sweep in default.nest.sweeps.values()]
    assert [tile.steps for tile in tiles if tile.axes[0].extent == depth] == [1]
    assert min(tile.block for tile in tiles if tile.axes[0].extent == keys) >= least
    assert default.nest.programs <= 4
    binary = build(default.spec, target.arch)
    assert not binary.spilled_bytes
    assert Bench(definition, where).check(default.spec, binary) is None


def test_a_score_that_is_constant_below_the_diagonal_is_scaled_once():
    d, (q, k, v) = al.define, (zoo.single(*shape) for shape in ((64, 16), (16, 256), (256, 16)))
    products = matmul(q, k)

    def score(i, j):
        return d.where(j <= i + 100, 3.0, d.where(j <= i + 100, products[i, j], -math.inf)) * 0.125

    task = al.tasks.define([q, k, v], matmul(d.softmax(d.compute((64, 256), score)), v))
    spec = kernel(task, peel_diagonal=True)
    assert Bench(task.definition, open_device("cpu")).check(spec, None) is None


@pytest.mark.gpu
def test_graphs_of_one_split_kernel_can_be_replayed_at_the_same_time():
    made, stream = untuned(al.tasks.matmul(16, 64, 16384), "cuda"), torch.cuda.Stream()
    assert "atomic_add" in made.source
    with torch.cuda.stream(stream):
        pairs = [
            [torch.randn(s, device="cuda").half() for s in ((16, 16384), (16384, 64))] for _ in "ab"
        ]
        expected = [made(*pair) for pair in pairs]
    graphs, results = [torch.cuda.CUDAGraph() for _ in pairs], []
    for graph, pair in zip(graphs, pairs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            results.append(torch.stack([made(*pair) for _ in range(200)]))
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert all((got == wanted).all() for got, wanted in zip(results, expected, strict=True))


def test_attention_on_the_largest_scores_picks_the_top_key(device):
    q, k, v = (torch.randn(1, 1, 200, 64, device=device) for _ in range(3))
    q, k, v = (q * 1e4).half(), (k * 1e4).half(), v.half()
    got = untuned(al.tasks.attention(1, 1, 200, 64), device)(q, k, v)
    assert torch.equal(got[0, 0], v[0, 0, (q.double() @ k.double().mT)[0, 0].argmax(1)])


@pytest.mark.parametrize("curve", ["erf", "tanh"])
def test_one_plus_a_sigmoid_curve_is_as_exact_as_single_precision(curve, device):
    extremes = torch.tensor([math.inf, 3e38, 1e10, 100, 1e-40, 0, math.nan])
    values = torch.cat([torch.linspace(-12, 12, 50_001), extremes, -extremes]).to(device)
    x = al.define.placeholder(values.shape)
    made = untuned(al.tasks.define([x], 1 + getattr(al.define, curve)(x)), device)
    assert f"one_plus_{curve}" in made.source
    expected = 1 + getattr(torch, curve)(values.double())
    torch.testing.assert_close(made(values).double(), expected, rtol=0, atol=4e-7, equal_nan=True)


@pytest.mark.parametrize("shift", [-40, 0, 30])
@pytest.mark.parametrize("hidden", [-math.inf, -3e38])
def test_blocks_are_skipped_only_behind_a_causal_mask_of_minus_infinity(hidden, shift):
    d = al.define
    q, k, v = zoo.half(70, 16), zoo.half(16, 90), zoo.half(90, 16)
    mask = d.compute((70, 90), lambda i, j: d.where(j <= i + shift, 0.0, hidden))
    weights = d.softmax(matmul(q, k) + mask)
    y = matmul(d.where(d.isnan(weights), 0, weights), v)
    task = al.tasks.define([q, k, v], y, precision="fp16")
    spec = kernel(task, block_m=32, block_k=16)
    assert ("in range(6)" not in body(spec)) == (hidden == -math.inf)
    assert Bench(task.definition, open_device("cpu")).check(spec, build(spec, 90)) is None


def test_a_transposed_convolution_is_a_product_for_each_phase():
    assert "tl.dot(" in body(kernel(zoo.build("transposed_conv")[0]))


def test_attention_makes_one_pass_over_its_keys():
    source = body(kernel(al.tasks.attention(1, 2, 512, 64), block_k=64))
    assert source.count("for ") == 1
    assert source.count("tl.dot(") == 2


@pytest.mark.parametrize("channels", [24, 64])
def test_a_convolution_loads_sixteen_bytes_at_a_time(channels):
    space = Space(al.tasks.conv2d(1, 14, 14, channels, 64, 3, padding=1).definition, H100)
    text = ptx(space.candidate(Schedule.of("contract", {"split": 1})).spec)
    assert "wgmma.mma_async" in text
    assert re.search(r"cp\.async\.cg.*0x10", text)
    assert not re.search(r"ld\.global\.b16", text)


def test_descriptors_move_operands_and_results_with_tma():
    spec = kernel(al.tasks.matmul(200, 256, 264), descriptors="all", split=1)
    assert "tl.load" not in body(spec)
    assert "tl.store" not in body(spec)
    assert "cp.async.bulk.tensor" in ptx(spec)


@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize("name", ["aligned_matmul", "gated_matmuls"])
def test_an_epilogue_in_halves_covers_ragged_columns(name, split):
    task = zoo.build(name)[0]
    knobs = {"block_m": 64, "block_n": 128, "block_k": 32, "descriptors": "all"}
    spec = kernel(task, split=split, halve_epilogue=True, **knobs)
    assert len(re.findall(r"y_blocks.store|tl.store\(y_ptr", body(spec))) == 2
    assert Bench(task.definition, open_device("cpu")).check(spec, build(spec, 90)) is None


def test_a_row_that_fits_is_loaded_once_and_needs_no_loop():
    source = body(kernel(al.tasks.layer_norm(64, 768)))
    assert source.count("tl.load(x_ptr") == 1
    assert "for " not in source


def test_a_shape_that_divides_evenly_needs_no_mask():
    assert "mask" not in body(kernel(al.tasks.matmul(256, 256, 256)))


@pytest.mark.parametrize("name", ["aligned_matmul", "gated_matmuls", "total_of_everything"])
def test_a_split_reduction_is_right_and_leaves_its_counters_ready(name):
    task = zoo.build(name)[0]
    small = {"block_r": 512} if name == "total_of_everything" else {"block_k": 16}
    spec = kernel(task, split=2, **small)
    assert spec.grid[1] == 2
    assert Bench(task.definition, open_device("cpu")).check(spec, None) is None


@pytest.mark.parametrize("name", ["embedding_norm", "aligned_matmul", "depthwise_conv"])
def test_only_weights_are_touched_before_the_previous_kernel_has_ended(name):
    space, random = Space(zoo.build(name)[0].definition, H100, chained=True), Random(0)
    specs = [space.sample(random).spec for _ in range(30)]
    assert any(spec.overlapped for spec in specs)
    for spec in specs:
        assert ("gdc_wait" in spec.source) == spec.overlapped
        ahead = body(spec).split("\n", 1)[1].split("gdc_wait")[0] if spec.overlapped else ""
        assert set(re.findall(r"\b([a-z]+)\d*_(?:ptrs?|blocks)\b", ahead)) <= {"w"}


def test_neighbouring_windows_share_their_loads():
    task = zoo.build("depthwise_conv")[0]
    spec = kernel(task, block_m=2, block_n=32, block_r=1, unroll_r=True, copies=4)
    assert body(spec).count("tl.load(x_ptr") == 3 * (4 + 2)
    assert Bench(task.definition, open_device("cpu")).check(spec, None) is None


@pytest.mark.parametrize("descriptors", ["none", "all"])
@pytest.mark.parametrize("name", ["aligned_matmul", "gated_matmuls", "padded_conv"])
def test_persistent_programs_cover_every_tile(name, descriptors, device):
    where, definition = open_device(device), zoo.build(name)[0].definition
    target = replace(getattr(where, "target", H100), multiprocessors=3)
    knobs = {"block_m": 32, "block_n": 32, "block_k": 256, "split": 1, "persistent": 1}
    knobs |= {"descriptors": descriptors, "overlap": "late", "prefetch": True}
    spec = Space(definition, target, chained=True).candidate(Schedule.of("contract", knobs)).spec
    assert spec.grid == (3, 1)
    assert Bench(definition, where).check(spec, build(spec, target.arch)) is None


@pytest.mark.parametrize("name", ["aligned_matmul", "depthwise_conv", "symbolic_matmul"])
def test_tiles_taken_backwards_cover_the_result(name):
    definition = zoo.build(name)[0].definition
    space = Space(definition, replace(H100, l2_bytes=64, multiprocessors=4), chained=True)
    bench, random = Bench(definition, open_device("cpu")), Random(0)
    for _ in range(3):
        forwards = space.candidate(space.sample(random).schedule.changed(backwards=False))
        backwards = space.candidate(forwards.schedule.changed(backwards=True)).spec
        assert backwards.source != forwards.spec.source or forwards.nest.programs == 1
        assert bench.check_sample(backwards, tiles=40) is None


def test_offsets_past_32_bits_are_computed_in_64():
    x = al.define.placeholder((3, 2**30), "float16")
    large, small = al.tasks.define([x], x + 1), al.tasks.softmax(8, 8)
    assert "tl.cast(tl.program_id(0), tl.int64)" in body(kernel(large))
    assert "int64" not in body(kernel(small))


@pytest.mark.parametrize(("rows", "columns"), [(84, 8192), (3, 65536), (4096, 4096)])
def test_a_tile_that_transposes_reads_whole_sectors(rows, columns):
    x = zoo.half(columns, rows)
    space = Space(al.tasks.define([x], x.transpose(1, 0) + 1).definition, H100)
    for candidate in space.candidate(), *(space.sample(Random(n)) for n in range(20)):
        assert candidate.nest.tiles[0].block >= min(rows, 8)
    plain = Space(al.tasks.define([x], x + 1).definition, H100)
    assert plain.candidate().nest.tiles[0].block == 1
