"""Branches on flags and sizes, and guards on sizes, inside one plan."""

import itertools
import warnings

import numpy as np
import pytest

import ansorlite as al
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.compiler.pipeline import pipeline_for
from ansorlite.inspection.verify import examine
from ansorlite.runtime.sizes import sizes_for
from support.building import program_of
from support.graphs import by_onnxruntime, ints, model_of, normal
from support.stand_ins import pretend_everything

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLAG = np.array([True])


def branch(result, condition, then, otherwise):
    """Each branch is nodes of which the last gives `#`."""
    graphs = (
        f"{kind}_branch = g () => ({kind}_{result}) {{ {body.replace('#', f'{kind}_{result}')} }}"
        for kind, body in (("then", then), ("else", otherwise))
    )
    return f"{result} = If({condition}) <{', '.join(graphs)}>"


def saved(file, tmp_path, device="cpu", **options):
    al.compile(file, device=device, **options).save(tmp_path / "net.ansor")
    return al.load(tmp_path / "net.ansor", device=device)


def assert_right(model, file, inputs):
    got = model.run(inputs)
    for name, wanted in by_onnxruntime(file, inputs).items():
        np.testing.assert_allclose(got[name], wanted, 1e-4, 1e-4, strict=True)


JOINED = branch("all", "cached", "# = Concat<axis=0>(past, new)", "# = Identity(new)")
MERGED = model_of(
    f"new = MatMul(x, w); {JOINED}; y = Mul(all, mask)",
    {"x": ["n", 8], "past": ["old", 8], "mask": ["old + 1", 1], "cached": FLAG},
    weights={"w": normal(8, 8)},
)
STEPS = {"n": (1, 4), "old": (0, 6)}


def step(new, old, cached):
    mask = normal(new + old * cached, 1)
    return {"x": normal(new, 8), "past": normal(old, 8), "mask": mask, "cached": FLAG & cached}


def test_a_flag_picks_a_branch_of_a_saved_model(tmp_path, device):
    model = saved(MERGED, tmp_path, device, shapes=STEPS)
    for new, old, cached in (3, 0, False), (3, 1, False), (1, 3, True), (4, 6, True), (2, 0, True):
        assert_right(model, MERGED, step(new, old, cached))
    assert len(model.executable.package.plan.constants) == 1
    with pytest.raises(al.Error, match=r"cannot take .* the nearest that it takes is"):
        model.run(step(2, 3, True) | {"mask": normal(4, 1)})


def test_probes_samples_and_profiles_reach_each_branch():
    fused = import_whole(open_network(MERGED, shapes=STEPS))
    program = fused.program
    assert all(map(program.size_rules.allows, program.probes))
    assert all(any(map(call.runs_at, program.probes)) for call in program.calls)
    samples = [each.samples for each in (fused, *fused.on_other_branches())]
    assert sorted(sizes_for(program, x)["cached"] for x in samples) == [0, 1]
    model = al.compile(MERGED, shapes=STEPS, device="cpu")
    labels = ([row.label for row in model.profile(step(2, 3, c)).kernels] for c in (False, True))
    assert ["Concat" in " ".join(own) for own in labels] == [False, True]


def test_tuning_covers_both_branches_of_a_network_of_fixed_sizes(monkeypatch):
    body = branch("y", "flag", "# = MatMul(x, w)", "# = Softmax(x)")
    file = model_of(body, {"x": [4, 16], "flag": FLAG}, weights={"w": normal(16, 32)})
    pretend_everything(monkeypatch)
    monkeypatch.setattr("ansorlite.measure.checking.Bench.check", lambda *_: None)
    model = al.tune_network(file, trials=40, device="cpu")
    assert len(model.report.tasks) == 2 and all(task.trials for task in model.report.tasks)
    for flag in FLAG, ~FLAG:
        assert_right(model, file, {"x": normal(4, 16), "flag": flag})


def test_verify_visits_each_branch_and_names_a_tensor_inside_one():
    body = branch("y", "flag", "# = Neg(x)", "big = MatMul(x, w) # = MatMul(big, v)")
    weights = {"w": normal(16, 16) * 1.5e4, "v": normal(16, 16) * 1e-3}
    file = model_of(body, {"x": [4, 16], "flag": FLAG}, weights=weights)

    def examined(**options):
        return examine(open_network(file, **options), pipeline_for("cpu", None, None))

    assert examined().agrees
    verdict = examined(precision="fp16")
    assert not verdict.agrees and (verdict.first.tensor, verdict.first.cause) == ("big", "overflow")
    assert examined(precision="fp16", keep_fp32=verdict.first.keep_fp32).agrees


def chain(conditions):
    steps = (
        branch(f"x{n + 1}", name, f"# = Tanh(x{n})", f"# = Add(x{n}, x{n})")
        for n, name in enumerate(conditions)
    )
    inputs = {"x0": [3], **dict.fromkeys((name.strip("~") for name in conditions), FLAG)}
    return model_of("; ".join(steps), inputs, f"x{len(conditions)}")


def test_many_ifs_on_few_flags_share_their_branches():
    file = chain("ab" * 10)
    assert len(program_of(file).size_rules.branches) == 4
    model = al.compile(file, device="cpu")
    for a, b in itertools.product([FLAG, ~FLAG], repeat=2):
        assert_right(model, file, {"x0": normal(3), "a": a, "b": b})


