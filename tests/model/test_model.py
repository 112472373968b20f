import subprocess
import sys
import threading
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.assembly import build_package
from ansorlite.ir.graph import Program
from ansorlite.plan.kernel import toolchain
from ansorlite.plan.log import Log
from ansorlite.plan.records import Record
from ansorlite.plan.target import TARGETS
from ansorlite.runtime import build
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support.building import model_from, plan_of
from support.graphs import model_of, normal

X, W = normal(20, 40), normal(40, 24)
FILE = model_of("z = MatMul(x, w); a = Relu(x)", {"x": X}, "z, a", {"w": W})


@pytest.fixture
def model(device):
    return al.compile(FILE, device=device)


def test_outputs_come_in_the_files_order_and_in_the_kind_of_the_inputs(model, device):
    assert (model.inputs, model.outputs) == (["x"], ["z", "a"])
    results = model.run({"x": X})
    assert list(results) == ["z", "a"]
    np.testing.assert_allclose(results["z"], X @ W, atol=1e-5)
    strided = torch.tensor(X.T.copy(), device=device).T
    z, a = model(strided)
    assert z.device == strided.device
    assert torch.equal(z.cpu(), torch.tensor(results["z"]))
    assert torch.equal(a, strided.relu())


def test_a_later_run_overwrites_only_what_was_passed_as_out(model):
    first, target = model.run({"x": X}), np.zeros((20, 24), np.float32)
    kept = first["z"].copy()
    second = model.run({"x": -X}, out={"z": target})
    assert second["z"] is target
    np.testing.assert_array_equal(first["z"], kept)
    np.testing.assert_array_equal(target, -kept)


def test_outputs_that_are_not_wanted_are_not_computed():
    model = al.compile(FILE, outputs=["a"], device="cpu")
    assert len(model.sources) == 1
    np.testing.assert_array_equal(model(X), np.maximum(X, 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.run({"y": X}), r"the inputs are \['x'\], not \['y'\]"),
        (lambda m: m(X, X), "but 2 were given"),
        (lambda m: m(X.astype(float)), "must have the type float32, not float64"),
        (lambda m: m(X[:1]), r"must have the shape \[20, 40\], not \[1, 40\]"),
        (lambda m: m(X.tolist()), "must be a NumPy array or a tensor"),
        (lambda m: m.run({"x": X}, out={"z": X}), r"must have the shape \[20, 24\]"),
        (lambda m: m.run({"x": X}, out={"a": X.T.copy().T}), "writable and contiguous"),
        (lambda m: m.save("/no/such/folder/net.ansor"), "cannot save the model"),
        (lambda m: m.save("."), "cannot save the model"),
    ],
)
def test_a_bad_call_is_an_error_that_names_the_cause(call, message):
    with pytest.raises(al.Error, match=message):
        call(al.compile(FILE, device="cpu"))


