"""Norms that products finish, and other layouts: what tuning may take, against onnxruntime."""

import warnings
from random import Random

import numpy as np
import pytest

import ansorlite as al
from ansorlite.compiler.database import Choice, Database, switched_calls
from ansorlite.measure.bench import Bench
from ansorlite.plan.launching import PLAIN
from ansorlite.plan.log import Log
from ansorlite.runtime.build import build
from ansorlite.runtime.machine import machine_for, open_device
from ansorlite.sketches.space import Space
from ansorlite.tasks import layout_choices, norm_folds
from ansorlite.tasks.task import optional_tasks
from support.building import candidates_with, plan_of, program_of, runnable
from support.graphs import by_onnxruntime, model_of, normal, relative_error

H100 = machine_for("cpu", "h100").target
WIDTH = 192
NORMS = {
    "operator": "{y} = LayerNormalization({x}, g, b)",
    "spelled out": """{y}m = ReduceMean<axes=[-1]>({x}); {y}d = Sub({x}, {y}m)
        {y}p = Pow({y}d, two); {y}v = ReduceMean<axes=[-1]>({y}p); {y}e = Add({y}v, eps)
        {y}s = Sqrt({y}e); {y}n = Div({y}d, {y}s); {y}g = Mul({y}n, g); {y} = Add({y}g, b)""",
    "rms": """{y}p = Mul({x}, {x}); {y}v = ReduceMean<axes=[-1]>({y}p); {y}e = Add({y}v, eps)
        {y}s = Sqrt({y}e); {y}r = Reciprocal({y}s); {y}n = Mul({x}, {y}r); {y} = Mul(g, {y}n)""",
}
MLP = "h = MatMul(n, up); r = Relu(h); e = Mul(r, two); d = MatMul(e, down)"
#: What follows the product `a`, and the launches that go.
BLOCKS = {
    "norm first": (f"NORM(a, n); {MLP}; y = Add(d, a)", 1),
    "norm last": (f"NORM(a, n); {MLP}; s = Add(d, n); NORM(s, m); y = MatMul(m, w)", 2),
    "stacked": (
        'NORM(a, n); q = MatMul(n, w); k = MatMul(n, v); y = Einsum<equation="bid,bjd->bij">(q, k)',
        1,
    ),
    "gated": (
        "NORM(a, n); h = MatMul(n, up); l, r = Split<axis=2>(h); t = Tanh(l); y = Mul(t, r)",
        1,
    ),
    "first token": ("NORM(a, n); f = Gather<axis=1>(n, zero); y = Gemm<transB=1>(f, w, b)", 1),
}


def network(block, norm="operator", rows=20, offset=0.0, **changes):
    body = BLOCKS[block][0]
    for x, y in ("an", "sm"):
        body = body.replace(f"NORM({x}, {y})", NORMS[norm].format(x=x, y=y))
    inputs = {"x": normal(2, rows, 48)}
    sizes = {"first": (48, WIDTH), "up": (WIDTH, 96), "down": (96, WIDTH)}
    sizes |= dict.fromkeys("wv", (WIDTH, WIDTH))
    weights = {x: normal(*n, seed=seed) / 9 for seed, (x, n) in enumerate(sizes.items())}
    weights |= {"g": 3 * normal(WIDTH, seed=7), "b": normal(WIDTH, seed=8), "zero": np.int64(0)}
    weights |= {"two": np.float32(2), "eps": np.float32(1e-5)}
    weights |= {"offset": np.full(WIDTH, offset, np.float32)} | changes
    body = f"p = MatMul(x, first); a = Add(p, offset); {body}"
    return model_of(body, inputs, weights=weights), inputs


def folds_of(program):
    return [each for each in program.alternatives if each.dropped and len(each.calls) > 1]


def model_with(program, alternatives, device):
    machine = machine_for(device, None)
    chosen = candidates_with(program, alternatives, machine.target)
    return runnable(plan_of(program, machine.target, chosen), machine)


@pytest.mark.parametrize(
    ("block", "norm"),
    [
        *((block, "operator") for block in BLOCKS),
        *(("norm last", x) for x in NORMS if x != "operator"),
    ],
)
def test_a_norm_between_products_needs_no_launch(block, norm, device):
    file, inputs = network(block, norm, offset=2.0)
    program = program_of(file, precision="fp16")
    model = model_with(program, folds_of(program), device)
    assert len(model.sources) == len(program.calls) - BLOCKS[block][1]
    assert relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"]) < 2e-3


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("offset", [30.0, 20_000.0])
def test_a_large_mean_costs_no_more_than_with_the_norm_launched(offset, precision, device):
    first = normal(48, WIDTH) * offset / 270
    file, inputs = network("norm last", offset=offset, first=first, g=30 * normal(WIDTH))
    program, wanted = program_of(file, precision=precision), by_onnxruntime(file, inputs)["y"]
    launched, folded = (
        relative_error(model_with(program, taken, device).run(inputs)["y"], wanted)
        for taken in ((), folds_of(program))
    )
    assert folded != launched
    assert folded < 1.5 * launched  # Just below a power of two, `x` itself rounds that much better.


