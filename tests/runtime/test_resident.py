"""State that stays in place. The oracle is onnxruntime, with past and present passed by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.measure.gpu_worker import GpuWorker
from ansorlite.measure.stepping import run_one_by_one
from ansorlite.runtime.index_faults import IndexFault
from support.graphs import by_onnxruntime, ints, model_of, normal

TABLE = normal(10, 16)
FILE = model_of(
    """x = Gather(table, ids); key = MatMul(x, w); keys = Concat<axis=1>(cache, key)
    t = Transpose<perm=[0, 2, 1]>(keys); s = MatMul(x, t); p = Softmax(s); a = MatMul(p, keys)
    y = Add(a, total); m = ReduceMean<axes=[0, 1], keepdims=0>(y); next_total = Add(total, m)""",
    {"ids": ints(0)[None], "cache": [1, "past", 16], "total": [16]},
    "y, keys, next_total",
    {"table": TABLE, "w": normal(16, 16) / 4},
)
START = {"cache": normal(1, 3, 16), "total": normal(16)}


def compiled(device, **options):
    model = al.compile(FILE, shapes={"past": (0, 12)}, state="auto", device=device, **options)
    assert len(model.executable.package.plan.caches) == 1
    return model


def ids(token, device="cpu"):
    return {"ids": torch.tensor([[token]], device=device)}


def test_steps_leave_the_state_where_it_lies(device):
    session, state = compiled(device).session(), dict(START)
    session.state, places = state, set()
    for token in range(9):
        y, state["cache"], state["total"] = by_onnxruntime(
            FILE, {"ids": ints(token)[None]} | state
        ).values()
        np.testing.assert_allclose(session.run(ids(token, device))["y"].cpu(), y, 1e-4, 1e-5)
        engine = session._direct
        places |= {x.data_ptr() for x in engine._memory.fixed.values()}
        places |= {x for g in engine.state.groups for x in g.live.addresses + g.spare.addresses}
    assert len(places) == 3  # The cache, and the two buffers that take turns.
    for name, value in session.state.items():
        np.testing.assert_allclose(value.cpu(), state[name], 1e-4, 1e-5, strict=True)


def test_a_cache_is_held_in_the_models_precision_and_read_in_the_files(device):
    session = compiled(device, precision="fp16").session()
    session.state = START
    (holder,) = session._direct._memory.fixed.values()
    assert holder.dtype == torch.float16
    rounded = START["cache"].astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(session.state["cache"].cpu(), rounded, strict=True)


def test_a_bad_index_or_a_state_too_long_changes_nothing(device):
    session = compiled(device).session()
    session.state = START
    with pytest.raises(al.Error, match="outside its table"):
        session.run({"ids": ints(10)[None]})
    with pytest.raises(al.Error, match=r"has room for \[1, 13, 16\], not for \[1, 14, 16\]"):
        session.state = {"cache": normal(1, 14, 16), "total": -START["total"]}
    for name, value in session.state.items():
        np.testing.assert_array_equal(value.cpu(), START[name])


def test_a_call_that_fails_after_its_launch_is_taken_back(monkeypatch):
    """As when the host learns of a bad index only once it has fetched the results."""
    file = model_of("next_m = Add(m, x); y = Neg(m)", {"x": [1], "m": [1]}, "y, next_m")
    model, one = al.compile(file, state="auto", device="cpu"), np.float32([1])
    model(one)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ansorlite.runtime.calling.results_on", lambda *_: 1 / 0)
        model(one)
    assert [model(one).item(), model(one).item()] == [-1, -2]


def test_a_fault_that_may_be_an_earlier_calls_spoils_the_state():
    session = compiled("cpu").session()
    session.run(ids(1))
    session._direct.state.is_unconfirmed = True  # As after a call on a GPU that nobody waited for.
    with pytest.raises(IndexFault):
        session.run({"ids": ints(10)[None]})
    with pytest.raises(al.Error, match="reset it"):
        session.run(ids(1))
    session.reset()
    session.run(ids(1))
    assert session.state["cache"].shape == (1, 1, 16)


def test_a_call_that_fails_after_it_has_started_the_cache_anew_spoils_it():
    body = """x = Gather(table, ids); key = MatMul(x, w)
        keys = If(go_on) <
            then_branch = a () => (float[1, n, 16] c) { c = Concat<axis=1>(cache, key) },
            else_branch = b () => (float[1, m, 16] e) { e = Identity(key) }>
        t = Transpose<perm=[0, 2, 1]>(keys); s = MatMul(x, t); p = Softmax(s)
        y = MatMul(p, keys)"""
    inputs = {"ids": ints(0)[None], "go_on": np.array([True]), "cache": [1, "past", 16]}
    file = model_of(body, inputs, "y, keys", {"table": TABLE, "w": normal(16, 16)})
    model = al.compile(file, shapes={"past": (0, 12)}, state="auto", device="cpu")
    assert model.executable.package.plan.caches
    for convert in np.asarray, torch.from_numpy:
        model.state = {"cache": START["cache"]}
        for go_on in True, False:
            np.testing.assert_array_equal(model.state["cache"], START["cache"])
            with pytest.raises(IndexFault):
                model(convert(ints(10)[None]), np.array([go_on]))
        with pytest.raises(al.Error, match="reset it"):
            model.state  # noqa: B018


def test_runs_on_a_past_that_is_passed_copy_it_in_and_out(device):
    planned, inputs = compiled(device).executable, {"ids": ints(4)[None]} | START
    plan, where = planned.package.plan.at({"past": 3}), planned.machine.device
    buffers = run_one_by_one(replace(planned.package, plan=plan), where, inputs)
    stepped = {name: buffers[buffer].numpy() for name, buffer in plan.outputs.items()}
    worker = GpuWorker(None)
    worker._device, binaries = where, {x.spec.digest: None for x in plan.launches}
    worker.load_network(plan, inputs, "key", plan.constants)
    in_worker = worker.run_network(plan, binaries | dict(planned.package.binaries))
    for got in planned.run_once(inputs), stepped, in_worker:
        for name, wanted in by_onnxruntime(FILE, inputs).items():
            np.testing.assert_allclose(got[name], wanted, 1e-4, 1e-5, strict=True)
