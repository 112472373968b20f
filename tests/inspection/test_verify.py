"""`ansorlite verify`, nodes that are kept in fp32, and masks in fp16."""

import json
import math
import re
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli.main import app
from ansorlite.compiler import pipeline
from ansorlite.compiler.network import open_network
from ansorlite.inspection.verify import examine
from ansorlite.measure.tolerances import errors
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import build_all
from ansorlite.runtime.executables import Planned
from ansorlite.runtime.machine import machine_for
from support.building import plan_of, program_of, runnable, spaces_of
from support.graphs import by_onnxruntime, ints, model_of, normal, relative_error

X = {"x": normal(24, 32)}
LOWEST = np.finfo(np.float32).min


def named(file):
    for node in file.graph.node:
        node.name = f"node {node.output[0]}"
    return file


def layers(first=0.2, second=0.2, third=0.2):
    scales = {"u": first, "v": second, "w": third}
    weights = {name: normal(32, 32, seed=ord(name)) * s for name, s in scales.items()}
    body = "a = MatMul(x, u); b = Relu(a); c = MatMul(b, v); d = Abs(c); y = MatMul(d, w)"
    return named(model_of(body, X, "y", weights))


def examined(file, device="cpu", inputs=None, **options):
    return examine(open_network(file, inputs, **options), pipeline.pipeline_for(device, None, None))


def break_launch(monkeypatch, number, edit):
    """After the check that a GPU gives each kernel, as a fault that only real inputs show."""

    def broken(package, machine, *_):
        steps, plan = list(package.plan.launches), package.plan
        spec = replace(steps[number].spec, source=edit(steps[number].spec.source))
        assert spec != steps[number].spec
        steps[number] = replace(steps[number], spec=spec)
        binaries = package.binaries and package.binaries | build_all([spec], plan.target.arch)
        return Planned(Package(replace(plan, launches=tuple(steps)), binaries), machine)

    monkeypatch.setattr(pipeline, "Planned", broken)


def test_a_right_network_agrees_and_repeats_itself(device):
    verdict = examined(layers(), device, precision="fp16")
    assert (verdict.agrees, verdict.repeatable, verdict.first) == (True, True, None)
    assert 1e-5 < verdict.outputs[0].error < 2e-3


def test_a_wrong_kernel_is_named_although_its_tensor_is_no_output(monkeypatch, device):
    break_launch(monkeypatch, 1, lambda source: source.replace("tl.abs(", "tl.abs(0.1 + "))
    verdict = examined(layers(), device)
    first = verdict.first
    assert not verdict.agrees
    assert (first.tensor, first.node, first.operator, first.cause) == (
        "d",
        "node d",
        "Abs",
        "kernel",
    )
    assert (first.launch, first.fused_nodes) == (1, ("node c", "node d"))


@pytest.mark.parametrize("number", range(4))
def test_tensors_are_found_in_any_layout_and_inside_others(number, monkeypatch):
    """Channels last with a folded norm, two pieces of a concatenation, and a merged product."""
    body = """a = Conv(x, u); b = BatchNormalization(a, g, g, g, g); c = Conv(b, v); d = Conv(b, w)
    e = Concat<axis=1>(c, d); f = Reshape(e, rows); q = MatMul(f, m); k = MatMul(f, n)
    t = Transpose(k); y = MatMul(q, t)"""
    sizes = {"u": (8, 3, 3, 3), "v": (4, 8, 1, 1), "w": (6, 8, 1, 1), "m": (16, 12), "n": (16, 12)}
    weights = {name: normal(*shape, seed=ord(name)) for name, shape in sizes.items()}
    weights |= {"g": 1 + normal(8) ** 2, "rows": ints(10, 16)}
    file = named(model_of(body, {"x": [1, 3, 6, 6]}, "y", weights))
    break_launch(monkeypatch, number, lambda s: re.sub(r"(tl\.store\(.*\), )", r"\g<1>2 * ", s))
    first = examined(file).first
    assert (first.launch, first.tensor, first.cause) == (number, "bcdq"[number], "kernel")


def test_a_fault_that_only_a_whole_run_has_is_not_blamed_on_a_tensor(monkeypatch):
    monkeypatch.setattr(
        "ansorlite.plan.plan.assign_offsets", lambda blocks: dict.fromkeys(blocks, 0)
    )
    body = "a = MatMul(x, u); b = MatMul(a, u); c = MatMul(b, u); y = Add(a, c)"
    verdict = examined(model_of(body, X, "y", {"u": normal(32, 32)}))
    assert (verdict.agrees, verdict.first) == (False, None)
    assert "share memory" in verdict.note


def test_other_bits_on_a_second_run_are_a_failure(monkeypatch):
    run, nudges = Planned.run_once, iter([0, 1e-6])
    monkeypatch.setattr(
        Planned, "run_once", lambda *a: {"y": run(*a)["y"] + np.float32(next(nudges))}
    )
    verdict = examined(layers())
    assert (verdict.agrees, verdict.repeatable, verdict.outputs[0].agrees) == (False, False, True)


