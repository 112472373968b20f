"""`torch.compile` with our backend agrees with eager PyTorch."""

import copy
import gc
import weakref
from importlib import metadata

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import ansorlite as al
from ansorlite.dynamo.backend import backend

IS_INSTALLED = bool(metadata.entry_points(group="torch_dynamo_backends", name="ansorlite"))
if not IS_INSTALLED:
    torch._dynamo.register_backend(backend, name="ansorlite")

graph_break = torch._dynamo.graph_break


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


def memory_of(tensors):
    """Each tensor's layout, and the first of them that is in the same storage."""
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [
        (x.stride(), x.storage_offset(), storages.index(storage))
        for x, storage in zip(tensors, storages, strict=True)
    ]


def is_eager(function, *makers):
    """For each set of inputs in turn: the values, layouts and aliases of results and inputs."""
    fast = torch.compile(function, backend="ansorlite")
    for make in makers:
        sides = []
        for run in fast, function:
            torch.manual_seed(0)
            inputs = make()
            sides.append([*inputs, *pytree.tree_leaves(run(*inputs))])
        agrees(*sides)
        assert memory_of(sides[0]) == memory_of(sides[1])


def test_weights_are_read_at_each_call_however_they_were_written(built, device):
    module = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU()).eval().to(device)
    weight, x = module[0].weight, torch.randn(4, 8, device=device)
    alias, fast = torch.from_dlpack(weight.detach()), torch.compile(module, backend="ansorlite")
    weight.grad = torch.ones_like(weight)
    for change in (
        lambda: None,
        lambda: alias[2, 3].add_(1),
        lambda: module[1].running_mean.data.normal_(),
        torch.optim.SGD([weight], lr=0.1, fused=True).step,
        lambda: setattr(weight, "data", -weight.data),
        lambda: setattr(module[0], "bias", nn.Parameter(torch.ones_like(module[0].bias))),
    ):
        change()
        agrees(fast(x), module(x))
    (model,) = built
    assert len(model.sources) == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_can_still_be_offloaded(freeze, device):
    module, x = nn.Linear(4, 2, device=device), torch.ones(1, 4, device=device)
    with torch.inference_mode():
        got = torch.compile(module, backend="ansorlite", options={"freeze": freeze})(x)
    for weight in module.parameters():
        kept = weight.clone()
        weight.untyped_storage().resize_(0)
        weight.untyped_storage().resize_(kept.nbytes)
        weight.copy_(kept)
    agrees(got, module(x))


def test_frozen_weights_are_each_modules_own_and_a_written_buffer_stays_live(built, device):
    class Block(nn.Linear):
        def __init__(self):
            super().__init__(8, 6, device=device)
            self.register_buffer("calls", torch.zeros(1, device=device))

        def forward(self, x):
            return super().forward(x) * self.calls.add_(1)

    blocks, x = [Block(), Block()], torch.randn(4, 8, device=device)
    twins = copy.deepcopy(blocks)
    fast = torch.compile(lambda m, x: m(x), backend="ansorlite", options={"freeze": True})
    for number in 0, 1, 0, 1:
        agrees(fast(blocks[number], x), twins[number](x))
        blocks[number].weight.zero_()
    assert [len(model.inputs) for model in built] == [2, 2]
    first = weakref.ref(built.pop(0))
    del blocks[0]
    torch._dynamo.reset()
    gc.collect()
    assert first() is None


def test_views_from_before_a_graph_break_see_writes_after_it(device):
    def function(x):
        y = x * 2
        column, turned = y[:, 1], y.t()
        graph_break()
        column.add_(turned[0])
        return turned, y[1:].unbind(), x[0].expand(2, 4), y + 1

    is_eager(function, lambda: [torch.randn(3, 4, device=device)])


def test_results_have_eagers_strides(device):
    def function(image, matrix):
        y = image.relu()
        graph_break()
        flat = y.permute(0, 2, 3, 1).view(-1)
        return flat, (matrix + 1).t().view(-1), (matrix * 2)[1:].as_strided((2, 2), (1, 2), 1) + 1

    def inputs():
        image = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
        return image, torch.randn(4, 6, device=device)[:, ::2].t()

    is_eager(function, inputs)


