"""The export to C. Its answers must be onnxruntime's, and bit for bit those of the Python model."""

import ctypes
import io
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.c_export.folder import package_of
from ansorlite.compiler.assembly import build_package
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support.building import model_from, plan_of, program_of
from support.c_client import STRICT, Client, Failure, StandIn, build_driver, gcc
from support.graphs import by_onnxruntime, ints, model_of, normal
from support.modules import Function

W, V = normal(64, 64) / 8, normal(64, 64, seed=1) / 8
DECODER = model_of(
    """key = MatMul(x, w); keys = Concat<axis=1>(cache, key); t = Transpose<perm=[0, 2, 1]>(keys)
    s = MatMul(x, t); p = Softmax(s); a = MatMul(p, keys); y = Add(a, total)
    sum = ReduceMean<axes=[0, 1], keepdims=0>(y); next_total = Add(total, sum)""",
    {"x": ["batch", "new", 64], "cache": ["batch", "past", 64], "total": [64]},
    "y, keys, next_total",
    {"w": W},
)
TOWERS = model_of(
    "a = MatMul(x, w); b = MatMul(a, v); c = Softmax(x); e = Softmax<axis=0>(c); y = MatMul(b, e)",
    {"x": [64, 64]},
    "y",
    {"w": W, "v": V},
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver") / "driver.so")


def compiled(file, device, **options):
    return al.compile(file, device=device, target="h100" if device == "cpu" else None, **options)


def decoder_on(device):
    ranges = {"batch": (1, 2), "new": (1, 4), "past": (0, 6)}
    return compiled(DECODER, device, shapes=ranges, state="auto")


def scheduled(program, device, tracks=1, **knobs):
    machine = machine_for(device, "h100" if device == "cpu" else None)
    spaces = [Space(call.definition, machine.target, chained=True) for call in program.calls]
    chosen = [x.candidate(x.candidate().schedule.changed(**knobs)) for x in spaces]
    return model_from(
        build_package(plan_of(program, machine.target, chosen, tracks), machine), machine
    )


def towers_on(device):
    return scheduled(
        program_of(TOWERS, precision="fp16"), device, 2, descriptors="all", overlap="early"
    )


@contextmanager
def exported(model, folder, driver):
    """The client, and on the CPU its driver."""
    model.export(folder, name="m")
    stand_in = None if model.executable.machine.has_gpu else StandIn(driver, model.contents())
    with closing(Client(folder, "m", stand_in and driver)) as client:
        yield client, stand_in
    assert not (stand_in and stand_in.errors)


def same_bits(client, model, feed):
    got, wanted = client.run(feed), model.run(feed)
    assert list(got) == list(wanted)
    for name in wanted:
        np.testing.assert_array_equal(got[name], wanted[name], strict=True)
    return got


def run_example(folder, stand_in, driver):
    if stand_in is None:
        gcc(*STRICT, folder / "m.c", folder / "m_example.c", "-o", folder / "example")
        return subprocess.run([folder / "example", folder]).returncode
    sources = folder / "m.c", folder / "m_example.c", f'-DM_DRIVER_LIBRARY="{driver}"'
    gcc(*STRICT, "-shared", "-fPIC", *sources, "-o", folder / "example.so")
    return ctypes.CDLL(str(folder / "example.so")).main(
        2, (ctypes.c_char_p * 2)(b"", bytes(folder))
    )


def test_a_decoder_keeps_its_state_through_errors_and_resets(device, driver, tmp_path):
    model = decoder_on(device)
    with exported(model, tmp_path, driver) as (client, stand_in):
        (x,) = client.inputs
        assert [(d.name, d.low, d.high) for d in x.shape] == [
            (b"batch", 1, 2),
            (b"new", 1, 4),
            (None, 64, 64),
        ]
        for batch in 2, 1:
            state = {"cache": normal(batch, 0, 64), "total": np.zeros(64, np.float32)}
            for step, count in enumerate([4, 1, 1, 2]):
                feed = {"x": normal(batch, count, 64, seed=step) / 4}
                y, state["cache"], state["total"] = by_onnxruntime(DECODER, feed | state).values()
                np.testing.assert_allclose(same_bits(client, model, feed)["y"], y, 1e-4, 1e-5)
                for shape, message in [
                    ((batch, 5, 64), "2: new of 'x' is 5, outside its range of 1 to 4"),
                    ((3 - batch, 1, 64), "reset the session"),
                    ((batch, 1, 63), "dimension 2 of 'x' must be 64, not 63|is full"),
                ]:
                    with pytest.raises(Failure, match=message):
                        client.run({"x": normal(*shape)})
            with pytest.raises(Failure, match="the state 'cache' is full"):
                client.run(feed)
            client.reset(), model.reset()
        assert run_example(tmp_path, stand_in, driver) == 0


def test_sessions_that_run_side_by_side_give_up_occupancy_caps(driver, tmp_path):
    model, feed = compiled(TOWERS, "cpu"), {"x": normal(64, 64)}
    package = model.contents()
    needed = [package.binaries[x.spec.digest].shared_memory for x in package.plan.launches]
    with exported(model, tmp_path, driver) as (client, stand_in):

        def shared_bytes_in_a_new_session():
            client.call("create_session", client.model, ctypes.byref(client.session))
            same_bits(client, model, feed)
            return stand_in.shared_bytes[-len(needed) :]

        first = ctypes.c_void_p(client.session.value)
        assert shared_bytes_in_a_new_session() == needed
        for session in first, client.session:
            client.function("free_session")(session)
        assert max(needed) < 100_000 < min(shared_bytes_in_a_new_session())


def test_an_output_whose_rank_varies_has_leading_ones_in_its_stored_calls(device, driver, tmp_path):
    file = model_of("s = Squeeze(x); y = Neg(s)", {"x": ["n", 4]})
    with exported(compiled(file, device, shapes={"n": (1, 9)}), tmp_path, driver) as (client, own):
        for rows in 1, 3:
            x = normal(rows, 4)
            np.testing.assert_array_equal(client.run({"x": x})["y"], -x, strict=True)
        assert run_example(tmp_path, own, driver) == 0


def test_graph_branches_of_a_ranged_model_wait_for_the_buckets_that_run(device, driver, tmp_path):
    body = """a = MatMul(x, w); b = MatMul(a, v); y = MatMul(b, w)
    c = Erf(x); d = MatMul(c, v); z = Add(y, d)"""
    file = model_of(body, {"x": ["rows", 64]}, "z", {"w": W, "v": V})
    program = program_of(file, precision="fp16", shapes={"rows": (1, 1024)})
    model = scheduled(program, device, 2, overlap="early")
    assert len(model.executable.package.plan.launches) > 8
    with exported(model, tmp_path, driver) as (client, stand_in):
        for rows in 3, 300:
            got = same_bits(client, model, feed := {"x": normal(rows, 64)})["z"]
            np.testing.assert_allclose(got, by_onnxruntime(file, feed)["z"], atol=1e-2)
            if stand_in:
                edges = [(overlaps, len(after)) for overlaps, after in stand_in.edges[-4:]]
                assert edges == [(False, 0), (True, 1), (False, 0), (False, 2)]


def test_graph_branches_and_descriptors_follow_tensors_that_move(device, driver, tmp_path):
    model = towers_on(device)
    plan = model.executable.package.plan
    assert {slot.track for slot in plan.slots} == {0, 1}
    with exported(model, tmp_path, driver) as (client, stand_in):
        kept = []
        for seed in range(3):
            kept.append(client.prepare(feed := {"x": normal(64, 64, seed=seed)}))
            got = same_bits(client, model, feed)["y"]
            np.testing.assert_allclose(got, by_onnxruntime(TOWERS, feed)["y"], atol=1e-2)
        if stand_in:
            first = [(False, []), (True, [0]), (False, []), (True, [2]), (True, [3])]
            first.append((False, [1, 4]))
            assert [(overlaps, sorted(after)) for overlaps, after in stand_in.edges[:6]] == first
        inputs, outputs, _ = kept[0]
        for field, value, message in [
            ("data", inputs[0].data, "'y' overlaps 'x'"),
            ("data", outputs[0].data + 8, "a multiple of 16"),
            ("data", None, "a multiple of 16"),
            ("bytes", 100, "needs 16384 bytes, but has 100"),
        ]:
            bad = type(outputs).from_buffer_copy(outputs)
            setattr(bad[0], field, value)
            with pytest.raises(Failure, match=f"1: .*{message}"):
                client.call("run", client.session, inputs, bad, None)


def test_every_bucket_is_recorded_once_and_has_stored_answers(device, driver, tmp_path):
    file = model_of("a = MatMul(x, w); y = MatMul(a, v)", {"x": ["n", 64]}, "y", {"w": W, "v": V})
    model = scheduled(
        program_of(file, shapes={"n": (1, 700)}, precision="fp16"), device, descriptors="all"
    )
    buckets = {x.bucket for x in model.executable.package.plan.launches}
    with exported(model, tmp_path, driver) as (client, stand_in):
        before = stand_in and stand_in.counter("recordings").value
        for rows in 700, 3, 300, 1, 600, 257:
            got = same_bits(client, model, {"x": (x := normal(rows, 64))})["y"]
            np.testing.assert_allclose(got, x @ W @ V, atol=2e-2)
        assert not stand_in or stand_in.counter("recordings").value - before == 3
        assert run_example(tmp_path, stand_in, driver) == 0
        assert not stand_in or stand_in.counter("recordings").value - before == 3 + len(buckets)


def test_an_input_picks_the_branch(device, driver, tmp_path):
    body = """y = If(flag) <then_branch = a () => (float[n, 64] t) { t = MatMul(x, w) },
        else_branch = b () => (float[m, 64] e) { e = Concat<axis=0>(x, x) }>"""
    file = model_of(body, {"x": ["n", 64], "flag": np.array([True])}, "y", {"w": W})
    model = compiled(file, device, shapes={"n": (1, 8)})
    with exported(model, tmp_path, driver) as (client, stand_in):
        assert [info.needs_value for info in client.inputs] == [0, 1]
        for rows, flag in (3, True), (8, False), (1, False), (8, True):
            feed = {"x": normal(rows, 64), "flag": np.array([flag])}
            got, wanted = same_bits(client, model, feed), by_onnxruntime(file, feed)
            np.testing.assert_allclose(got["y"], wanted["y"], 1e-4, 1e-5, strict=True)
        assert run_example(tmp_path, stand_in, driver) == 0


def agrees_on(file, feeds, device, driver, folder, **options):
    model = compiled(file, device, **options)
    with exported(model, folder, driver) as (client, stand_in):
        for feed in feeds:
            got = same_bits(client, model, feed)
            for name, wanted in by_onnxruntime(file, feed).items():
                np.testing.assert_allclose(got[name], wanted, 1e-4, 1e-5, strict=True)
        assert run_example(folder, stand_in, driver) == 0


def test_sizes_that_data_decide_in_suppression(device, driver, tmp_path):
    weights = {"most": ints(9), "overlap": np.float32([0.3]), "floor": np.float32([0.1])}
    inputs = {"boxes": [1, 12, 4], "scores": [1, 1, 12]}
    file = model_of(
        "y = NonMaxSuppression(boxes, scores, most, overlap, floor)", inputs, "y", weights
    )
    boxes = np.float32([[[0, n, 1, n + 2.5] for n in range(12)]])
    feeds = [
        {"boxes": boxes, "scores": np.float32([[np.linspace(top, top / 2, 12)]])}
        for top in (1, 0, 0.15)
    ]
    agrees_on(file, feeds, device, driver, tmp_path)


def test_stored_calls_reach_both_sides_of_a_branch_that_data_decide(device, driver, tmp_path):
    body = """s = ReduceSum<keepdims=0>(x); c = Greater(s, zero)
        y = If(c) <then_branch = a () => (t) { i = NonZero(x) t = Cast<to=1>(i) },
        else_branch = b () => (e) { e = Softmax(x) }>"""
    file = model_of(body, {"x": [3, 8]}, weights={"zero": np.float32(0)})
    agrees_on(file, [{"x": normal(3, 8)}, {"x": -normal(3, 8)}], device, driver, tmp_path)


@pytest.mark.parametrize(
    "selection",
    [
        "s = Transpose<perm=[0, 2, 1]>(p); y = NonMaxSuppression(x, s, most, half, half)",
        "c = Greater(p, half); f = Reshape(c, flat); k = Compress<axis=1>(x, f); y = Softmax(k)",
    ],
    ids=["suppression", "compress"],
)
def test_a_stored_call_that_selects_nothing_vouches_for_no_kernel(selection, driver, tmp_path):
    def model_with(bias):
        weights = {"w": normal(4, 1) / 2, "bias": np.float32([bias]), "half": np.float32([0.5])}
        body = f"l = MatMul(x, w); a = Add(l, bias); p = Sigmoid(a); {selection}"
        weights |= {"most": ints(4), "flat": ints(-1)}
        return compiled(model_of(body, {"x": [1, 8, 4]}, "y", weights), "cpu")

    with pytest.raises(al.Error, match="select nothing"):
        model_with(-1e4).export(tmp_path / "never")
    model = model_with(-4.6)
    with exported(model, tmp_path, driver) as (client, stand_in):
        assert run_example(tmp_path, stand_in, driver) == 0
        assert not same_bits(client, model, {"x": np.zeros((1, 8, 4), np.float32)})["y"].size
        stand_in.skipped = {model.contents().plan.launches[0].spec}
        assert run_example(tmp_path, stand_in, driver) != 0


@pytest.mark.filterwarnings("ignore")
def test_stored_calls_find_durations_that_a_length_regulator_takes(driver, tmp_path):
    file, feed = io.BytesIO(), {"x": normal(3, 4), "durations": ints(2, 0, 3)}
    regulator = Function(lambda x, durations: x.repeat_interleave(durations, 0))
    options = {"input_names": list(feed), "output_names": ["y"], "dynamo": False}
    options["dynamic_axes"] = {name: {0: "n"} for name in feed}
    torch.onnx.export(regulator, tuple(map(torch.from_numpy, feed.values())), file, **options)
    shapes = {"n": (1, 6), "y": (1, 32)}
    agrees_on(file.getvalue(), [feed], "cpu", driver, tmp_path, shapes=shapes)


def test_stored_calls_avoid_a_bad_index_and_keep_within_a_bound(device, driver, tmp_path):
    weights = {"step": ints(100), "w": W}
    file = model_of("j = Mul(i, step); y = Gather(w, j)", {"i": ints(0, 0)}, "y", weights)
    agrees_on(file, [{"i": ints(0, 0)}], device, driver, tmp_path / "index")
    file, feed = model_of("y = NonZero(x)", {"x": [6]}), {"x": np.float32([1, 0, 0, 0, 0, 2])}
    agrees_on(file, [feed], device, driver, tmp_path / "bound", shapes={"y": (0, 2)}, inputs=feed)


@pytest.mark.parametrize("held", [(0, 12), 12], ids=["growing", "buffer"])
def test_stored_calls_of_grouped_query_attention_have_masks_that_fit(
    held, device, driver, tmp_path
):
    """No name says what a dimension is."""
    body = """count = ReduceSum<keepdims=0>(mask, one); less = Sub(count, one)
        last = Cast<to=6>(less); length = Shape<start=1>(mask); total = Cast<to=6>(length)
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, "", "", past_k, past_v, last, total)"""
    inputs = {"q": [1, "total", 64], "mask": ints(1)[None]}
    inputs |= dict.fromkeys(["past_k", "past_v"], (1, 1, "held", 16))
    file = model_of(body, inputs, "y, present_k, present_v", {"one": ints(1)})
    file.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "n"
    shapes = {"total": (1, 4), "held": held, "n": (1, 12)}
    compiled(file, device, shapes=shapes, state="auto").save(tmp_path / "net.ansor")
    model = al.load(tmp_path / "net.ansor", device=device)
    with exported(model, tmp_path, driver) as (client, stand_in):
        for new, total in (3, 3), (1, 4):
            same_bits(client, model, {"q": normal(1, new, 64), "mask": np.ones((1, total), int)})
        assert run_example(tmp_path, stand_in, driver) == 0


def test_a_loop_ends_when_its_data_say(device, driver, tmp_path):
    body = """y = Loop(most, going, x) <body = g (int64 i, bool on, float[3] v) => (more, w) {
        w = Mul(v, half); top = ReduceMax<keepdims=0>(w); more = Greater(top, half) }>"""
    weights = {"half": np.float32(0.5), "most": np.int64(1000)}
    file = model_of(body, {"x": [3], "going": np.array(True)}, "y", weights)
    cases = (0.1, True), (9, True), (16, False), (1000, True)
    feeds = [{"x": abs(normal(3)) * scale, "going": np.array(going)} for scale, going in cases]
    agrees_on(file, feeds, device, driver, tmp_path)


def test_noise_moves_on_and_a_bound_that_data_exceed_leaves_the_state(device, driver, tmp_path):
    body = """m = Greater(x, zero); at = NonZero(m); r = RandomUniformLike(x)
        next_total = Add(total, x); y = Neg(total)"""
    file = model_of(body, {"x": [6], "total": [6]}, "at, r, y, next_total", {"zero": np.float32(0)})
    model, x = (
        compiled(file, device, shapes={"at": (0, 5)}, state="auto"),
        np.float32([1, -1, 2, 0, 0, 3]),
    )
    with exported(model, tmp_path, driver) as (client, _):
        first = client.run({"x": x})
        with pytest.raises(Failure, match=r"2: .* is 6, outside its range of 0 to 5"):
            client.run({"x": x + 2})
        second = client.run({"x": x})
        client.function("seed")(client.session, 1)
        third = client.run({"x": x})
    assert first["at"].tolist() == [[0, 2, 5]]
    np.testing.assert_array_equal([first["y"], second["y"], third["y"]], [0 * x, -x, -2 * x])
    assert (first["r"] == third["r"]).all() and (first["r"] != second["r"]).all()


def test_the_example_checks_a_kernel_that_only_writes_state(driver, tmp_path):
    body = "y = Neg(total); next_total = Softmax(x)"
    file = model_of(body, {"x": [6], "total": [6]}, "y, next_total")
    (model := compiled(file, "cpu", state="auto")).export(tmp_path, name="m")
    stand_in = StandIn(driver, model.contents())
    assert run_example(tmp_path, stand_in, driver) == 0
    stand_in.skipped = {x.spec for x in model.contents().plan.launches if "exp" in x.spec.source}
    assert run_example(tmp_path, stand_in, driver) == 1


@pytest.mark.parametrize("saved", ["version1-racing.ansor", "version2.ansor"])
def test_outdated_and_missing_kernels_are_built_for_an_export(saved, driver, tmp_path):
    model = al.load(Path(__file__).parents[1] / "formats" / saved, device="cpu")
    model.export(tmp_path, name="m")
    package, code = package_of(model.executable), (tmp_path / "m.kernels").read_bytes()
    assert not any(x.cubin in code for x in model.contents().binaries.values())
    assert run_example(tmp_path, StandIn(driver, package), driver) == 0


def test_names_stay_text_and_a_bad_index_is_reported(device, driver, tmp_path):
    file = model_of("y = Gather(w, i)", {"i": ints(0, 1)}, "y", {"w": W})
    name = 'i"; */ ??/ %n\\\n#error net_ é'
    file.graph.input[0].name = file.graph.node[0].input[1] = file.graph.node[0].name = name
    with exported(compiled(file, device), tmp_path, driver) as (client, _):
        with pytest.raises(Failure, match=r"(?s)3: .*%n.*outside its table"):
            client.run({name: ints(0, 64)})
        np.testing.assert_array_equal(client.run({name: ints(5, -1)})["y"], W[[5, -1]])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    decoder_on("cpu").export(root / "decoder")
    towers_on("cpu").export(root / "towers")
    compiled(model_of("y = NonZero(x)", {"x": [8]}), "cpu").export(root / "chooser")
    return root / "decoder", root / "towers", root / "chooser"


def test_no_failure_of_the_driver_leaks_under_the_sanitizers(folders, tmp_path):
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    library = build_driver(tmp_path / "driver.so", *checks)
    options = [
        x
        for f in folders
        for x in (f / f"{f.name}.c", "-I", f, f'-D{f.name.upper()}_DRIVER_LIBRARY="{library}"')
    ]
    gcc(*checks, *options, Path(__file__).with_name("failures.c"), library, "-o", tmp_path / "run")
    subprocess.run([tmp_path / "run", *folders], check=True)


def test_cmake_builds_it_and_the_example_finds_wrong_answers(folders, driver, tmp_path):
    flags = f'-DCMAKE_C_FLAGS={" ".join(STRICT)} -DTOWERS_DRIVER_LIBRARY=\\"{driver}\\"'
    subprocess.run(["cmake", "-S", folders[1], "-B", tmp_path, flags], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    done = subprocess.run([tmp_path / "towers_example", folders[1]], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "'y' differs from the stored answer\n",
    )  # No kernel ran.
    gcc("-xc++", "-Wall", "-Werror", "-fsyntax-only", folders[1] / "towers.h")


def test_the_wrong_gpu_and_the_wrong_files_are_refused(folders, driver, tmp_path):
    folder = Path(shutil.copytree(folders[1], tmp_path / "copy"))
    architecture = ctypes.c_int.in_dll(ctypes.CDLL(str(driver)), "architecture")
    architecture.value = 86
    try:
        with pytest.raises(Failure, match=r"5: the kernels are for sm_90 .* is sm_86"):
            Client(folder, "towers", driver)
    finally:
        architecture.value = 90
    with pytest.raises(Failure, match="5: there is no GPU 1"):
        Client(folder, "towers", driver, 1)
    for path in folder / "towers.weights", folder / "towers.kernels":
        good, other = path.read_bytes(), (folders[0] / f"decoder{path.suffix}").read_bytes()
        for content in (
            good[:-1],
            good + b"\0",
            good[:99] + bytes([good[99] ^ 4]) + good[100:],
            other,
        ):
            path.write_bytes(content)
            with pytest.raises(
                Failure, match=f"4: .*{path.name} is damaged, or belongs to another"
            ):
                Client(folder, "towers", driver)
        path.unlink()
        with pytest.raises(Failure, match="4: cannot open"):
            Client(folder, "towers", driver)
        path.write_bytes(good)


@pytest.mark.filterwarnings("ignore:onnxruntime runs")
def test_what_cannot_be_exported_is_refused_by_name_and_nothing_is_lost(tmp_path):
    plain = model_of("y = Neg(x)", {"x": [2, 2]})
    growing = model_of("y = Concat<axis=0>(past, x)", {"x": [1], "past": ["n"]})
    for model, message in [
        (
            compiled(model_of("y = Det(x)", {"x": [2, 2]}), "cpu", fallback="onnxruntime"),
            "onnxruntime",
        ),
        (al.compile(plain, device="cpu"), "no machine code"),
        (compiled(model_of("y = Neg(x)", {"x": ["n"]}), "cpu"), "give a size or a range for n"),
        (compiled(growing, "cpu", shapes={"n": (1, 4)}, state="auto"), "'n' a range from 0"),
    ]:
        with pytest.raises(al.Error, match=message):
            model.export(tmp_path / "out")
    model = compiled(plain, "cpu")
    for name in "a b", "é", "signal", "sem", "x", "allocate", "read":
        with pytest.raises(al.Error, match="a C identifier"):
            model.export(tmp_path / "out", name=name)
    assert not list(tmp_path.iterdir())
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(al.Error, match=r"CMakeLists\.txt is not from an earlier export"):
        model.export(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with pytest.warns(UserWarning, match="'2_fast', so its files and functions begin with 'model'"):
        model.export(folder := tmp_path / "2 fast")
    for file in "CMakeLists.txt", "model.h":
        (folder / file).write_text("mine")
    model.export(folder, name="model")
    assert (folder / "CMakeLists.txt").read_text() == "mine" != (folder / "model.h").read_text()
    model.save(saved := folder / "model.weights")
    with pytest.raises(al.Error, match=r"model\.weights is not from an earlier export"):
        al.load(saved, device="cpu").export(folder, name="model")
    assert al.load(saved, device="cpu").signature == model.signature
