"""The serving benchmark's C program: the same bits as Python, and no leak in many runs."""

import ctypes
import json

import numpy as np
import pytest
import torch

import ansorlite as al
from benchmarks import serving
from support.c_client import STRICT, StandIn, build_driver, gcc
from support.graphs import ints, model_of, normal

ATTENDING = model_of(
    """key = MatMul(x, w); keys = Concat<axis=0>(cache, key); t = Transpose(keys)
    s = MatMul(x, t); p = Softmax(s); y = MatMul(p, keys)""",
    {"x": ["new", 64], "cache": ["past", 64]},
    "y, keys",
    {"w": normal(64, 64) / 8},
)
SUPPRESSING = model_of(
    "y = NonMaxSuppression(boxes, scores, most, overlap, floor)",
    {"boxes": [1, 12, 4], "scores": [1, 1, 12]},
    "y",
    {"most": ints(9), "overlap": np.float32([0.3]), "floor": np.float32([0.1])},
)


def decoder(**where):
    shapes = {"new": (1, 1), "past": (0, 6)}
    model = al.compile(ATTENDING, shapes=shapes, state="auto", **where)
    return model, [{"x": torch.from_numpy(normal(1, 64, seed=n))} for n in range(3)]


def detector(**where):
    boxes = torch.tensor([[[0, n, 1, n + 2.5] for n in range(12)]])
    scores = (torch.linspace(top, top / 2, 12)[None, None] for top in (1, 0, 0.15))
    return al.compile(SUPPRESSING, **where), [{"boxes": boxes, "scores": x} for x in scores]


def test_its_program_writes_the_bits_that_python_gives(tmp_path, capfd):
    model, calls = decoder(device="cpu", target="h100")
    model.export(tmp_path, name="model")
    memory = tmp_path / "memory.c"
    memory.write_text("int cuMemGetInfo_v2(long *unused, long *all) { return *unused = *all = 0; }")
    driver = build_driver(tmp_path / "driver.so", memory)
    stand_in, program = StandIn(driver, model.contents()), tmp_path / "serving.so"
    sources = tmp_path / "model.c", serving.SOURCE, f'-DMODEL_DRIVER_LIBRARY="{driver}"'
    gcc(*STRICT, "-shared", "-fPIC", "-I", tmp_path, *sources, "-o", program)
    wanted = serving.write_calls(model, calls, tmp_path / "calls")
    arguments = b"", *map(bytes, (tmp_path, tmp_path / "calls", tmp_path / "outputs")), b"2"
    assert ctypes.CDLL(str(program)).main(5, (ctypes.c_char_p * 5)(*arguments)) == 0
    assert not stand_in.errors and (tmp_path / "outputs").read_bytes() == wanted
    assert "grown_on_gpu_kib" in json.loads(capfd.readouterr().out)


@pytest.mark.gpu
@pytest.mark.parametrize(("make", "runs"), [(decoder, 100_000), (detector, 30)])
def test_many_runs_leak_nothing(make, runs):
    """Other tests share the GPU. So its memory says nothing, and each wait for it may be long."""
    row = serving.in_c(*make(), runs)
    assert row["same_bits"] and row["grown_kib"] < 512
