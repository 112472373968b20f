"""Tuning on real Ray nodes, all on loopback, from a driver without a GPU. GPUs are pretended."""

import socket
from contextlib import contextmanager

import pytest

import ansorlite as al
from ansorlite.measure import cluster
from ansorlite.measure.limits import Limits
from ansorlite.plan.log import read
from ansorlite.plan.records import Record
from ansorlite.plan.target import TARGETS
from support import stand_ins
from support.graphs import model_of, normal
from support.processes import python_path

FILE = model_of(
    "a = MatMul(x, w); y = Relu(a)", {"x": normal(64, 64)}, weights={"w": normal(64, 64)}
)
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


@contextmanager
def on_loopback():
    settings = cluster._LOOPBACK | cluster._QUIET
    with cluster._environment(settings), cluster._off_the_network(), cluster._same_signals():
        yield


class Nodes:
    def __init__(self):
        with on_loopback():
            from ray.cluster_utils import Cluster

            self.cluster = Cluster()
        self.add(num_cpus=1, include_dashboard=False, _system_config=QUICK_TO_NOTICE)

    def add(self, num_cpus=0, num_gpus=0, **options):
        with on_loopback():
            return self.cluster.add_node(num_cpus=num_cpus, num_gpus=num_gpus, **options)

    def kill(self, node):
        self.cluster.remove_node(node, allow_graceful=False)


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path())
    monkeypatch.setattr("ansorlite.measure.workers.GpuWorker", stand_ins.PretendGpuWorker)
    made = Nodes()
    yield made
    made.cluster.shutdown()


def test_a_run_outlives_its_gpu_node_and_takes_up_one_that_joins(nodes, tmp_path):
    first, log, events = nodes.add(num_cpus=1, num_gpus=1), tmp_path / "log.jsonl", []

    def progress(status):
        if status.trials >= 3 and not events:
            events.append(status.trials)
            nodes.kill(first)
            nodes.add(num_gpus=1, resources={"a100": 1})
            nodes.add(num_gpus=1)

    options = {"precision": "fp16", "device": "cpu", "log": log, "progress": progress}
    with pytest.warns(UserWarning, match="going on without one of the workers"):
        report = al.tune_network(FILE, trials=24, address=nodes.cluster.address, **options).report
    trials = [record for record in read(log) if isinstance(record, Record)]
    assert events[0] < 18 <= len(trials) == len({record.kernel for record in trials})
    assert {(r.gpu, r.outcome) for r in trials} == {(TARGETS["h100"].name, "ok")}
    assert (report.measured, report.target) == (True, TARGETS["h100"].name)
    assert 0 < report.error < 5e-3


def test_the_cluster_says_which_gpu_is_tuned_for_and_must_keep_one(nodes, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # A run that fails leaves its measurements there.
    task, options = al.tasks.matmul(32, 32, 32), {"device": "cpu", "address": nodes.cluster.address}
    with pytest.raises(al.Error, match="has no GPU; its GPUs are: none"):
        al.auto_schedule(task, **options)
    node = nodes.add(num_gpus=1, resources={"a100": 1})
    with pytest.raises(al.Error, match=r"has no NVIDIA H100.*are: NVIDIA A100"):
        al.auto_schedule(task, target="h100", **options)
    kernel = al.auto_schedule(task, trials=2, **options)
    assert kernel.latency_us > 0
    assert "descriptors" not in kernel.schedule

    def progress(status):
        if status.trials and node.any_processes_alive():
            nodes.kill(node)

    monkeypatch.setattr("ansorlite.search.settings.Settings.limits", Limits(unstaffed_seconds=2))
    with pytest.raises(al.Error, match="has had no NVIDIA A100"), pytest.warns(UserWarning):
        al.auto_schedule(task, progress=progress, **options)


def test_an_address_where_nothing_listens_is_refused_at_once():
    with socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        addresses = {
            f"127.0.0.1:{idle.getsockname()[1]}": "no Ray cluster answers",
            "auto": "host and port",
        }
        for address, message in addresses.items():
            with pytest.raises(al.Error, match=message):
                al.auto_schedule(al.tasks.matmul(8, 8, 8), device="cpu", address=address)