def test_inputs_may_overlap_differently_at_each_call(device):
    def function(a, b):
        a.mul_(2)
        return a + b, a

    def slices(start):
        x = torch.randn(9, device=device)
        return x[1:4], x[start : start + 3]

    is_eager(function, *(lambda start=start: slices(start) for start in (5, 2, 0, 5)))


def test_a_write_through_another_type_is_refused_and_changes_nothing():
    x = torch.ones(4)
    with pytest.raises(al.Error, match="as another type"):
        torch.compile(lambda a, b: a.add_(1) + b, backend="ansorlite")(x, x.view(torch.int32))
    agrees(x, torch.ones(4))


def test_complex_tensors_cross_graph_breaks(device):
    def function(x, turns):
        pairs = x * 2
        z = torch.view_as_complex(pairs)
        graph_break()
        z.mul_(turns)
        return pairs + 1, (z * 1j).conj(), z.imag

    def inputs():
        turns = torch.randn(4, 3, dtype=torch.complex64, device=device)
        return torch.randn(3, 4, 2, device=device), turns.t().conj()

    is_eager(function, inputs)


def test_changed_inputs_and_results_that_are_no_tensors(built):
    def function(x, total):
        total += x.sum(0)
        return {"rows": x.shape[0], "nothing": None, "empty": x[:0] + 1}, total

    x, totals = torch.randn(3, 5), [torch.ones(5), torch.ones(5)]
    got = torch.compile(function, backend="ansorlite")(x, totals[0])
    agrees(got, function(x, totals[1]))
    assert got[1] is totals[0]


def test_sizes_and_numbers_may_vary(built):
    def function(x, scale):
        return x.reshape(x.shape[0] * 2, -1) * scale, x.shape[0] + 1

    fast = torch.compile(function, backend="ansorlite", dynamic=True)
    for rows, scale in (3, 0.5), (5, 0.5), (3, 1.5), (3, 0.5):
        agrees(fast(x := torch.randn(rows, 4), scale), function(x, scale))
    assert len(built) == 3


def test_a_size_may_depend_on_values():
    fast = torch.compile(lambda x: x[x > 0] * 2, backend="ansorlite", fullgraph=True)
    for x in torch.randn(2, 8):
        agrees(fast(x), x[x > 0] * 2)


def test_attention_under_autocast_is_one_kernel(built, device):
    def function(q, mask):
        return nn.functional.scaled_dot_product_attention(q, q, q, mask)

    q, mask = torch.randn(1, 2, 32, 16, device=device), torch.randn(32, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        agrees(torch.compile(function, backend="ansorlite")(q, mask), function(q, mask), 3e-2)
    assert sum("tl.dot" in source for source in built[0].sources) == 1


def test_a_budget_tunes_each_size_once(built, ray, device, tmp_path):
    x, seen = torch.randn(16, 32, device=device), []
    options = {"trials": 2, "precision": "fp16", "log": tmp_path / "log", "progress": seen.append}
    fast = torch.compile(lambda m: m(x), backend="ansorlite", options=options | {"freeze": True})
    first, second, third = (nn.Linear(32, 16, device=device) for _ in range(3))
    agrees(fast(first), first(x), 5e-3)
    assert seen and not built
    count = len(seen)
    agrees(fast(second), second(x), 5e-3)
    options["log"].unlink()
    agrees(fast(third), third(x), 5e-3)
    assert (len(seen), len(built)) == (count, 2)


def test_gradients_random_numbers_and_unknown_options_are_refused():
    x = torch.randn(4, 8)
    with torch.enable_grad(), pytest.raises(al.Error, match="computes no gradients"):
        torch.compile(nn.Linear(8, 2), backend="ansorlite")(x)
    with pytest.raises(al.Error, match=r"aten\.rand_like\.default is not supported"):
        torch.compile(lambda x: x + torch.rand_like(x), backend="ansorlite")(x)
    with pytest.raises(al.Error, match=r"unknown options \['budget'\]"):
        torch.compile(lambda x: x + 1, backend="ansorlite", options={"budget": 1})(x)
