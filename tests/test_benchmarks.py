"""The parts of the benchmarks that need no GPU."""

import os
from contextlib import contextmanager
from functools import partial

import torch

from ansorlite.compiler.network import open_network
from ansorlite.plan.target import TARGETS
from ansorlite.tasks import networks
from benchmarks import peers, together
from benchmarks.networks import roofline
from support.graphs import ints, model_of, normal


def test_the_roofline_counts_each_weight_once_and_no_table():
    weights = {"table": normal(1000, 64), "w": normal(64, 32)}
    file = model_of("e = Gather(table, i); y = MatMul(e, w)", {"i": ints(1, 2, 3)}, weights=weights)
    found = roofline(open_network(file, precision="fp16").program, TARGETS["h100"])
    assert found["flops"] == 2 * 3 * 64 * 32
    assert found["bytes"] == 3 * 8 + 64 * 32 * 2 + 3 * 32 * 4


def test_a_provider_writes_into_the_tensor_that_it_is_bound_to():
    example, output = networks.example("tiny"), torch.zeros(1, 10)
    peers.on_provider(example.to_onnx(), example.inputs, output, "CPUExecutionProvider", {})()
    torch.testing.assert_close(output, example.module(*example.inputs.values()))


def test_inductor_compiles_a_candidate_before_it_takes_its_turn(monkeypatch):
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    events = []

    @contextmanager
    def turn():
        events.append("turn")
        yield
        events.append("end")

    monkeypatch.setattr(config, "freezing", False)
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda run, rep: events.append(rep))
    monkeypatch.setattr(torch, "compile", lambda module, mode: module)
    peers.max_autotune(partial(torch.nn.ReLU(), torch.ones(1)), turn)
    benchmarker.benchmark_gpu(lambda: events.append("first call"), rep="timing")
    assert events == ["first call", "turn", "timing", "end"]


def row_named(name, turn):
    with turn():
        if name == "dies":
            os._exit(1)
    return name.upper


def test_a_row_that_dies_with_the_lock_costs_only_itself():
    rows = dict(together.measured(row_named, ["dies", "a", "b"], jobs=2))
    assert rows == {"dies": None, "a": "A", "b": "B"}
