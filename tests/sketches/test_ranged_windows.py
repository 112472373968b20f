"""Windows over images whose sides are symbols give onnxruntime's answers, at little extra cost."""

from random import Random

import pytest

from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.build import compile_with_triton
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support.building import plan_of, program_of, runnable
from support.graphs import by_onnxruntime, model_of, normal, relative_error

SIDES = {"h": (1, 12), "w": (1, 12)}


def between_products(window, weights):
    """The window's image and result are then channels-last."""
    weights = weights | {"u": normal(32, 2, 1, 1), "v": normal(2, 32, 2, 1)}
    body = f"a = Conv(x, u); b = {window}; y = Conv<pads=[1, 0, 0, 0]>(b, v)"
    file = model_of(body, {"x": [1, 2, "h", "w"]}, "y", weights)
    return file, program_of(file, shapes=SIDES, precision="fp16")


def convolution(options):
    return between_products(f"Conv<{options}>(a, k)", {"k": normal(32, 32, 3, 3) / 16})


def sources_if_right(file, program, schedule, device):
    machine = machine_for(device, "h100" if device == "cpu" else None)
    spaces = [Space(call.definition, machine.target, chained=True) for call in program.calls]
    plan = plan_of(program, machine.target, [x.candidate(schedule, Random(0)) for x in spaces])
    model = runnable(plan, machine)
    for sides in (12, 12), (5, 7), (9, 1), (1, 2):
        inputs = {"x": normal(1, 2, *sides)}
        assert relative_error(model.run(inputs)["y"], by_onnxruntime(file, inputs)["y"]) < 3e-3
    return "".join(launch.spec.source for launch in plan.launches)


@pytest.mark.parametrize(
    ("options", "knobs"),
    [
        ("pads=[1, 1, 1, 1]", {"block_k": 32, "split": 1}),
        ("pads=[1, 1, 1, 1], strides=[2, 2]", {"block_k": 16, "split": 4}),
        ("pads=[2, 4, 3, 0], dilations=[2, 2]", {"block_k": 32, "split": 2}),
    ],
)
def test_a_convolution_tests_one_word_for_its_padding(options, knobs, device):
    schedule = Schedule.of("contract", knobs | {"block_m": 64, "block_n": 32})
    assert "outside &" in sources_if_right(*convolution(options), schedule, device)


@pytest.mark.parametrize("sketch", ["window", "reduce"])
def test_a_run_of_windows_may_hang_over_the_edge(sketch, device):
    pool = between_products("MaxPool<kernel_shape=[5, 5], pads=[2, 2, 2, 2]>(a)", {})
    knobs = {"copies": 4, "block_m": 16, "block_n": 32, "block_r": 1, "unroll_r": True}
    assert "(n2 - 1) // 4" in sources_if_right(*pool, Schedule.of(sketch, knobs), device)


def test_pixels_take_no_division_each_and_load_in_vectors():
    _, program = convolution("pads=[1, 1, 1, 1]")
    definition = max(program.weights, key=lambda each: each.flops)
    schedule = Schedule.of("contract", {"block_m": 128, "block_k": 32, "descriptors": "none"})
    spec = Space(definition, TARGETS["h100"], chained=True).candidate(schedule).spec
    ptx = compile_with_triton(spec, 90).asm["ptx"]
    assert ptx.count("div.s32") + ptx.count("rem.s32") <= 2
    assert "cp.async.cg" in ptx and "cp.async.ca" not in ptx and "ld.global.b16" not in ptx
