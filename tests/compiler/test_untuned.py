"""What a task gets when nobody has measured it: predictions, and transfer tuning."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

import ansorlite as al
from ansorlite.compiler.database import Database
from ansorlite.compiler.pipeline import pipeline_for
from ansorlite.compiler.untuned import first_choice, unless_it_spills
from ansorlite.cost_model.examples import describe
from ansorlite.cost_model.model import CostModel
from ansorlite.measure.pool import Failure
from ansorlite.plan.log import Log
from ansorlite.plan.records import Record
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.build import build
from ansorlite.sketches.space import Space
from support import stand_ins
from support.building import program_of
from support.graphs import by_onnxruntime, model_of, normal, relative_error

H100 = TARGETS["h100"]


def test_the_first_choice_is_predicted_to_beat_a_thousand_draws_or_nearly():
    model, random = CostModel.on(H100), Random(1)
    for task in al.tasks.matmul(640, 1280, 320), al.tasks.softmax(999, 640):
        space = Space(task.definition, H100)
        chosen = first_choice(model, space)
        assert chosen.schedule == first_choice(model, space).schedule
        others = [chosen, space.candidate(), *(space.sample(random) for _ in range(1000))]
        own, default, *drawn = model.costs([describe(other.nest) for other in others])
        assert own <= min(default, 1.03 * np.min(drawn))


def test_compile_takes_it_where_the_model_was_trained_and_else_the_default():
    x = {"x": normal(128, 192)}
    file = model_of("y = MatMul(x, w)", x, weights={"w": normal(192, 64)})
    (task,) = al.extract_tasks(file, precision="fp16")
    for name, is_default in ("h100", False), ("a100", True):
        space = Space(task.definition, TARGETS[name], chained=True)
        model = al.compile(file, precision="fp16", device="cpu", target=name)
        choice = first_choice(CostModel.on(TARGETS[name]), space)
        assert model.sources == [choice.spec.source]
        assert (choice.schedule == space.candidate().schedule) == is_default
        assert relative_error(model.run(x)["y"], by_onnxruntime(file, x)["y"]) < 2e-3


@pytest.mark.parametrize(("block_n", "spills"), [(256, True), (32, False)])
def test_a_guess_gives_way_to_the_default_only_if_it_spills(monkeypatch, block_n, spills):
    file = model_of("y = MatMul(x, w)", {"x": (256, 2048)}, weights={"w": normal(2048, 256)})
    program = program_of(file, precision="fp16")
    space = Space(program.calls[-1].definition, H100, chained=True)
    knobs = {"block_m": 64, "block_n": block_n, "block_k": 128, "warps": 4, "split": 4}
    guess = space.candidate(space.candidate().schedule.changed(**knobs))
    monkeypatch.setattr(
        "ansorlite.compiler.pipeline.first_choice",
        lambda _, own, near: guess if own.definition == space.definition else own.candidate(),
    )
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", True)
    *_, chosen = pipeline_for("cpu", "h100", None).choose(program).candidates
    assert (build(guess.spec, 90).spilled_bytes > 100) == spills
    assert chosen.schedule == (space.candidate() if spills else guess).schedule


def test_where_neither_the_guess_nor_the_default_fits_another_schedule_is_found():
    space = Space(al.tasks.matmul(256, 256, 256).definition, H100, chained=True)
    guess = first_choice(CostModel.on(H100), space)
    unfit, small = {guess.spec.digest, space.candidate().spec.digest}, build(guess.spec, 90)
    large = replace(small, shared_memory=H100.shared_memory + 1)
    found = unless_it_spills(
        guess, space, lambda specs: {x.digest: large if x.digest in unfit else small for x in specs}
    )
    assert found.spec.digest not in unfit


@pytest.mark.parametrize(("second", "tracks"), [("x2", 2), ("a2", 1)])
def test_short_launches_that_are_independent_get_graph_branches(second, tracks, device):
    layers = ("x", "a0"), ("a0", "a1"), ("a1", "a2"), (second, "b0"), ("b0", "b1"), ("b1", "b2")
    text = "\n".join(f"{y}_ = MatMul({x}, w{y}); {y} = Tanh({y}_)" for x, y in layers)
    inputs, weights = {"x": normal(64, 256)}, {f"w{y}": normal(256, 256) / 16 for _, y in layers}
    inputs |= {"x2": -inputs["x"]} if second == "x2" else {}
    file = model_of(text, inputs, "a2, b2", weights)
    model, wanted = al.compile(file, device=device, target="h100"), by_onnxruntime(file, inputs)
    assert model.executable.packages[0].plan.tracks == tracks
    assert all(relative_error(y, wanted[name]) < 1e-5 for name, y in model.run(inputs).items())


@pytest.mark.parametrize(("second", "tracks"), [("x2", 2), ("a2", 1)])
def test_ranges_get_graph_branches_too(second, tracks):
    layers = ("x", "a0"), ("a0", "a1"), ("a1", "a2"), (second, "b0"), ("b0", "b1"), ("b1", "b2")
    text = "\n".join(f"{y}_ = MatMul({x}, w{y}); {y} = Tanh({y}_)" for x, y in layers)
    weights = {f"w{y}": normal(256, 256) for _, y in layers}
    file = model_of(text, {"x": ["n", 256], "x2": ["n", 256]}, "a2, b2", weights)
    program = program_of(file, shapes={"n": (20, 500)})
    spaces = {each: Space(each, H100, chained=True) for each in program.weights}
    assert Database(H100).choose(program, spaces, Space.candidate).tracks == tracks


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_graph_branches_give_right_answers_with_ranges_and_between_phases(waits):
    layers = ("x", "a0"), ("a0", "a1"), ("a1", "a2"), ("x2", "b0"), ("b0", "b1"), ("b1", "b2")
    text = "\n".join(f"{y}_ = MatMul({x}, w{y}); {y} = Tanh({y}_)" for x, y in layers)
    text += "; d = Sub(a2, b2); y = " + ("Compress<axis=0>(d, keep)" if waits else "Neg(d)")
    weights = {f"w{y}": normal(256, 256) / 16 for _, y in layers}
    shapes = {"x": ["n", 256], "x2": ["n", 256], "z": ["n"]}
    file = model_of(f"s = Relu(z); keep = Cast<to=9>(s); {text}", shapes, "y, s", weights)
    model = al.compile(file, shapes={"n": (20, 500)}, device="cuda")
    assert model.executable.packages[0].plan.tracks > 1
    for n in 20, 500, 77, 78, 20:
        inputs = {"x": normal(n, 256), "x2": -normal(n, 256), "z": normal(n)}
        assert relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"]) < 1e-5


@pytest.mark.parametrize("precision", ["tf32", "fp32"])
def test_a_guess_for_wide_operands_neither_transposes_its_weights_nor_spills(precision):
    x, w = {"x": (32, 128, 28, 28)}, {"w": normal(128, 128, 3, 3), "b": normal(128)}
    layers = ("x", "p"), ("p", "q"), ("q", "y")
    text = [f"{y}0 = Conv<pads=[1,1,1,1]>({x}, w, b)\n{y} = Relu({y}0)" for x, y in layers]
    file = model_of("\n".join(text), x, weights=w)
    for task in al.extract_tasks(file, precision=precision):
        guess = first_choice(CostModel.on(H100), Space(task.definition, H100, chained=True))
        # Hopper's tensor cores read tf32 only along k, and plain threads read along the columns.
        assert guess.schedule.knobs.get("weights_along_k") is not (precision == "fp32")
        assert build(guess.spec, 90).spilled_bytes <= 64


def logged(log, task, times, gpu="another card"):
    """Random schedules with these times; gives the fastest."""
    space, random = Space(task.definition, H100), Random(task.key)
    schedules = [space.sample(random).schedule for _ in times]
    for schedule, time in zip(schedules, times, strict=True):
        log.append(Record(task.definition, schedule, gpu, "triton", str(schedule), "ok", (time,)))
    return schedules[np.argmin(times)]


def test_similar_tasks_are_near_in_shape_and_of_one_kind_and_survive_a_filtered_read(tmp_path):
    log, task = Log(tmp_path / "log"), al.tasks.matmul(256, 256, 256)
    logged(log, al.tasks.softmax(256, 256), [1.0])
    logged(log, al.tasks.matmul(8192, 8192, 8192), [1.0])
    further = logged(log, al.tasks.matmul(512, 512, 256), [3.0, 12.5, 2.5])
    nearest = logged(log, al.tasks.matmul(320, 256, 256), [9.0, 4.0, 10.0])
    logged(log, task, [1.0])
    for each in log, Log(log.path), Log(log.path, tasks={task.key}):
        assert Database(H100, each).transfers(Space(task.definition, H100)) == [nearest, further]


def test_a_search_tries_the_nearest_tasks_best_right_after_the_default(ray, monkeypatch, tmp_path):
    stand_ins.pretend_to_have_a_gpu(monkeypatch)
    log, task = Log(tmp_path / "log"), al.tasks.matmul(64, 64, 64)
    best, space = logged(log, al.tasks.matmul(64, 64, 96), [2.0, 1.0]), Space(task.definition, H100)
    kernel = al.auto_schedule(task, trials=2, log=log.path, device="cpu")
    expected = {str(space.candidate(schedule).schedule) for schedule in (None, best)}
    assert {trial.schedule for trial in kernel.history} == expected


@pytest.mark.parametrize("fate", ["fits", "spills", "hangs"])
def test_a_run_has_its_workers_judge_the_guess_for_a_task_without_trials(monkeypatch, fate):
    task, real = al.tasks.softmax(9999, 200), stand_ins.PretendBuilder.build
    space = Space(task.definition, H100)
    guess = first_choice(CostModel.on(H100), space)
    assert guess.schedule != space.candidate().schedule

    def built(self, spec, *rest):
        binary = real(self, spec, *rest)
        if fate == "fits" or spec.digest != guess.spec.digest:
            return binary
        return replace(binary, spilled_bytes=500) if fate == "spills" else Failure("timeout", "")

    stand_ins.pretend_everything(monkeypatch)
    monkeypatch.setattr(stand_ins.PretendBuilder, "build", built)
    monkeypatch.delattr("ansorlite.compiler.untuned.build_all")
    monkeypatch.setattr("ansorlite.compiler.assembly.check_kernel", lambda *_, **__: None)
    kernel = al.auto_schedule(task, trials=0, device="cpu")
    assert kernel.source == (guess if fate == "fits" else space.candidate()).spec.source