def test_split_reductions_on_several_tracks_give_the_same_bits_every_time(device):
    inputs = {"x": normal(16, 2048)}
    weights = {"u": normal(2048, 32), "v": normal(2048, 16)}
    file = model_of("y = MatMul(x, u); z = MatMul(x, v)", inputs, "y, z", weights)
    program = program_of(file, precision="fp16")
    machine = machine_for(device, None)
    spaces = spaces_of(program, machine.target).values()
    chosen = [space.candidate(space.candidate().schedule.changed(split=4)) for space in spaces]
    assert all(candidate.spec.grid[1] == 4 for candidate in chosen)
    plan = plan_of(program, machine.target, chosen, tracks=2)
    model = runnable(plan, machine)
    runs = [model.run(inputs) for _ in range(500 if machine.has_gpu else 3)]
    assert len({run["y"].tobytes() + run["z"].tobytes() for run in runs}) == 1
    assert relative_error(runs[0]["y"], inputs["x"] @ weights["u"]) < 1e-3


@pytest.mark.parametrize(
    ("file", "inputs", "node", "keep"),
    [
        (layers(1, 100, 1e-4), {"x": X["x"] * 100}, "node d", ("node d",)),
        (layers(200, 0.2, 1e-4), {"x": X["x"] * 100}, "node b", ("node b", "node d")),
        (layers(1e-4), {"x": X["x"] * 1e5}, "node b", ("node a",)),
    ],
    ids=["a result", "two results", "an input"],
)
def test_an_overflow_names_the_nodes_to_keep_and_keeping_them_cures_it(
    file, inputs, node, keep, device
):
    first = examined(file, device, inputs, precision="fp16").first
    assert (first.cause, first.node, first.keep_fp32) == ("overflow", node, keep)
    assert examined(file, device, inputs, precision="fp16", keep_fp32=keep).agrees


def test_only_what_a_kept_node_touches_is_widened():
    calls = program_of(layers(), precision="fp16", keep_fp32=["node a"]).calls
    found = [(c.definition.precision, *(x.dtype[-2:] for x in c.definition.inputs)) for c in calls]
    assert found == [("fp32", "32", "32"), ("fp32", "32", "16"), ("fp16", "16", "16")]
    with pytest.raises(al.Error, match=r"keep_fp32 has \['node_a'\].*'node a'"):
        open_network(layers(), keep_fp32=["node_a"])
    with pytest.raises(al.Error, match="must be a list"):
        open_network(layers(), keep_fp32="node a")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "masking",
    [
        "t = Add(s, table)",
        "t = Where(shown, s, lowest)",
        "k = Sub(one, mask); m = Mul(k, lowest); t = Add(s, m)",
        "k = Sub(one, mask); m = Mul(k, lowest); n = Max(m, table); t = Add(s, n)",
        "t = Add(s, given)",
    ],
)
def test_the_lowest_fp32_in_a_mask_survives(masking, precision, device):
    """A row that is all masked is uniform. With -inf in the mask's place it would be NaN."""
    shown = np.tril(np.ones((24, 24), bool), -1)
    table = np.where(shown, 0, LOWEST).astype(np.float32)
    inputs = X | {"shown": shown, "mask": shown.astype(np.float32), "given": table}
    weights = {"table": table, "lowest": LOWEST, "one": np.float32(1), "u": normal(32, 24) / 6}
    body = f"s = MatMul(x, u); {masking}; p = Softmax(t); y = MatMul(p, x)"
    for outputs in "y", "y, p":
        file = model_of(body, inputs, outputs, weights)
        got = al.compile(file, precision=precision, device=device).run(inputs)["y"]
        assert relative_error(got, by_onnxruntime(file, inputs)["y"]) < 1e-2
        np.testing.assert_allclose(got[0], X["x"].mean(0), atol=0.01)


def test_neither_a_mask_value_nor_a_large_tensor_hides_one_wrong_element():
    right = normal(1000, 1000)
    right[0, 0] = LOWEST
    assert errors(right, right) == (0, 0)
    wrong = right.copy()
    wrong[5, 5] += 1
    error, worst = errors(wrong, right)
    assert error == pytest.approx(1e-3, rel=0.01)
    assert worst > 0.2
    for fault in -np.inf, np.nan:
        wrong[0, 0] = fault
        assert errors(wrong, right) == (math.inf, math.inf)


def test_a_network_whose_shapes_depend_on_values_is_compared_on_given_inputs():
    inputs = X | {"shape": ints(48, 16)}
    file = model_of("a = Reshape(x, shape); y = Softmax(a)", inputs)
    assert examined(file, inputs=inputs).agrees
    with pytest.raises(al.Error, match="give sample inputs"):
        examined(file)


def test_the_command_exits_with_3_and_advises_flags_that_work(tmp_path):
    file = layers(100, 100, 1e-4)
    file.graph.node[3].name = "-[bold]it's $d"
    file.graph.node[2].name = "\x1b[2J"
    onnx.save(file, path := tmp_path / "net.onnx")

    def run(*flags):
        line = ["verify", str(path), "--precision", "fp16", "--device", "cpu", *flags]
        return CliRunner().invoke(app, line, catch_exceptions=False)

    failed = run()
    assert failed.exit_code == 3
    assert "tensor 'd' of Abs node \"-[bold]it's $d\"" in failed.stdout
    assert "\x1b" not in failed.stdout
    cured = run(*shlex.split(failed.stdout.rpartition(", or: ")[2]), "--json")
    assert (cured.exit_code, json.loads(cured.stdout)["agrees"]) == (0, True)
    first, other = (json.loads(run("--json", "--seed", seed).stdout)["first"] for seed in "12")
    assert (first["cause"], first["error"]) == ("overflow", None)
    assert first["detail"] != other["detail"]
