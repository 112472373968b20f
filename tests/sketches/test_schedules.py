"""Whatever the schedule, a kernel gives the reference's answers and stays within its tensors."""

from random import Random

import pytest

from ansorlite.measure.bench import Bench
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import INTERPRETER, TARGETS
from ansorlite.runtime.build import build
from ansorlite.runtime.machine import open_device
from ansorlite.sketches.space import Space
from support import zoo

H100 = TARGETS["h100"]


def candidates(name, count, target=H100):
    space, random = Space(zoo.build(name)[0].definition, target, chained=True), Random(name)
    return [space.candidate(), *(space.sample(random) for _ in range(count))]


@pytest.mark.parametrize("name", zoo.NAMES)
def test_random_schedules_are_right_in_the_interpreter(name):
    bench = Bench(zoo.build(name)[0].definition, open_device("cpu"))
    for candidate in candidates(name, 0, INTERPRETER) + candidates(name, 6):
        assert bench.check_sample(candidate.spec, tiles=6) is None, candidate.spec.source


@pytest.mark.parametrize("name", zoo.NAMES)
def test_schedules_compile_for_sm_90_and_the_default_fits(name):
    default, other = (build(candidate.spec, 90) for candidate in candidates(name, 1))
    assert default.misfit(H100) is None
    assert other.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("target", ["a100", "l4", "h100", "b200"])
@pytest.mark.parametrize(
    "name",
    [
        "aligned_matmul",
        "padded_conv",
        "depthwise_conv",
        "biased_attention",
        "causal_grouped_attention",
        "embedding_norm",
    ],
)
def test_each_architecture_gets_only_what_it_has(name, target):
    gpu = TARGETS[target]
    default, *others = candidates(name, 20, gpu)
    assert build(default.spec, gpu.arch).misfit(gpu) is None
    richest = max(others, key=lambda c: ("_blocks" in c.spec.source, "gdc_wait" in c.spec.source))
    assert build(richest.spec, gpu.arch).arch == gpu.arch
    sources = "".join(candidate.spec.source for candidate in others)
    assert ("gdc_wait" in sources) == (gpu.arch >= 90)
    assert gpu.arch >= 90 or "_blocks" not in sources


@pytest.mark.gpu
@pytest.mark.parametrize("name", zoo.NAMES)
def test_random_schedules_are_right_on_the_gpu(name):
    """Triton miscompiles a kernel now and then, and 3.6 does so to one of these.

    Such a kernel is right in the interpreter, and on the GPU wrong in the same way every time.
    """
    gpu, definition = open_device("cuda"), zoo.build(name)[0].definition
    bench, verdicts = Bench(definition, gpu), []
    for spec in (candidate.spec for candidate in candidates(name, 5, gpu.target)):
        binary = build(spec, gpu.target.arch)
        if binary.misfit(gpu.target) is None:
            verdicts.append(bench.check(spec, binary))
            assert bench.check(spec, binary) == verdicts[-1], spec.source
            if verdicts[-1] is not None:
                assert Bench(definition, open_device("cpu")).check(spec, None) is None, spec.source
    assert verdicts[0] is None
    assert sum(verdict is not None for verdict in verdicts) <= 1


def test_an_answer_that_is_not_legal_falls_to_the_nearest():
    space = Space(zoo.build("odd_matmul")[0].definition, H100)
    old = Schedule.of("retired sketch", {"block_m": 4096, "block_n": 30, "gone": 1, "warps": "x"})
    legal = space.candidate(old).schedule
    assert legal.sketch == "contract"
    assert (legal.knobs["block_m"], legal.knobs["block_n"], legal.knobs["warps"]) == (64, 32, 4)
    assert "gone" not in legal.knobs


@pytest.mark.parametrize("name", zoo.NAMES)
def test_recorded_answers_give_the_same_kernel_again(name):
    space = Space(zoo.build(name)[0].definition, H100, chained=True)
    for candidate in candidates(name, 2):
        assert space.candidate(candidate.schedule).spec.digest == candidate.spec.digest
