"""Sessions share a model's weights, and nothing that a run changes."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.runtime import executables, weights
from support.graphs import by_onnxruntime, ints, model_of, normal

W = {"w": normal(64, 64) / 8, "v": normal(64, 32) / 8}
BODY = "a = MatMul(x, w); b = Tanh(a); y = MatMul(b, v)"


def uploads():
    gc.collect()
    return len(weights._uploads)


@pytest.mark.parametrize("shape", [(24, 64), ("n", 64)], ids=["fixed", "open"])
def test_threads_with_a_session_each_get_their_own_answers(shape, device):
    file = model_of(BODY, {"x": shape}, weights=W)
    model, before = al.compile(file, device=device), uploads()

    def serve(seed):
        session, x = model.session(), normal(24, 64, seed=seed)
        given = torch.from_numpy(x).to(device)
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            torch.cuda.synchronize() if device == "cuda" else None
            results = [session(given) for _ in range(3 if device == "cpu" else 200)]
            return session, x, torch.stack(results).cpu().numpy()

    with ThreadPoolExecutor(3) as pool:
        served = list(pool.map(serve, range(3)))
    for session, x, results in served:
        assert isinstance(session, al.Session) and (results == results[0]).all()
        np.testing.assert_allclose(results[0], by_onnxruntime(file, {"x": x})["y"], 1e-4, 1e-5)
    assert uploads() - before <= len(W)
    assert len({session._engines._workspace.arena.data_ptr() for session, *_ in served}) == 3


def test_an_open_model_holds_its_weights_once_and_a_bounded_number_of_sizes(monkeypatch):
    monkeypatch.setattr(executables, "_SIZES_KEPT", 4)
    model, before = al.compile(model_of(BODY, {"x": ("n", 64)}, weights=W), device="cpu"), uploads()
    for rows in 2, 3, 5, 9, 17, 33, 2:
        x = normal(rows, 64)
        np.testing.assert_allclose(model(x), np.tanh(x @ W["w"]) @ W["v"], 1e-4, 1e-5)
    plans = [package.plan for package in model.executable.packages]
    assert len(plans) == 4
    assert len({id(array) for plan in plans for array in plan.constants.values()}) == len(W)
    assert uploads() - before == len(W)


def test_weights_that_only_share_a_checksum_stay_apart(monkeypatch):
    monkeypatch.setattr("zlib.crc32", lambda _: 0)
    a, b = normal(4), normal(4, seed=1)
    kept = weights.WeightPool().intern({"a": a, "b": b, "copy": a.copy()})
    assert kept["a"] is a and kept["b"] is b and kept["copy"] is a


def test_a_result_that_no_memory_could_hold_is_an_error():
    file = model_of("y = Expand(x, size)", {"x": (1,)}, weights={"size": ints(2**39)})
    script = f"""
import resource, numpy, ansorlite as al
model = al.compile({file.SerializeToString()!r}, device="cpu")
resource.setrlimit(resource.RLIMIT_AS, (1 << 38, 1 << 38))
model(numpy.ones(1, "f4"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "OutOfMemory: there is not enough memory to run the model" in done.stderr


@pytest.mark.parametrize("shape", [(1, 4), (1, 1), (3, 1)])
def test_arrays_that_are_reversed_along_a_dimension_of_one(shape, device):
    model = al.compile(model_of("y = Neg(x)", {"x": shape}), device=device)
    back = (slice(None, None, -1),) if shape[0] == 1 else (slice(None), slice(None, None, -1))
    x, y = normal(*shape)[back], np.zeros(shape, np.float32)[back]
    model.run({"x": x}, out={"y": y})
    np.testing.assert_array_equal(y, -x)


def test_loading_and_running_import_no_generator(tmp_path, device):
    al.compile(model_of(BODY, {"x": (24, 64)}, weights=W), device=device).save(tmp_path / "m")
    script = f"""
import sys, numpy, ansorlite as al
al.load({str(tmp_path / "m")!r}, device={device!r})(numpy.ones((24, 64), "f4"))
print(*sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    names = [name.split(".") for name in done.stdout.split()]
    assert {name[1] for name in names if name[0] == "ansorlite" and name[1:]} == {
        "errors",
        "ir",
        "model",
        "plan",
        "runtime",
    }
    assert {"onnx", "onnxruntime", "ray", "xgboost"}.isdisjoint(name[0] for name in names)


def test_sessions_that_run_side_by_side_give_up_occupancy_caps(device, monkeypatch):
    file, x = model_of(BODY, {"x": (24, 64)}, weights=W), normal(24, 64)
    model, wanted = al.compile(file, device=device, target="h100"), by_onnxruntime(file, {"x": x})
    kind, caps = type(model.executable.machine.device), set()
    bind = kind.bind
    monkeypatch.setattr(kind, "bind", lambda *given: caps.add(given[-1].spaced) or bind(*given))

    def caps_of(session):
        caps.clear()
        np.testing.assert_allclose(session(x), wanted["y"], 1e-4, 1e-5)
        return caps

    assert caps_of(model.session()) == {True}
    gc.collect()
    pair = model.session(), model.session()
    assert all(caps_of(session) == {False} for session in pair)
    assert caps_of(model) == {True}