@pytest.mark.parametrize("offset", [0.0, 0.7, 333.0])
def test_a_constant_row_gives_the_bias_and_nan_stays_in_its_row(offset, device):
    file, inputs = network("norm last", offset=offset)
    inputs["x"][0, :3], inputs["x"][1, 5, 7] = 0, np.nan
    program = program_of(file, precision="fp16")
    got = model_with(program, folds_of(program), device).run(inputs)["y"]
    exact = by_onnxruntime(network("norm last")[0], inputs)["y"]  # An offset changes no norm.
    assert relative_error(got[0, :3], exact[0, :3]) < 2e-3
    assert (np.isnan(got) == np.isnan(exact)).all()


WIDE = {"block_m": 64, "block_n": 128, "descriptors": "all", "early_loads": False}
KNOBS = [
    WIDE | {"halve_epilogue": True, "residual": "descriptor"},
    WIDE | {"stretch": "n+32", "halve_epilogue": True},
    WIDE | {"stretch": "n+64", "persistent": 1},
    {"block_m": 16, "block_n": 128, "block_k": 16, "split": 2, "swap": True},
]


@pytest.mark.parametrize(("block", "run"), [("norm last", 32), ("norm last", 64), ("gated", 64)])
def test_all_kinds_of_schedules_of_a_folded_norm_are_right(block, run, monkeypatch):
    monkeypatch.setattr(norm_folds, "run_length", lambda _: run)
    program, random = program_of(network(block, rows=70)[0], precision="fp16"), Random(run)
    for call in folds_of(program)[0].calls.values():
        space = Space(call.definition, H100, chained=True)
        bench, default = Bench(call.definition, open_device("cpu")), space.candidate()
        assert default.source.count("tl.dot(") == 1, "the moments come from the one accumulator"
        for each in (
            space.sample(random),
            *(space.candidate(default.schedule.changed(**x)) for x in KNOBS),
        ):
            assert bench.check_sample(each.spec, tiles=2) is None, each.source
    assert build(default.spec, H100.arch).cubin


@pytest.mark.parametrize("gain", [np.zeros(WIDTH), np.full(WIDTH, np.inf)])
def test_gains_that_cannot_be_scaled_are_left_in_the_norm(gain):
    file, _ = network("norm first", g=gain.astype(np.float32))
    assert not folds_of(program_of(file, precision="fp16"))


def test_a_folded_model_is_chosen_again_from_its_log_and_saved(device, tmp_path):
    (file, inputs), log = network("norm last"), tmp_path / "log.jsonl"
    program = program_of(file, precision="fp16")
    target = machine_for(device, None).target
    chosen = tuple(candidates_with(program, folds_of(program), target))
    Database(target, Log(log)).add_choice(program, Choice(chosen, (PLAIN,) * len(chosen)), [1.0])
    with warnings.catch_warnings(action="ignore"):  # The log has no trials.
        model = al.compile(file, inputs=inputs, precision="fp16", log=log, device=device)
    plan = model.executable.package.plan
    assert len(plan.launches) == len(program.calls) - 2
    assert set(plan.constants) <= {name for launch in plan.launches for name in launch.inputs}
    model.save(tmp_path / "net.ansor")
    loaded = al.load(tmp_path / "net.ansor", device=device)
    np.testing.assert_array_equal(loaded(inputs["x"]), model(inputs["x"]))


def test_taking_an_alternative_gives_up_those_that_share_a_call():
    program = program_of(network("norm first")[0], precision="fp16")
    (fold,), (fusion,) = folds_of(program), (x for x in program.alternatives if x.repeats_work)
    folded = Choice(tuple(candidates_with(program, [fold], H100)), ())
    plain = {number: program.calls[number] for number in fold.calls}
    assert switched_calls(program, folded, [fold]) == plain
    assert switched_calls(program, folded, [fusion]) == plain | fusion.calls


TURN = "Transpose<perm=[0, 2, 1]>"
LAYOUTS = {
    "token mixing": f"a = MatMul(x, w); s = Softmax(a); t = {TURN}(s); y = MatMul(t, v)",
    "statistics across": f"a = MatMul(x, w); t = {TURN}(a); y = LayerNormalization(t, g)",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_result_may_lie_as_its_reader_wants(name, device, monkeypatch):
    monkeypatch.setattr(layout_choices, "_LARGE", 1)
    inputs, weights = (
        {"x": normal(2, 24, 16)},
        {"w": normal(16, 40), "v": normal(24, 8), "g": normal(24)},
    )
    file = model_of(LAYOUTS[name], inputs, weights=weights)
    program = program_of(file, precision="fp16")
    (turned,) = (each for each in program.alternatives if not each.dropped)
    writer, _ = turned.calls.values()
    assert program.buffers[writer.outputs[0]].shape == (2, 40, 24)
    assert writer.definition.key in {task.key for task in optional_tasks(program)}
    got = model_with(program, [turned], device).run(inputs)["y"]
    assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 2e-3
