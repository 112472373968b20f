"""`torch.compile` with our backend agrees with eager PyTorch."""

import copy
from importlib import metadata

import pytest
import torch
from torch import nn

import ansorlite as al
from ansorlite.dynamo.backend import backend
from ansorlite.dynamo.weights import Watch

IS_INSTALLED = bool(metadata.entry_points(group="torch_dynamo_backends", name="ansorlite"))
if not IS_INSTALLED:
    torch._dynamo.register_backend(backend, name="ansorlite")


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """The models that the backend compiles."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    models, compile = [], al.compile

    def recording(*arguments, **options):
        models.append(compile(*arguments, **options))
        return models[-1]

    monkeypatch.setattr(al, "compile", recording)
    with torch.no_grad():
        yield models


def agrees(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def test_parameters_and_buffers_become_weights(built, device):
    module = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU()).eval().to(device)
    module[1].running_mean.normal_()
    fast = torch.compile(module, backend="ansorlite")
    with torch.inference_mode():
        for x in torch.randn(2, 4, 8, device=device):
            agrees(fast(x), module(x))
    (model,) = built
    assert (len(model.inputs), len(model.sources)) == (1, 1)


def test_changed_weights_and_other_modules_of_a_class_get_their_own_answers(built, device):
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    one, other = (Block(8, 6, device=device) for _ in range(2))
    fast, x = torch.compile(lambda m, x: m(x), backend="ansorlite"), torch.randn(4, 8).to(device)
    for module in one, other, one, other:
        agrees(fast(module, x), module(x))
    assert len(built) == 2
    one.weight.data.mul_(-2)
    with pytest.warns(UserWarning, match="weights have changed"):
        agrees(fast(one, x), one(x))


CHANGES = {
    "in place": lambda p: p.add_(1),
    "through data": lambda p: p.data.add_(1),
    "one element": lambda p: p.data[1].__setitem__(2, 7.0),
    "new data": lambda p: setattr(p, "data", p.data + 1),
    "another part of its memory": lambda p: setattr(
        p, "data", p.data.as_strided((3, 4), (4, 1), 4)
    ),
    "fused": lambda p: torch._foreach_mul_([p.data], 2),
    "as an output": lambda p: torch.neg(p.data.clone(), out=p.data),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_way_to_change_a_weight_is_seen_by_all_that_watch_it(change, device):
    weight, watches = nn.Parameter(torch.randn(4, 4, device=device)[:3]), [Watch(), Watch()]
    before, address = watches[0].digest([weight]), torch._C._data_address(weight)
    assert weight.data_ptr() == address, "watching must not move a weight"
    assert [watch.digest([weight]) for watch in watches] == [before] * 2
    CHANGES[change](weight)
    for watch in watches:
        if watch.digest([weight]) == before:
            assert not watch.was_right()
        assert watch.digest([weight]) != before and watch.was_right()


def test_a_running_average_of_weights_and_a_fused_optimizer_are_seen(device):
    module, x = nn.Linear(64, 300, device=device), torch.randn(4, 64, device=device)
    fast, weights = torch.compile(module, backend="ansorlite"), list(module.parameters())
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for change in (
        lambda: torch._foreach_lerp_([w.data for w in weights], [w.grad for w in weights], 0.01),
        torch.optim.SGD(weights, lr=0.01, fused=True).step,
    ):
        agrees(fast(x), module(x))
        agrees(fast(x), module(x))
        change()
        with pytest.warns(UserWarning, match="weights have changed"):
            agrees(fast(x), module(x))


def test_memory_that_numpy_shares_is_watched_too():
    early, late, watch = torch.randn(5), torch.randn(5), Watch()
    digests, arrays = [], [early.numpy()]
    digests.append(watch.digest([early, late]))
    arrays.append(late.numpy())
    assert watch.digest([early, late]) == digests[0]
    for array in arrays:
        array[0] += 1
        digests.append(watch.digest([early, late]))
    assert len(set(digests)) == 3


def test_weights_that_are_left_alone_are_not_read_again(monkeypatch, device):
    weights, watch = list(nn.Linear(4, 4, device=device).parameters()), Watch()
    first = watch.digest(weights)
    monkeypatch.setattr("hashlib.blake2b", None)
    assert watch.digest(weights) == first


def test_graph_breaks_changed_inputs_and_results_that_are_no_tensors(built):
    def function(x, total):
        y = x * 2
        torch._dynamo.graph_break()
        y.relu_()
        total += y.sum(0)
        return {"y": y, "rows": x.shape[0], "nothing": None}, total

    x, totals = torch.randn(3, 5), [torch.ones(5), torch.ones(5)]
    got = torch.compile(function, backend="ansorlite")(x, totals[0])
    agrees(got, function(x, totals[1]))
    assert got[1] is totals[0]
    assert len(built) == 2


def test_sizes_and_numbers_may_vary(built):
    def function(x, scale):
        return x.reshape(x.shape[0] * 2, -1) * scale, x.shape[0] + 1

    fast = torch.compile(function, backend="ansorlite", dynamic=True)
    for rows, scale in (3, 0.5), (5, 0.5), (3, 1.5), (3, 0.5):
        agrees(fast(x := torch.randn(rows, 4), scale), function(x, scale))
    assert len(built) == 3


def test_a_budget_tunes_each_size_once(built, ray, device, tmp_path):
    module, x, seen = nn.Linear(32, 16, device=device), torch.randn(16, 32, device=device), []
    options = {"trials": 2, "precision": "fp16", "log": tmp_path / "log", "progress": seen.append}
    fast = torch.compile(module, backend="ansorlite", options=options)
    agrees(fast(x), module(x), 5e-3)
    assert seen[-1].stage == "checking the network"
    assert not built
    count = len(seen)
    module.bias.add_(1)
    with pytest.warns(UserWarning, match="weights have changed"):
        agrees(fast(x), module(x), 5e-3)
    assert (len(seen), len(built)) == (count, 1)
    options["log"].unlink()
    module.bias.add_(1)
    with pytest.warns(UserWarning, match="weights have changed"):
        agrees(fast(x), module(x), 5e-3)
    assert (len(seen), len(built)) == (count, 2)


def test_gradients_training_and_unknown_options_are_refused():
    x, norm = torch.randn(4, 8), nn.Sequential(nn.BatchNorm1d(8))
    with torch.enable_grad(), pytest.raises(al.Error, match="computes no gradients"):
        torch.compile(nn.Linear(8, 2), backend="ansorlite")(x)
    before = copy.deepcopy(norm.state_dict())
    with pytest.raises(al.Error, match=r"changes .* when it runs"):
        torch.compile(norm, backend="ansorlite")(x)
    agrees(norm.state_dict(), before, 0)
    with pytest.raises(al.Error, match=r"unknown options \['budget'\]"):
        torch.compile(lambda x: x + 1, backend="ansorlite", options={"budget": 1})(x)