def test_too_many_flags_still_run_but_cannot_be_tuned():
    file = chain("abcde")
    with pytest.raises(al.Error, match="in more than 8 ways"):
        al.extract_tasks(file)
    flags = dict(zip("abcde", [FLAG, ~FLAG, FLAG, FLAG, ~FLAG], strict=True))
    assert_right(al.compile(file, device="cpu"), file, {"x0": normal(3), **flags})


def test_a_condition_may_join_sizes_and_flags(tmp_path):
    test = "n = Size(x); long = Greater(n, limit); off = Not(flag); both = And(long, off)"
    body = f"{test}; {branch('y', 'both', '# = Concat<axis=0>(x, x)', '# = Neg(x)')}"
    file = model_of(body, {"x": ["a", "b"], "flag": FLAG}, weights={"limit": ints(6)})
    model = saved(file, tmp_path, shapes={"a": (1, 4), "b": (1, 4)})
    for shape, flag in itertools.product([(2, 3), (1, 1), (2, 4), (4, 4)], [FLAG, ~FLAG]):
        assert_right(model, file, {"x": normal(*shape), "flag": flag})


def test_a_branch_that_is_not_valid_is_refused_at_the_call():
    body = branch("y", "flag", "# = MatMul(x, w)", "# = Neg(x)")
    file = model_of(body, {"x": ["n", "k"], "flag": FLAG}, weights={"w": normal(5, 2)})
    model = al.compile(file, shapes={"n": 2, "k": 3}, device="cpu")
    assert_right(model, file, {"x": normal(2, 3), "flag": ~FLAG})
    with pytest.raises(al.Error, match=r"cannot take flag = 1.* takes is flag = 0"):
        model.run({"x": normal(2, 3), "flag": FLAG})


def test_two_levels_of_skip_connections_demand_multiples_of_four(tmp_path):
    pool, up = "MaxPool<kernel_shape=[2,2], strides=[2,2]>", "ConvTranspose<strides=[2,2]>"
    body = f"a = {pool}(x); b = {pool}(a); c = {up}(b, w); d = Add(c, a); e = {up}(d, w)"
    weights = {"w": normal(2, 2, 2, 2)}
    file = model_of(f"{body}; y = Concat<axis=1>(e, x)", {"x": [1, 2, "h", "v"]}, weights=weights)
    model = saved(file, tmp_path, shapes={"h": (1, 21), "v": (6, 16)})
    for shape in (4, 8), (20, 16), (12, 12):
        assert_right(model, file, {"x": normal(1, 2, *shape)})
    with pytest.raises(al.Error, match=r"h = 11, since it needs h to be a multiple of 4.* h = 12"):
        model(normal(1, 2, 11, 8))
    with pytest.raises(al.Error, match="outside its range of 4 to 20"):
        model(normal(1, 2, 2, 8))


@pytest.mark.parametrize(
    "rows", ["rows = Slice(table, old, total)", "at = Range(a, b, one); rows = Gather(table, at)"]
)
def test_a_table_of_positions_must_be_long_enough(rows, tmp_path):
    sizes = "old = Shape<end=1>(past); new = Shape<end=1>(x); total = Add(old, new)"
    body = f"{sizes}; a = Squeeze(old); b = Squeeze(total); {rows}; y = Add(x, rows)"
    weights = {"table": normal(10, 4), "one": np.int64(1)}
    file = model_of(body, {"x": ["new", 4], "past": ["old", 4]}, weights=weights)
    model = saved(file, tmp_path, shapes={"new": (2, 8), "old": (0, 8)})
    for new, old in (2, 0), (8, 2), (2, 8):
        assert_right(model, file, {"x": normal(new, 4), "past": normal(old, 4)})
    with pytest.raises(al.Error, match=r"needs new \+ old to be at most 10"):
        model(normal(8, 4), normal(3, 4))


def test_dimensions_named_apart_are_one_unless_the_samples_broadcast(tmp_path):
    file = model_of("y = Mul(x, mask)", {"x": ["a", "b"], "mask": ["c", "d"]})
    shapes = dict.fromkeys("abcd", (1, 5))
    assert [symbol.name for symbol in program_of(file, shapes=shapes).symbols] == ["a", "b"]
    model = saved(file, tmp_path, shapes=shapes, inputs={"x": normal(3, 4), "mask": normal(1, 4)})
    for x, mask in ((2, 3), (2, 3)), ((5, 2), (1, 2)), ((1, 2), (4, 2)):
        assert_right(model, file, {"x": normal(*x), "mask": normal(*mask, seed=1)})
    with pytest.raises(al.Error, match="cannot take"):
        model(normal(3, 2), normal(2, 2))


def test_an_integer_input_with_a_range_is_a_size(tmp_path):
    inputs = {"x": [9, 2], "end": ints(3)}
    file = model_of("s = Slice(x, zero, end); y = Relu(s)", inputs, weights={"zero": ints(0)})
    model = saved(file, tmp_path, shapes={"end": (0, 12)})
    for end in 0, 4, 9, 12:
        assert_right(model, file, {"x": normal(9, 2), "end": ints(end)})
    with pytest.raises(al.Error, match="'end' is -1, outside its range of 0 to 12"):
        model(normal(9, 2), ints(-1))


def test_an_open_dimension_is_compiled_for_ranges_once_it_changes():
    file = model_of("y = Softmax(x)", {"x": ["rows", "columns"]})
    with warnings.catch_warnings(action="error"):
        model = al.compile(file, device="cpu")
        for rows in range(17, 33):
            assert_right(model, file, {"x": normal(rows, 5)})
    assert len(model.executable.packages) == 2
