"""The reference agrees with PyTorch, and the check catches small faults."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import ansorlite as al
from ansorlite.frontend.operators.products import matmul
from ansorlite.measure import reference
from ansorlite.measure.bench import Bench
from ansorlite.measure.oracle import Oracle
from ansorlite.measure.samples import sample_inputs
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.machine import open_device
from ansorlite.sketches.space import Space
from support import zoo

CPU = torch.device("cpu")


@pytest.mark.parametrize("chunk", [1 << 25, 2000])
@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_reference_agrees_with_pytorch_whole_and_in_chunks(name, chunk, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK", chunk)
    task, oracle = zoo.build(name)
    sizes = {symbol.name: symbol.high - 1 for symbol in task.definition.symbols}
    inputs = sample_inputs(task.definition, sizes, CPU)
    expected = oracle(*(x.double() if x.is_floating_point() else x.long() for x in inputs))
    got = reference.evaluate(task.definition, inputs, sizes, CPU)
    wanted = list(expected) if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close(got, wanted, rtol=1e-6, atol=1e-6)


def test_a_chunks_temporaries_are_freed_without_the_garbage_collector(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK", 64)
    x, held = al.define.placeholder([512], "float32"), []
    definition = al.tasks.define([x], al.define.compute([512], lambda n: x[n] * 3 > 1)).definition

    def note(_, compute, *operands):
        assert not any(each() is not None for each in held)
        held.extend(map(weakref.ref, operands))
        return compute(*operands)

    gc.disable()
    try:
        reference.evaluate(definition, [torch.ones(512)], {}, CPU, at_step=note)
    finally:
        gc.enable()
    assert len(held) == 2 * 8


def test_inputs_are_shaken_only_for_an_element_that_needs_an_excuse(monkeypatch):
    x, calls = al.define.placeholder([3], "float32"), []
    definition = al.tasks.define([x], al.define.compute([3], lambda n: x[n] * 3 > 1)).definition
    evaluate = lambda *given: calls.append(1) or reference.evaluate(*given)  # noqa: E731
    monkeypatch.setattr("ansorlite.measure.oracle.evaluate", evaluate)
    oracle = Oracle(definition, CPU, inputs=[torch.tensor([0, 1 / 3, 1])])
    assert oracle.complaint([torch.tensor([False, True, True])]) is None and len(calls) == 1
    assert oracle.complaint([torch.tensor([False, False, True])]) is None
    assert "element 2" in oracle.complaint([torch.tensor([False, False, False])])


@pytest.mark.parametrize("function", ["sin", "cos"])
@pytest.mark.parametrize(("scale", "terms"), [(100, 1), (10_000, 1), (100, 16)])
def test_the_last_bits_of_a_quotient_may_be_magnified_but_nothing_else(function, scale, terms):
    x, w = (al.define.placeholder([4096, terms], "float32") for _ in range(2))
    waves = getattr(al.define, function)(x / w * scale)
    v = al.define.placeholder([terms, 1], "float32")
    ends = ([x, w], waves) if terms == 1 else ([x, w, v], matmul(waves, v))
    oracle = Oracle(al.tasks.define(*ends).definition, CPU)
    torch.manual_seed(0)
    quotient = (oracle.inputs[0] / oracle.inputs[1]).view(torch.int32)
    angles = (quotient + torch.randint_like(quotient, -2, 3)).view(torch.float32) * scale
    got = getattr(torch, function)(angles)
    got = got @ oracle.inputs[2] if terms > 1 else got
    assert oracle.complaint([got]) is None
    got[angles.abs().amax(1).argmin()] += 1e-4 if terms == 1 else 1e-2
    assert oracle.complaint([got]).startswith("1 of 4096 elements")


def test_an_exponential_magnifies_them_too():
    x, w = (al.define.placeholder([4096], "float32") for _ in range(2))
    given = [torch.linspace(1, 3, 4096) * 87, torch.linspace(1, 3, 4096) * 1.003]
    oracle = Oracle(al.tasks.define([x, w], al.define.exp(x / w)).definition, CPU, inputs=given)
    got = ((given[0] / given[1]).view(torch.int32) + 2).view(torch.float32).exp()
    assert oracle.complaint([got]) is None
    assert oracle.complaint([got * 1.0002]).startswith("4096 of")


def test_the_right_answers_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        held = weakref.ref(Oracle(al.tasks.softmax(4, 8).definition, CPU))
        assert held() is None
    finally:
        gc.enable()


def test_one_wrong_or_unwritten_element_is_caught():
    oracle = Oracle(al.tasks.matmul(64, 64, 512).definition, CPU)
    a, b = oracle.inputs
    right = (a.float() @ b.float()).half()
    assert oracle.complaint([right]) is None
    for fault in right[5, 7] + 0.03, torch.nan:
        wrong = right.clone()
        wrong[5, 7] = fault
        assert "1 of 4096 elements" in oracle.complaint([wrong])
    assert "4096 of 4096" in oracle.complaint(oracle.poisoned_outputs())


def test_one_dropped_term_of_a_long_sum_is_caught():
    oracle = Oracle(al.tasks.matmul(32, 32, 4608).definition, CPU)
    a, b = (x.float() for x in oracle.inputs)
    assert oracle.complaint([(a[:, :-1] @ b[:-1]).half()])


def test_the_reference_takes_unsigned_constants_beyond_the_signed_range():
    x = al.define.placeholder((4,), "uint64")
    definition = al.tasks.define([x], al.define.where(x > 99, -1, x)).definition
    spec = Space(definition, TARGETS["h100"]).candidate().spec
    assert Bench(definition, open_device("cpu")).check(spec, None) is None


def test_inputs_are_made_positive_where_the_answers_would_be_nan():
    x = al.define.placeholder((40,))
    assert Oracle(al.tasks.define([x], al.define.log(x)).definition, CPU).inputs[0].min() > 0


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("tl.load(x_ptr + ", "tl.load(x_ptr + 9 + ", "reads outside its tensors"),
        ("tl.store(y_ptr + ", "tl.store(y_ptr - 1 + ", "writes outside its tensors"),
        ("tl.exp(", "tl.exp(1.01 * ", "are wrong"),
    ],
)
def test_the_interpreter_catches_a_broken_kernel(old, new, complaint):
    definition = al.tasks.softmax(6, 50, dtype="float32").definition
    spec = Space(definition, TARGETS["h100"]).candidate().spec
    assert old in spec.source
    broken = replace(spec, source=spec.source.replace(old, new))
    assert complaint in Bench(definition, open_device("cpu")).check_sample(broken, tiles=4)


def test_results_next_to_a_step_may_fall_either_way_but_no_others():
    a, b = al.define.placeholder((256, 128)), al.define.placeholder((128, 256))
    oracle = Oracle(al.tasks.define([a, b], matmul(a, b) > 0, precision="fp16").definition, CPU)
    product = torch.matmul(*(x.half().float() for x in oracle.inputs))
    assert oracle.complaint([product > 0]) is None
    assert oracle.complaint([product > 0.05])


def test_a_float_mask_is_drawn_as_zeros_and_ones_so_that_every_element_is_checked():
    x, mask = al.define.placeholder((24, 24)), al.define.placeholder((24, 24))
    lowest = torch.finfo(torch.float32).min
    scores = al.define.where(x > 9, 0, x) + (1 - mask) * lowest
    oracle = Oracle(al.tasks.define([x, mask], al.define.softmax(scores)).definition, CPU)
    right = (oracle.inputs[0] + (1 - oracle.inputs[1]) * lowest).softmax(-1)
    assert oracle.complaint([right]) is None
    assert oracle.complaint([right + 0.01]).startswith("576 of 576")


def test_only_elements_that_overflow_single_precision_on_the_way_are_excused():
    x = al.define.placeholder((500,))
    oracle = Oracle(al.tasks.define([x], al.define.log(al.define.exp(x * x * 20))).definition, CPU)
    single = (oracle.inputs[0] ** 2 * 20).exp().log()
    assert single.isinf().any() and oracle.complaint([single]) is None
    assert oracle.complaint([single + 1]).startswith(f"{single.isfinite().sum()} of 500")


def test_a_tensor_that_is_judged_in_pieces_is_judged_the_same(monkeypatch):
    definition = al.tasks.matmul(20, 30, 16).definition
    whole = Oracle(definition, CPU)
    monkeypatch.setattr("ansorlite.measure.oracle._PIECE", 64)
    pieces, y = Oracle(definition, CPU), torch.matmul(*(x.float() for x in whole.inputs))
    assert pieces.complaint([y]) is None
    y[5, 7] += 1
    y[19, 29] += 1
    assert pieces.complaint([y]).startswith("2 of 600 elements of output 0 are wrong; element 157")
    assert pieces.complaint(pieces.poisoned_outputs()).startswith("600 of 600")
    torch.testing.assert_close(pieces._expected[0].tolerance, whole._expected[0].tolerance)