def test_a_saved_model_gives_the_same_bits_without_the_tuning_libraries(model, device, tmp_path):
    model.save(tmp_path / "net.ansor")
    np.save(tmp_path / "x.npy", X)
    script = f"""
import sys, numpy as np, ansorlite as al
np.save("z.npy", al.load("net.ansor", device={device!r})(np.load("x.npy"))[0])
assert not {{"ray", "xgboost", "onnx", "onnxruntime"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "z.npy"), model(X)[0])


def test_a_model_for_a_named_target_is_saved_with_its_machine_code(tmp_path):
    al.compile(FILE, precision="fp16", device="cpu", target="h100").save(tmp_path / "net.ansor")
    names = zipfile.ZipFile(tmp_path / "net.ansor").namelist()
    assert sum(name.endswith(".cubin") for name in names) == 2
    np.testing.assert_allclose(
        al.load(tmp_path / "net.ansor", device="cpu")(X)[0], X @ W, atol=0.03
    )


@pytest.mark.gpu
@pytest.mark.parametrize("target", [None, "a100"])
def test_a_model_built_for_something_else_is_rebuilt_when_loaded(target, tmp_path):
    if target and torch.cuda.get_device_capability() == (8, 0):
        pytest.skip("this is that GPU")
    al.compile(FILE, device="cpu", target=target).save(tmp_path / "net.ansor")
    with pytest.warns(UserWarning, match="rebuilding it"):
        model = al.load(tmp_path / "net.ansor")
    np.testing.assert_allclose(model(X)[0], X @ W, atol=1e-5)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b.replace(W.tobytes()[:8], bytes(8))],
)
def test_a_damaged_model_is_refused(damage, tmp_path):
    al.compile(FILE, device="cpu").save(path := tmp_path / "net.ansor")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(al.Error, match="not a saved model, or is damaged"):
        al.load(path)


def test_compile_takes_the_fastest_record_that_is_still_true(tmp_path):
    target, log = TARGETS["h100"], Log(tmp_path / "log.jsonl")
    task = al.extract_tasks(FILE, precision="fp16")[0]
    space = Space(task.definition, target, chained=True)
    default = space.candidate().schedule
    slow, fast, stale, foreign, wrong = (
        space.candidate(default.changed(**knobs))
        for knobs in ({}, {"block_m": 16}, {"block_n": 16}, {"block_k": 16}, {"overlap": "off"})
    )

    def note(candidate, time, **changes):
        where = target.name, toolchain(), candidate.spec.digest
        log.append(
            replace(Record(task.definition, candidate.schedule, *where, "ok", (time,)), **changes)
        )

    for number in range(20):  # From a space with a knob that this one lacks.
        note(slow, 2.0, kernel=str(number), schedule=default.changed(other=number))
    note(slow, 9.0)
    note(fast, 5.0)
    note(stale, 1.0, kernel="printed by an older generator")
    note(foreign, 1.0, gpu="another card")
    note(wrong, 1.0)
    note(wrong, 1.0, outcome="wrong", times_us=())
    model = al.compile(FILE, precision="fp16", log=log.path, device="cpu")
    assert model.sources[0] == fast.spec.source
    with pytest.warns(
        UserWarning, match="no record of this network at these shapes and this precision"
    ):
        al.compile(FILE, log=log.path, device="cpu")


def test_a_kernel_that_answers_wrong_is_replaced_when_the_model_is_built(device, monkeypatch):
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", True)
    machine, task = machine_for(device, None), al.tasks.softmax(4, 50, dtype="float32")
    plan = plan_of(
        Program.of(task.definition),
        machine.target,
        [Space(task.definition, machine.target).candidate()],
    )
    (launch,) = plan.launches
    broken = replace(launch.spec, source=launch.spec.source.replace("tl.exp(", "tl.exp(2 * "))
    with pytest.warns(UserWarning, match="are wrong.*another schedule takes its place"):
        package = build_package(replace(plan, launches=(replace(launch, spec=broken),)), machine)
    x = torch.randn(4, 50)
    torch.testing.assert_close(model_from(package, machine)(x), x.softmax(-1))


def test_too_little_memory_for_the_check_is_an_error_that_says_so(monkeypatch):
    def bench(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", True)
    monkeypatch.setattr("ansorlite.measure.checking.Bench", bench)
    with pytest.raises(al.Error, match=r"too little free memory to check .* \[3, 5\]"):
        al.compile(model_of("y = Neg(x)", {"x": (3, 5)}), device="cpu", target="h100")


def test_a_kernel_is_not_given_up_because_threads_disturbed_its_build(monkeypatch):
    def fragile(spec, arch):
        if threading.current_thread() is not threading.main_thread():
            raise build.BuildError("SystemError: AST constructor recursion depth mismatch")
        return sound(spec, arch)

    sound = build.build
    spec = Space(al.tasks.softmax(4, 50).definition, TARGETS["h100"]).candidate().spec
    monkeypatch.setattr(build, "build", fragile)
    assert build.build_all([spec], 90)[spec.digest].cubin.startswith(b"\x7fELF")


def test_gpus_without_tensor_cores_in_triton_are_refused():
    with pytest.raises(al.Error, match="needs sm_80 or later"):
        replace(TARGETS["a100"], name="Tesla T4", arch=75)


def test_a_kernel_packs_its_weights_and_takes_unaligned_inputs(device):
    task, machine = al.tasks.conv2d(1, 9, 9, 16, 24, 3, padding=1), machine_for(device, None)
    default = Space(task.definition, machine.target).candidate()
    plan = plan_of(Program.of(task.definition), machine.target, [default])
    kernel = al.Kernel(build_package(plan, machine, chained=False), machine)
    x = torch.randn(1 + 9 * 9 * 16, device=device).half()[1:].view(1, 9, 9, 16)
    w = torch.randn(24, 16, 3, 3, device=device).half() / 12
    expected = torch.conv2d(x.permute(0, 3, 1, 2).double(), w.double(), padding=1)
    torch.testing.assert_close(
        kernel(x, w), expected.permute(0, 2, 3, 1).half(), atol=2e-3, rtol=2e-3
    )
