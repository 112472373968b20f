"""One model for every size in a range."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
import pytest

import ansorlite as al
from ansorlite.ir.expr import TRUE, less, within
from ansorlite.ir.extents import own_sizes
from ansorlite.ir.index import Axis, Symbol
from ansorlite.measure.bench import Bench
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.interpreter import Interpreter
from ansorlite.search.probe_shapes import probe_shapes
from ansorlite.sketches.lowering import lower
from ansorlite.sketches.printer import print_kernel
from ansorlite.sketches.space import Space
from ansorlite.tasks import networks
from support.building import program_of
from support.graphs import by_onnxruntime, ints, launches_of, model_of, normal, relative_error
from support.stand_ins import pretend_everything

LAYER = model_of(
    "h = MatMul(x, w); r = Relu(h); y = Softmax(r); m = ReduceMean <axes = [1]> (y)",
    {"x": ["batch", "sequence", 16]},
    "y, m",
    {"w": normal(16, 512)},
)
RANGES = {"batch": (1, 8), "sequence": (1, 40)}


def assert_right(model, file, inputs, tolerance=2e-5):
    got = model.run(inputs)
    for name, wanted in by_onnxruntime(file, inputs).items():
        np.testing.assert_allclose(got[name], wanted, tolerance, tolerance, strict=True)


def forbid_compiling(monkeypatch):
    for name in (
        "compiler.pipeline.Pipeline.choose",
        "runtime.build.build",
        "sketches.space.Space.candidate",
    ):
        monkeypatch.setattr(f"ansorlite.{name}", None)


def test_a_saved_model_serves_every_size_without_compiling(device, tmp_path, monkeypatch):
    al.compile(LAYER, shapes=RANGES, device=device).save(tmp_path / "m.ansor")
    model = al.load(tmp_path / "m.ansor", device=device)
    forbid_compiling(monkeypatch)
    for batch, sequence in (1, 1), (8, 40), (3, 11), (4, 8), (1, 33), (8, 1):
        assert_right(model, LAYER, {"x": normal(batch, sequence, 16)})


@pytest.mark.parametrize("ranges", [RANGES, {"batch": (0, 70), "sequence": (3, 300)}])
def test_at_any_size_exactly_one_call_writes_each_result(ranges):
    program = program_of(LAYER, shapes=ranges)
    results = sorted({call.outputs for call in program.calls})
    assert len(program.calls) > len(results)
    for pair in itertools.product(*(range(a, b + 1, b // 40 + 1) for a, b in ranges.values())):
        sizes = dict(zip(ranges, pair, strict=True))
        assert sorted(call.outputs for call in program.calls if call.runs_at(sizes)) == results


def test_a_task_is_the_same_whatever_the_file_calls_its_dimensions():
    files = [model_of("y = Softmax(x)", {"x": [name, 8]}) for name in ("a", "unk__1/b")]
    first, second = (al.extract_tasks(f, shapes={"x": [(1, 9), 8]}) for f in files)
    assert [task.key for task in first] == [task.key for task in second]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((9, 3, 16), "'batch' of 'x' is 9, outside its range of 1 to 8"),
        ((2, 0, 16), "'sequence' of 'x' is 0, outside its range of 1 to 40"),
        ((2, 3, 15), r"must have the shape \[2, 3, 16\]"),
        ((16,), r"must have the shape \[batch, sequence, 16\]"),
    ],
)
def test_a_size_out_of_range_is_a_clear_error(shape, message):
    model = al.compile(LAYER, shapes=RANGES, device="cpu")
    with pytest.raises(al.Error, match=message):
        model(normal(*shape))


def test_a_range_may_start_at_zero(device):
    body = "j = Concat <axis = 1> (past, x); y = Relu(j); s = ReduceSum(past, one)"
    file = model_of(body, {"past": [1, "old", 6], "x": [1, "new", 6]}, "y, s", {"one": ints(1)})
    model = al.compile(file, shapes={"old": (0, 9), "new": (0, 4)}, device=device)
    for old, new in (0, 0), (0, 3), (9, 0), (5, 4):
        assert_right(model, file, {"past": normal(1, old, 6), "x": normal(1, new, 6, seed=1)})
    for launch in launches_of(model):
        assert Bench(launch.definition, Interpreter()).check(launch.spec, None) is None


def test_a_dimension_may_be_the_sum_of_two():
    shapes = {"past": ["old", 2], "x": ["new", 2], "mask": ["old + new", 1]}
    file = model_of("j = Concat <axis = 0> (past, x); y = Mul(j, mask)", shapes)
    for given in {"old": (0, 5), "new": (1, 3)}, {"old": (0, 5), "new": 2}, {"old": (0, 5)}:
        model = al.compile(file, shapes=given, device="cpu")
        for old in 0, 1, 5:
            inputs = {"past": normal(old, 2), "x": normal(2, 2), "mask": normal(old + 2, 1)}
            assert_right(model, file, inputs)
        assert len(model.executable.packages) == 1


def test_sample_inputs_fix_only_what_has_no_range():
    inputs = {"x": normal(2, 5, 16)}
    model = al.compile(LAYER, inputs=inputs, shapes={"batch": (1, 8)}, device="cpu")
    assert_right(model, LAYER, {"x": normal(7, 5, 16)})
    with pytest.raises(al.Error, match=r"must have the shape \[7, 5, 16\]"):
        model(normal(7, 6, 16))


def test_what_differs_between_sizes_is_compiled_for_each_with_a_warning():
    body = "n = Shape<end=1>(x); axis = Mod(n, two); y = Unsqueeze(x, axis)"
    file = model_of(body, {"x": ["n", 4]}, weights={"two": np.int64([2])})
    with pytest.warns(UserWarning, match="each new size will be (?s:compiled.*axes must be known)"):
        model = al.compile(file, shapes={"n": (1, 6)}, device="cpu")
    for n in 1, 2, 6:
        assert_right(model, file, {"x": normal(n, 4)})
    with pytest.raises(al.Error, match="outside its range of 1 to 6"):
        model(normal(7, 4))
    with pytest.raises(al.Error, match="one set of kernels cannot serve the ranges"):
        al.tune_network(file, shapes={"n": (1, 6)}, device="cpu")


def test_a_fault_of_the_file_is_not_blamed_on_its_ranges():
    file = model_of("y = MatMul(x, w)", {"x": ["n", 4]}, weights={"w": normal(5, 3)})
    with pytest.raises(al.Error, match=r"^cannot compile 1 node"):
        al.compile(file, shapes={"n": (1, 6)}, device="cpu")


def test_a_kernel_that_is_right_only_at_the_highest_size_is_caught():
    file = model_of("y = ReduceMean <axes = [0]> (x)", {"x": ["n", 4]})
    (launch,) = launches_of(al.compile(file, shapes={"n": (5, 8)}, device="cpu"))
    load = "tl.load(size_n_ptr)"
    broken = replace(launch.spec, source=launch.spec.source.replace(load, f"{load} // 8 * 8"))
    bench = Bench(launch.definition, Interpreter())
    assert bench.check(launch.spec, None) is None
    assert "at the sizes {'n': 7}" in bench.check(broken, None)
    assert "at the sizes {'n': 7}" in bench.check_sample(broken, 4)


def test_a_profile_shows_the_launches_and_work_of_its_inputs():
    model = al.compile(LAYER, shapes=RANGES, device="cpu")
    fixed = al.compile(LAYER, shapes={"batch": 2, "sequence": 3}, device="cpu").profile()
    small, large = model.profile({"x": normal(2, 3, 16)}), model.profile()
    assert small.kernels[0].flops == fixed.kernels[0].flops
    assert large.kernels[0].flops * 6 == fixed.kernels[0].flops * 320
    assert all(model.kernels[row.launch].nodes == list(row.nodes) for row in large.kernels)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_transformer_serves_batches_and_lengths(name, device):
    small = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
    small |= {"intermediate_size": 64} if name == "bert" else {"bos_token_id": 0, "eos_token_id": 0}
    file = networks.NETWORKS[name](3, 9, **small).to_onnx(dimensions=["batch", "sequence"])
    with warnings.catch_warnings(action="error"):
        model = al.compile(file, shapes={"batch": (1, 64), "sequence": (1, 512)}, device=device)
    for batch, sequence in (1, 1), (2, 17), (5, 70):
        mask = np.arange(sequence) <= np.arange(batch)[:, None] + sequence // 2
        ids = np.random.default_rng(0).integers(50, size=(batch, sequence))
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        assert_right(model, file, inputs, 1e-4)


@pytest.mark.parametrize(("highest", "top"), [(8400, (4097, 8400)), (9000, (8193, 9000))])
def test_a_sliver_above_a_power_of_two_gets_no_bucket_of_its_own(highest, top):
    file = model_of("y = MatMul(x, w)", {"x": ["n", 512]}, weights={"w": normal(512, 512)})
    last = program_of(file, shapes={"n": (1025, highest)}).calls[-1]
    assert [(x.low, x.high) for x in last.definition.symbols] == [top]


def test_tuning_reaches_every_bucket_and_its_log_gives_the_same_model(monkeypatch, tmp_path):
    timed = []

    def load_network(self, plan, inputs, *_):
        self.outputs = plan.outputs
        timed.append(len(inputs["input"]))
        assert all(own_sizes(launch.bucket, {}) for launch in plan.launches)

    pretend_everything(monkeypatch, load_network=load_network)
    monkeypatch.setattr("ansorlite.measure.checking.Bench.check", lambda *_: None)
    options = {"shapes": {"batch": (1, 8)}, "log": tmp_path / "log.jsonl", "device": "cpu"}
    model = al.tune_network("tiny", trials=200, **options)
    report = model.report
    assert timed == sorted(set(timed)) and (timed[0], timed[-1]) == (1, 8)
    assert report.sizes == {"batch": 8} and report.error < 1e-5
    assert all(task.trials for task in report.tasks)
    assert sum(task.weight for task in report.tasks) == len(
        model.executable.package.plan.at().launches
    )
    assert al.compile("tiny", **options).sources == model.sources
    example = networks.example("tiny", 5)
    got = model(example.inputs["input"].numpy())
    assert relative_error(got, example.module(example.inputs["input"]).detach().numpy()) < 1e-5


def test_each_bucket_that_matters_is_chosen_for_at_one_size_that_it_serves():
    file = model_of("y = MatMul(x, w)", {"x": ["a", "b", 256]}, weights={"w": normal(256, 4096)})
    program = program_of(file, shapes={"a": (1, 64), "b": (1, 500)})
    stops = probe_shapes(program, dict.fromkeys(program.task_keys, 1.0))
    assert len(program.task_keys) > 8 and stops[-1].sizes == {"a": 64, "b": 500}
    assert sorted(key for stop in stops for key in stop.keys) == sorted(program.task_keys)
    assert all(keys <= program.at(sizes).task_keys for sizes, keys, _ in stops)


def test_rows_that_vary_in_number_can_be_taken_as_one_group():
    file = model_of("y = MatMul(x, w)", {"x": ["n", 16]}, weights={"w": normal(16, 400)})
    tasks = al.extract_tasks(file, shapes={"n": (17, 64)}, precision="fp16")
    definition = max(tasks, key=lambda task: task.flops).definition
    knobs = {"block_m": 16, "block_n": 16, "group": 4, "persistent": 0}
    for backwards in False, True:
        nest = Space(definition, TARGETS["h100"]).candidate(Schedule.of("contract", knobs)).nest
        spec = print_kernel(lower(nest.but(backwards=backwards)))
        assert nest.group == 4 and Bench(definition, Interpreter()).check(spec, None) is None


def test_a_remainder_lies_within_its_divisor_only_if_that_is_not_zero():
    for low in 0, 1:
        n = Symbol("n", low, 4).index
        inside = within(Axis("a", 16).index % n, n)
        assert inside is (less(0, n) if low == 0 else TRUE)


def test_a_sum_over_a_dimension_that_may_be_empty_reads_nothing_of_it(device):
    file = model_of("y = ReduceSumSquare<axes=[1,2], keepdims=0>(x)", {"x": [5, 3, "n"]})
    model = al.compile(file, shapes={"n": (0, 4)}, device=device)
    for size in 0, 3:
        x = normal(5, 3, size)
        np.testing.assert_allclose(model(x), np.square(x).sum((1, 2)), 1e-5)
