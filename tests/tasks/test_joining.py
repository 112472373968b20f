"""Concatenations written in place, branches side by side, and fusions across contractions."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.assembly import build_package
from ansorlite.measure.bench import Bench
from ansorlite.runtime.build import build
from ansorlite.runtime.machine import machine_for, open_device
from ansorlite.sketches.space import Space
from ansorlite.tasks import joining
from ansorlite.tasks.task import optional_tasks
from support.building import candidates_with, model_from, plan_of, program_of
from support.graphs import by_onnxruntime, model_of, normal, relative_error

IMAGE = {"x": normal(2, 16, 6, 6)}
WEIGHTS = {
    "u": normal(24, 16, 1, 1) / 4,
    "v": normal(7, 16, 3, 3) / 12,
    "one": normal(1, 16, 1, 1) / 4,
    "w": normal(8, 47, 3, 3) / 20,
    "w31": normal(8, 31, 1, 1) / 6,
    "w39": normal(8, 39, 1, 1) / 6,
    "w25": normal(8, 25, 1, 1) / 5,
    "w24": normal(8, 24, 3, 3) / 15,
    "w12": normal(7, 12, 3, 3) / 10,
    "w48": normal(8, 48, 1, 1) / 7,
    "taps": normal(16, 1, 3, 3) / 3,
    "gain": normal(6),
    "matrix": normal(6, 40),
}
PADS = "pads=[1,1,1,1]"
PIECES = (
    f"c = Conv(x, u); a = Relu(c); b = Conv<{PADS}>(x, v); o = Conv(x, one);"
    f"p = MaxPool<kernel_shape=[3,3], {PADS}>(x);"
)
JOINS = {
    "inception": (f"j = Concat<axis=1>(a, b, p); y = Conv<{PADS}>(j, w)", 4),
    "nested": ("i = Concat<axis=1>(a, b); j = Concat<axis=1>(p, i); y = Conv(j, w)", 4),
    "growing": (
        f"i = Concat<axis=1>(a, b); k = Conv(i, w31); r = Relu(k); m = Conv<{PADS}>(a, w24);"
        "j = Concat<axis=1>(i, r, m); y = Conv(j, w)",
        5,
    ),
    "dense": (
        f"s = AveragePool<kernel_shape=[3,3], {PADS}>(a); i = Concat<axis=1>(s, b); t = Tanh(i);"
        "k = Conv(t, w31); h = Concat<axis=1>(s, b, k); q = Relu(h); m = Conv(q, w39);"
        "j = Concat<axis=1>(s, b, k, m); y = Conv(j, w)",
        6,
    ),
    "a split": (
        f"l, r = Split<axis=1>(a); m = Conv<{PADS}>(r, w12);"
        "j = Concat<axis=1>(l, r, m); y = Conv(j, w31)",
        3,
    ),
    "pools of pools": (
        f"q = MaxPool<kernel_shape=[3,3], {PADS}>(a); j = Concat<axis=1>(a, q); y = Conv(j, w48)",
        3,
    ),
    "one channel": ("j = Concat<axis=1>(a, o); y = Conv(j, w25)", 3),
    "an output": ("y = Concat<axis=1>(b, a, p)", 3),
    "along rows": ("q = Conv(p, u); j = Concat<axis=2>(a, q); y = Conv(j, w24)", 4),
    "a piece twice": ("j = Concat<axis=1>(a, a); y = Conv(j, w48)", 3),
    "with an input": ("j = Concat<axis=1>(a, b, x); y = Conv(j, w)", 4),
    "reversed": ("t = Transpose<perm=[0,1,3,2]>(a); j = Concat<axis=1>(t, b); y = Conv(j, w31)", 3),
}
FUSIONS = {
    "depthwise": f"d = Conv<group=16, {PADS}>(x, taps); r = Relu(d); c = Conv(r, u); y = Relu(c)",
    "linear": "d = Conv<group=16, strides=[2,2]>(x, taps); y = Conv(d, u)",
    "norm": "n = LayerNormalization(x, gain, gain); y = MatMul(n, matrix)",
    "log softmax": "n = LogSoftmax(x); y = MatMul(n, matrix)",
    "into a piece": "s = Sigmoid(x); a = Conv(s, u); b = Conv(x, one); y = Concat<axis=1>(b, a)",
}


def program_and_answer(body):
    file = model_of(body, IMAGE, weights=WEIGHTS)
    return program_of(file, precision="fp16"), by_onnxruntime(file, IMAGE)["y"]


def model_with(program, device, tracks=1, fused=False):
    machine = machine_for(device, None)
    chosen = candidates_with(program, program.alternatives[:fused], machine.target)
    return model_from(
        build_package(plan_of(program, machine.target, chosen, tracks), machine), machine
    )


@pytest.mark.parametrize("name", JOINS)
def test_a_concatenation_of_results_has_no_kernel_of_its_own(name, device):
    body, kernels = JOINS[name]
    program, expected = program_and_answer(PIECES + body)
    model = model_with(program, device)
    assert len(model.sources) == kernels
    assert relative_error(model(IMAGE["x"]), expected) < 3e-3


def test_a_piece_that_writes_over_its_neighbour_is_wrong():
    program, _ = program_and_answer(PIECES + JOINS["inception"][0])
    definition, machine = program.calls[0].definition, machine_for("cpu", "h100")
    spec = Space(definition, machine.target).candidate().spec
    bench = Bench(definition, machine.device)
    assert bench.check(spec, None) is None
    spilling = replace(spec, source=spec.source + "    tl.store(y_ptr + 24, 0.0)\n")
    assert "1 of 3384 elements" in bench.check(spilling, None)


def test_branches_side_by_side_give_the_same_bits_after_saving(device, tmp_path):
    program, _ = program_and_answer(PIECES + JOINS["inception"][0])
    serial = model_with(program, device)
    model_with(program, device, tracks=4).save(tmp_path / "net.ansor")
    parallel = al.load(tmp_path / "net.ansor", device=device)
    assert [slot.track for slot in parallel.executable.package.plan.slots] == [0, 1, 2, 0]
    images = torch.randn(2 if device == "cpu" else 300, 2, 16, 6, 6, device=device)
    expected = [serial(image) for image in images]
    assert torch.equal(torch.stack([parallel(image) for image in images]), torch.stack(expected))
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = parallel(images[0] * 1) + 0
        images[0].copy_(images[1])
        graph.replay()
        assert torch.equal(captured, expected[1])


def test_a_piece_that_is_computed_on_the_way_leaves_the_others_uncopied(device, monkeypatch):
    monkeypatch.setattr(joining, "_LARGE", 1)
    program, expected = program_and_answer(
        PIECES + "t = Tanh(x); j = Concat<axis=1>(a, b, t); y = Conv(j, w)"
    )
    assert [call.definition.part is not None for call in program.calls] == [True] * 3 + [False]
    assert relative_error(model_with(program, device)(IMAGE["x"]), expected) < 3e-3


@pytest.mark.parametrize("name", FUSIONS)
def test_a_product_can_take_over_the_kernel_that_feeds_it(name, device):
    program, expected = program_and_answer(FUSIONS[name])
    model = model_with(program, device, fused=True)
    assert len(model.sources) == len(program.calls) - 1
    assert relative_error(model(IMAGE["x"]), expected) < 3e-3


@pytest.mark.parametrize("name", FUSIONS)
def test_random_schedules_of_a_fusion_are_right(name):
    (fusion,) = optional_tasks(program_and_answer(FUSIONS[name])[0])
    space = Space(fusion.definition, machine_for("cpu", "h100").target, chained=True)
    bench, random = Bench(space.definition, open_device("cpu")), Random(0)
    for spec in (space.sample(random).spec for _ in range(8)):
        assert bench.check_sample(spec, tiles=4) is None, spec.source


def test_a_fusion_can_split_its_reduction(device):
    weights = {"taps": normal(96, 1, 3, 3) / 3, "u": normal(24, 96, 1, 1)}
    body = FUSIONS["depthwise"].replace("16", "96")
    file = model_of(body, {"x": np.zeros((1, 96, 5, 5), np.float32)}, weights=weights)
    (fusion,) = optional_tasks(program_of(file, precision="fp16"))
    machine = machine_for(device, None)
    space = Space(fusion.definition, machine.target)
    spec = space.candidate(space.candidate().schedule.changed(block_k=16, split=3)).spec
    assert spec.grid[1] == 3
    bench = Bench(space.definition, machine.device)
    assert bench.check(spec, build(spec, machine.target.arch)) is None


@pytest.mark.parametrize(
    "body",
    [
        "s = Sigmoid(x); y = Conv(s, v)",  # Each element would be computed for nine windows.
        "n = LogSoftmax(x); m = MatMul(n, matrix); r = ReduceMax<axes=[3]>(n); y = Add(m, r)",
        "c = Conv(x, u); y = Conv(c, w24)",
    ],
)
def test_no_fusion_is_offered_that_repeats_work_or_loses_a_result(body):
    assert not any(each.dropped for each in program_and_answer(body)[0].alternatives)
