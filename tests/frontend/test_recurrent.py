"""Recurrent layers are one launch, whatever their length. PyTorch gives the right values."""

import io
from random import Random

import numpy as np
import pytest
import torch
from torch import nn

import ansorlite as al
from ansorlite.measure.bench import Bench
from ansorlite.runtime.build import build_all
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space

pytestmark = pytest.mark.filterwarnings("ignore")


def layer(kind, *sizes, **options):
    torch.manual_seed(0)
    return kind(*sizes, **options).eval()


def exported(module, length, batch, **axes):
    file, x = io.BytesIO(), torch.zeros(length, batch, module.input_size)
    torch.onnx.export(module, (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return file.getvalue()


def assert_agrees(model, module, length, batch, tolerance=1e-5):
    x = torch.randn(length, batch, module.input_size)
    with torch.no_grad():
        y, last = module(x)
    wanted = [y, *last] if isinstance(last, tuple) else [y, last]
    for got, want in zip(model.run({"x": x.numpy()}).values(), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=tolerance)


def recurrence_of(file, **options):
    (found,) = (x.definition for x in al.extract_tasks(file, **options) if x.definition.earlier)
    return found


def assert_schedules_are_right(definition):
    machine = machine_for("cpu", "H100")
    space, bench = (
        Space(definition, machine.target, chained=True),
        Bench(definition, machine.device),
    )
    wide = space.candidate(space.candidate().schedule.changed(block_n=32))
    for candidate in wide, space.sample(Random(0)):
        assert bench.check(candidate.spec, None) is None, candidate.schedule
    assert bench.check_sample(wide.spec, 2) is None
    assert build_all([wide.spec], machine.target.arch)[wide.spec.digest].cubin


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_free_length_and_batch_need_no_wait_on_the_host(kind, tmp_path):
    module = layer(kind, 5, 6, 2, bidirectional=kind is not nn.RNN)
    file = exported(module, 3, 1, x={0: "length", 1: "batch"})
    model = al.compile(file, shapes={"length": (1, 5000), "batch": (1, 3)}, device="cpu")
    model.save(tmp_path / "layer.ansor")
    model = al.load(tmp_path / "layer.ansor", device="cpu")
    assert not model.executable.package.plan.size_rules.has_phases
    for length, batch in (1, 1), (4, 3):
        assert_agrees(model, module, length, batch)


def test_a_long_layer_is_no_larger_a_model_than_a_short_one(tmp_path):
    module, found = layer(nn.LSTM, 4, 4), []
    for length in 10, 1000:
        model = al.compile(exported(module, length, 1), device="cpu")
        model.save(path := tmp_path / f"{length}.ansor")
        found.append((len(model.executable.package.plan.launches), path.stat().st_size))
    assert found[0][0] == found[1][0] <= 5
    assert found[1][1] < 1.1 * found[0][1]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_in_fp16_only_the_operand_is_narrow(kind):
    module = layer(kind, 8, 20)
    file = exported(module, 6, 2)
    outputs = recurrence_of(file, precision="fp16").outputs
    assert [y.dtype for y in outputs] == ["float16", "float32"]
    assert_agrees(al.compile(file, precision="fp16", device="cpu"), module, 6, 2, 3e-3)


@pytest.mark.parametrize(
    ("kind", "batch", "precision"),
    [(nn.LSTM, 18, "fp16"), (nn.GRU, 3, "tf32"), (nn.LSTM, 1, "fp32"), (nn.RNN, 4, "bf16")],
)
def test_schedules_for_a_gpu_are_right_and_compile(kind, batch, precision):
    file = exported(layer(kind, 4, 40, bidirectional=batch > 1), 2, batch)
    assert_schedules_are_right(recurrence_of(file, precision=precision))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "batch"), [(nn.LSTM, 16), (nn.GRU, 1)])
def test_steps_wait_for_one_another_on_a_gpu(kind, batch):
    module = layer(kind, 64, 256, 2, bidirectional=kind is nn.GRU)
    file = exported(module, 3, batch, x={0: "length"})
    model = al.compile(file, shapes={"length": (65, 128)}, precision="fp16")
    for length in 128, 65, 77, 128:
        assert_agrees(model, module, length, batch, 5e-3)


@pytest.mark.parametrize(("kind", "length"), [(nn.LSTM, 5), (nn.RNN, "length")])
def test_stacked_layers_share_their_steps_on_tensor_cores(kind, length):
    module, is_free = layer(kind, 4, 8, 3), length == "length"
    file = exported(module, 5, 2, **({"x": {0: length}} if is_free else {}))
    shapes = {"length": (1, 9)} if is_free else None
    model = al.compile(file, shapes=shapes, precision="fp16", device="cpu")
    assert sum(bool(x.definition.earlier) for x in model.executable.package.plan.launches) == 1
    for steps in (1, 5) if is_free else (5,):
        assert_agrees(model, module, steps, 2, 4e-3)
    if not is_free:
        assert_schedules_are_right(recurrence_of(file, precision="fp16"))
